"""A short run inside this process, as one of its ranks, on a model that is not the user's file."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
import torch.distributed as dist

from grpo_frontier.errors import BadInput
from grpo_frontier.records import RunFolder
from grpo_frontier.spec import BudgetSpec, RunSpec, sizing
from grpo_frontier.spec.prediction import CannotPredict
from grpo_frontier.worker.engines.deepspeed_setup import import_deepspeed
from grpo_frontier.worker.predict.libraries import StandIns
from grpo_frontier.worker.runtime.run_logger import RunLogger
from grpo_frontier.worker.runtime.world import World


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


@contextmanager
def short_run(
    spec: RunSpec, device: torch.device
) -> Iterator[tuple[StandIns, RunSpec, World, RunLogger]]:
    """What a `Run` needs to train inside this process, as the first of its ranks."""
    most = spec.train.prompts * spec.train.group_size  # a narrow run's batch is very small
    spec = replace(spec, train=replace(spec.train, mini_batches=min(spec.train.mini_batches, most)))
    with_deepspeed = bool(sizing.zero_stage(spec.offload, spec.train))
    if with_deepspeed:
        _join_absent_ranks(spec.train.processes)
    with (
        StandIns() as stand_ins,
        torch.random.fork_rng(devices=[]),
        tempfile.TemporaryDirectory(prefix="grpo-frontier-") as scratch,
    ):
        stand_ins.for_a_short_run(with_deepspeed)
        folder = RunFolder(scratch)
        folder.write_spec(spec)
        yield stand_ins, spec, _FirstRank(device, 0, spec.train.processes), RunLogger(folder, True)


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
