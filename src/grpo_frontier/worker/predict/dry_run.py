"""The train loop on fake tensors. It loads no weight, and writes none."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers.modeling_utils
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from grpo_frontier.prediction import ACTIVATIONS, CACHE, GRADIENTS, HEAD, STATE, WEIGHTS
from grpo_frontier.spec import ProbeSpec, RunSpec, sizing
from grpo_frontier.spec.cards import Card
from grpo_frontier.worker import build
from grpo_frontier.worker.engines.plain import PlainEngine
from grpo_frontier.worker.evaluation import schedule
from grpo_frontier.worker.evaluation.scores import REWARD
from grpo_frontier.worker.measure import meters
from grpo_frontier.worker.model import capabilities, loading, quantized, weights
from grpo_frontier.worker.model.attention import IMPLEMENTATION, CannotPack
from grpo_frontier.worker.model.policy import Head, Policy
from grpo_frontier.worker.model.prefix_tree import PrefixTree
from grpo_frontier.worker.model.shortcuts import Shortcuts
from grpo_frontier.worker.model.source import ModelSource
from grpo_frontier.worker.model.tree_layout import TreeLayout
from grpo_frontier.worker.optim import storage
from grpo_frontier.worker.predict import as_gpu
from grpo_frontier.worker.predict.abridged import abridge
from grpo_frontier.worker.predict.fake_tensors import GPU, HOST, FakeTensors
from grpo_frontier.worker.predict.miniature import Capabilities
from grpo_frontier.worker.predict.patching import Patches, nothing
from grpo_frontier.worker.predict.rehearsal import Rehearsal, worst_case
from grpo_frontier.worker.predict.trace import Trace
from grpo_frontier.worker.rollout.samplers.native import kernels
from grpo_frontier.worker.rollout.samplers.native.cache import KVCache
from grpo_frontier.worker.runtime import machine
from grpo_frontier.worker.train import Run
from grpo_frontier.worker.update import footprint


@dataclass(frozen=True)
class Setting:
    """All that a dry run needs to know."""

    spec: RunSpec  # with a dtype other than auto
    source: ModelSource
    longest_prompt: int
    capabilities: Capabilities
    card: Card | None
    room: float  # bytes for tensors on the device, from which automatic sizes follow


def dry_run(setting: Setting) -> tuple[Trace, dict[str, Any], dict[str, float]]:
    """The trace, and what a real run would record as its effective settings and its summary."""
    spec, card, trace = setting.spec, setting.card, Trace()
    # DeepSpeed makes the optimizer's state in the first step, so its peak comes in the second.
    steps = 2 if sizing.zero_stage(spec.offload, spec.train) else 1
    traced = worst_case(spec, setting.longest_prompt, steps)
    traced = replace(traced, probe=ProbeSpec(every=0))  # its memory is in no peak
    tokens = spec.train.prompts * spec.train.group_size * spec.rollout.max_new_tokens
    fakes = FakeTensors(
        trace,
        real_below=max(2**20, 16 * tokens),  # the host's per-token tensors need their values
        vocab=setting.source.vocab_size,
        workspace=as_gpu.workspace_bytes(card) if card else 0,
    )

    def free_bytes(*_: Any) -> int:
        return int(min(setting.room - trace.held[card is not None], 2**60))

    with Rehearsal(traced, setting.source, GPU if card else HOST) as patches:
        abridge(patches, trace, spec.task.name != "synthetic", steps)
        _without_weights(patches, trace, setting)
        _without_files(patches)
        _label_parts(patches, fakes)
        patches.everywhere(kernels.kernel_for, partial(_on_real_tensors, kernels.kernel_for))
        if card:
            as_gpu.as_gpu(patches, trace, card)
        if card and sizing.zero_stage(spec.offload, spec.train):
            as_gpu.as_gpu_for_deepspeed(patches, free_bytes)
        patches.set(footprint, "free_bytes", free_bytes)
        patches.everywhere(meters.release_memory, lambda device: trace.release())
        patches.everywhere(machine.trim_heap, nothing)
        # An evaluation samples no more at once than a step does, but it may save the model.
        patches.set(schedule, "evaluate", lambda *_: {REWARD: 0.0})
        with fakes:
            run = patches.load(_Phases(trace))
            run.run()
        result = run.journal.folder.result()
    return trace.so_far(), result.effective, result.summary


def _on_real_tensors(function: Callable[..., Any], *given: Any) -> Any:
    with _disable_current_modes():
        return function(*given)


class _Phases(meters.Meters):
    def __init__(self, trace: Trace) -> None:
        super().__init__(HOST, nothing)
        self._trace = trace

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._trace.release()
        self._trace.enter(name)
        yield


def _without_weights(patches: Patches, trace: Trace, setting: Setting) -> None:
    spec, found = setting.spec, setting.capabilities

    def load_checkpoint(original: Any, *given: Any) -> Any:
        """A file in another type is mapped into memory while its weights are converted."""
        model, stored = original(*given), setting.source.config.dtype or torch.bfloat16
        if not is_random and stored != model.dtype:
            count = quantized.parameter_count(model)
            trace.free(trace.allocate(count * stored.itemsize, on_gpu=False))
        return model

    def checked(model: Any, origin: Any, spec: RunSpec, *_: Any) -> Policy:
        """The checks need values, so the miniature has taken them."""
        if found.packed:
            model.set_attn_implementation(IMPLEMENTATION)
        policy = Policy(model, spec, found.transform, found.packed, origin)
        policy.shortcuts = found.shortcuts
        if found.packed and not policy.on_cuda:
            with trace.labelled(ACTIVATIONS):
                _hold_what_checks_do(policy)
        return policy

    def make_reference(original: Any, policy: Policy, spec: RunSpec, *given: Any) -> Any:
        if policy.on_cuda or "offload.reference" in spec.inert() or not spec.offload.reference:
            return original(policy, spec, *given)

        @contextmanager
        def mapped_from_disk() -> Iterator[Policy]:
            pages = trace.allocate(nbytes, False, WEIGHTS)
            with policy_is_whole():
                yield policy
            trace.free(pages)

        nbytes, policy_is_whole = sum(weight.nbytes for weight in policy.parameters()), given[-1]
        return mapped_from_disk, "disk"

    is_random = weights.has_random_weights(spec.model)
    patches.set(weights, "has_random_weights", lambda model: True)
    patches.around(weights, "_load_checkpoint", load_checkpoint)
    patches.set(loading, "_checked", checked)
    patches.around(build, "make_reference", make_reference)


def _hold_what_checks_do(policy: Policy) -> None:
    """A CPU's layers take a weight's gradient in one check, and pack a copy of it in another."""
    tree, ids = PrefixTree.of([list(range(7))]), torch.arange(7)
    with suppress(CannotPack):
        capabilities._check_packed(policy.model, tree, ids, len(ids))
    with torch.no_grad(), policy.shortcuts.for_checking(policy.model).in_use():
        policy.run_row(ids, ids, TreeLayout(tree, HOST))


def _without_files(patches: Patches) -> None:
    def save_file(tensors: dict[str, Tensor], file: str | Path, *_: Any, **options: Any) -> None:
        on_host = [tensor.cpu() for tensor in tensors.values()]  # safetensors holds them all
        Path(file).touch()
        del on_host

    patches.everywhere(safetensors.torch.save_file, save_file)
    patches.set(transformers.modeling_utils, "safe_save_file", save_file)
    for name in ("scratch_file", "read_tensor", "write_tensor"):
        patches.set(storage, name, nothing)
    for name in ("read", "write"):  # these run in threads, which a dispatch mode does not reach
        patches.set(storage.OnHost, name, nothing)


def _label_parts(patches: Patches, fakes: FakeTensors) -> None:
    trace = fakes.trace

    def labelled(part: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with trace.labelled(part):
            return original(*args, **kwargs)

    def leaving(part: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """What outlives the call is that part, whatever it was taken for."""
        start = len(trace.events)
        result = original(*args, **kwargs)
        for block in trace.live_since(start):
            block.part = part if block.part in (ACTIVATIONS, HEAD) else block.part
        return result

    def relabel(tensor: Tensor, part: str) -> Tensor:
        if block := fakes.block_of(tensor):
            block.part = part
        return tensor

    def make_engine(original: Any, policy: Policy, *given: Any) -> Any:
        fakes.weight_shapes = {tuple(w.shape) for w in policy.parameters() if w.requires_grad}
        engine = labelled(STATE, original, policy, *given)
        for weight in policy.parameters():  # DeepSpeed moves them
            relabel(getattr(weight, "ds_tensor", weight), WEIGHTS)
        engine.accumulate = partial(leaving, GRADIENTS, engine.accumulate)
        engine.step = partial(labelled, STATE, engine.step)
        engine.whole_weights = partial(gathering, engine.whole_weights)
        return engine

    @contextmanager
    def gathering(whole_weights: Any) -> Iterator[None]:
        start = len(trace.events)
        with whole_weights():
            for block in trace.live_since(start):
                block.part = WEIGHTS
            yield

    for owner, name, part in (
        (build, "load_policy", WEIGHTS),
        (build, "make_reference", WEIGHTS),
        (Run, "save_model", WEIGHTS),
        (Run, "save_checkpoint", STATE),
        (Shortcuts, "prepare", WEIGHTS),
        (Head, "loss", HEAD),
        (Head, "stats", HEAD),
    ):
        patches.around(owner, name, partial(labelled, part))
    patches.around(KVCache, "write", partial(leaving, CACHE))
    patches.around(transformers.Cache, "update", partial(labelled, CACHE))
    patches.around(build, "make_engine", make_engine)
    for name in ("_take_gradient", "_sum_of"):
        patches.around(
            PlainEngine,
            name,
            lambda get, *of: t if (t := get(*of)) is None else relabel(t, GRADIENTS),
        )
