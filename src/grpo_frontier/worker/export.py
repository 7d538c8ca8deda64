"""`python -m grpo_frontier.worker.export RUN STORED TO [DTYPE]`: save a model of a run again.

STORED is a checkpoint or a saved model. This works on the CPU and makes no optimizer, so it needs
neither the run's GPUs nor its data.
"""

import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from grpo_frontier.errors import BadInput
from grpo_frontier.records import RunFolder
from grpo_frontier.records.files import is_disk_full
from grpo_frontier.spec import LoraSpec
from grpo_frontier.spec.defaults import resolve
from grpo_frontier.spec.redact import expanded, redact
from grpo_frontier.worker.runtime.machine import keep_out, prepare_libraries


def export(run: RunFolder, stored: Path, to: Path, dtype: str | None = None) -> None:
    """Writes what the run would have saved at that step, or with `dtype` one plain model."""
    import torch

    from grpo_frontier.worker.engines import checkpoint
    from grpo_frontier.worker.engines.types import trained_parameters
    from grpo_frontier.worker.model import lora, quantized
    from grpo_frontier.worker.model.policy import Policy
    from grpo_frontier.worker.model.saved_adapter import read_as_trained, set_adapter_tensors
    from grpo_frontier.worker.model.saving import save_model
    from grpo_frontier.worker.model.source import explaining_failure, open_source, recorded_commits
    from grpo_frontier.worker.model.weight_store import WeightStore
    from grpo_frontier.worker.model.weights import load_weights

    spec, cpu = run.spec_to_load(), torch.device("cpu")
    own = run.outcome().effective.get("model.dtype", spec.model.dtype)  # what auto meant there
    changes = {"model.dtype": own, "task.chat_template": expanded(spec.task.chat_template)}
    spec = resolve(spec.with_values(changes | {"resume": str(run.path)}), None)
    saved = adapter = None
    if not RunFolder.of_model(str(stored)):
        saved = checkpoint.open_checked(stored, spec.train)
        source = open_source(spec.model, **recorded_commits(run))
    elif found := read_as_trained(run, stored):
        source, adapter = found
    else:
        plain = replace(spec.model, name=str(stored), revision=None, init="pretrained")
        spec = replace(spec, model=replace(plain, quantize="none"), lora=LoraSpec())
        source = open_source(spec.model)
    torch.manual_seed(spec.seed)  # a random base must be the one that was trained on
    store = WeightStore(Path(spec.offload.disk_dir or to.parent).expanduser(), host_bytes=0)
    model, origin = load_weights(spec, source, cpu, lambda message: None, store)
    if spec.lora.rank:
        lora.add_lora(model, spec.lora, lambda message: None)
    policy = Policy(model.eval(), spec, None, False, origin)
    trained = trained_parameters(policy)
    parts = [model, origin.whole, *origin.towers.values()]

    def cast(old: torch.dtype, new: torch.dtype) -> None:
        """A weight that the model keeps in float32 beside narrower ones stays so."""
        for weight in (weight for part in parts for weight in part.parameters()):
            weight.data = weight.to(new) if weight.dtype == old else weight.data
            if spec.offload.stream_layers:
                store.keep(weight)

    if dtype:  # Nothing is rounded until the masters are in and the adapters are merged.
        wide = torch.promote_types(model.dtype, getattr(torch, dtype))
        with store.paged_out():
            with store.keeping_new_weights() if spec.offload.stream_layers else nullcontext():
                quantized.expand(origin.whole)
            cast(model.dtype, wide)
    if saved:
        checkpoint.restore_weights(saved, trained, origin.frozen)
    elif adapter:
        with explaining_failure(spec.model):
            set_adapter_tensors(model, adapter)
    if dtype:
        with store.paged_out():
            if spec.lora.rank:
                lora.merge_adapters(parts, lambda module: True)
            cast(wide, getattr(torch, dtype))
        spec = replace(spec, model=replace(spec.model, quantize="none"), lora=LoraSpec())
    save_model(policy, source, spec, to)
    print(f"Saved the model of {stored} in {to}")


def main(arguments: list[str]) -> int:
    prepare_libraries()
    keep_out("deepspeed")
    try:
        export(RunFolder(arguments[0]), Path(arguments[1]), Path(arguments[2]), *arguments[3:])
    except BadInput as error:
        print(f"Error: {redact(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if not (isinstance(error, OSError) or is_disk_full(error)):
            raise
        print(f"Error: The model was not saved ({error}).", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
