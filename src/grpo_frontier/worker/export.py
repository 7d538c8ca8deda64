"""`python -m grpo_frontier.worker.export RUN CHECKPOINT [TO]`: save a checkpoint's model.

It works on the CPU and makes no optimizer, so it needs neither the run's GPUs nor its data.
"""

import sys
from pathlib import Path

from grpo_frontier.errors import BadInput
from grpo_frontier.files import is_disk_full
from grpo_frontier.records import RunFolder
from grpo_frontier.redact import redact
from grpo_frontier.spec.defaults import resolve
from grpo_frontier.worker.runtime.machine import keep_out, prepare_libraries


def export(run: RunFolder, checkpoint_dir: Path, to: Path | None = None) -> Path:
    """Writes what the run would have saved, had it ended at that step. Returns the folder."""
    import torch

    from grpo_frontier.worker.engines import checkpoint
    from grpo_frontier.worker.engines.types import trained_parameters
    from grpo_frontier.worker.model.lora import add_lora
    from grpo_frontier.worker.model.policy import Policy
    from grpo_frontier.worker.model.saving import save_model
    from grpo_frontier.worker.model.source import open_source
    from grpo_frontier.worker.model.weights import load_weights

    spec, cpu = run.read_spec(), torch.device("cpu")
    saved = checkpoint.open_checked(checkpoint_dir, spec.train)
    dtype = run.outcome().effective.get("model.dtype", spec.model.dtype)  # what auto meant there
    spec = resolve(spec.with_values({"model.dtype": dtype, "resume": str(run.path)}), None)
    source = open_source(spec.model)
    torch.manual_seed(spec.seed)  # a random base must be the one that was trained on
    model, origin = load_weights(spec, source, cpu, lambda message: None)
    if spec.lora.rank:
        add_lora(model, spec.lora, lambda message: None)
    policy = Policy(model.eval(), spec, None, False, origin)
    checkpoint.restore_weights(saved, trained_parameters(policy), origin.frozen)
    folder = to or run.exported_model_dir(saved.progress.step)
    save_model(policy, source, spec, folder, lambda message: print(f"Note: {redact(message)}"))
    print(f"Saved the model of step {saved.progress.step} in {folder}")
    return folder


def main(arguments: list[str]) -> int:
    prepare_libraries()
    keep_out("deepspeed")
    try:
        export(RunFolder(arguments[0]), *map(Path, arguments[1:]))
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
