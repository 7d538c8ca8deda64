"""A short run inside this process, as one of its ranks, on a model that is not the user's file."""

import gc
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Self

import torch
import torch.distributed as dist

from grpo_frontier.errors import BadInput
from grpo_frontier.prediction import CannotPredict
from grpo_frontier.records import RunFolder
from grpo_frontier.spec import BudgetSpec, RunSpec, sizing
from grpo_frontier.worker import build
from grpo_frontier.worker.engines.deepspeed_setup import import_deepspeed
from grpo_frontier.worker.measure.meters import Meters
from grpo_frontier.worker.model.source import ModelSource
from grpo_frontier.worker.predict.patching import Patches, nothing
from grpo_frontier.worker.runtime import machine
from grpo_frontier.worker.runtime.journal import Journal
from grpo_frontier.worker.runtime.world import World
from grpo_frontier.worker.train import Run


def worst_case(spec: RunSpec, longest_prompt: int, steps: int) -> RunSpec:
    """One process's share of the run, with every prompt and completion as long as it can be."""
    share = sizing.prompts_per_process(spec.train)
    spec = spec.as_synthetic(longest_prompt, int(bool(spec.task.evaluates and spec.eval.keep_best)))
    turns = spec.rollout.max_turns
    return replace(
        spec,
        # The first turn has the longest rows, and the last has the longest contexts.
        rollout=replace(spec.rollout, max_turns=turns and min(2, turns)),
        train=replace(
            spec.train,
            steps=steps,
            prompts=share * spec.train.processes,
            updates_per_batch=min(2, spec.train.updates_per_batch),
            checkpoint_every=steps if spec.train.writes_checkpoints else 0,
        ),
        # Its state is that of torch's AdamW, which needs no compiler.
        offload=replace(spec.offload, cpu_adam=False, force_ds_cpu_optimizer=False, disk_dir=None),
        eval=replace(spec.eval, every=0),
        budget=BudgetSpec(),
        resume=None,
    )


class _FirstRank(World):
    """The other ranks are taken to have done what this one did."""

    def gather(self, items):  # type: ignore[no-untyped-def]
        return list(items) * self.size


class Rehearsal(Patches):
    def __init__(self, spec: RunSpec, source: ModelSource, device: torch.device) -> None:
        super().__init__()
        most = spec.train.prompts * spec.train.group_size  # a miniature's batch is very small
        train = replace(spec.train, mini_batches=min(spec.train.mini_batches, most))
        self._spec, self._source = replace(spec, train=train), source
        self._world = _FirstRank(device, 0, spec.train.processes)

    def __enter__(self) -> Self:
        self.set(gc, "freeze", nothing)  # or the run's objects would never be collected
        self.enter_context(torch.random.fork_rng(devices=[]))
        self._scratch = Path(
            self.enter_context(tempfile.TemporaryDirectory(prefix="grpo-frontier-"))
        )
        self.set(build, "open_source", lambda model: self._source)
        if sizing.zero_stage(self._spec.offload, self._spec.train):
            _join_absent_ranks(self._world.size)
            self.set(dist.ProcessGroup, "set_timeout", nothing)
        elif "deepspeed" not in sys.modules:
            machine.keep_out("deepspeed")
            self.callback(sys.modules.pop, "deepspeed")
        return self

    def load(self, meters: Meters) -> Run:
        folder = RunFolder(self._scratch)
        folder.write_spec(self._spec)
        return Run(self._spec, self._world, Journal(folder, writes=True), meters)


def _join_absent_ranks(size: int) -> None:
    """A process group whose collectives return at once. DeepSpeed keeps the first that it sees."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    os.environ["LOCAL_RANK"] = "0"
    try:
        import_deepspeed(torch.device("cpu"))
    except BadInput as error:
        raise CannotPredict(
            "DeepSpeed's share of the memory, as it is not installed here"
        ) from error
    if not dist.is_initialized():
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    assert dist.get_world_size() == size, "each number of processes needs a predictor of its own"
