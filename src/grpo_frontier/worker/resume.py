"""What a resumed run checks, and what it takes over from the record of its earlier workers."""

from collections.abc import Mapping
from typing import Any

import grpo_frontier
from grpo_frontier.errors import BadInput
from grpo_frontier.records import RunFolder
from grpo_frontier.spec import RunSpec, TrainSpec
from grpo_frontier.worker.engines.checkpoint import Progress
from grpo_frontier.worker.optim.schedule import share_of_peak
from grpo_frontier.worker.runtime.journal import Journal


def check(spec: RunSpec, facts: Mapping[str, Any], saved: Progress, journal: Journal) -> None:
    """`facts` are those of the task as it has just been read."""
    if saved.step > spec.train.steps:
        raise BadInput(f"The checkpoint is at step {saved.step}. Set train.steps to that or more.")
    if saved.data_hash == facts.get("task.data_hash"):
        return
    # The hash is of the rows as they are read, and another release may read one file differently.
    # The command has then compared the files themselves.
    rows = journal.folder.result().effective.get("task.rows")
    if saved.release == grpo_frontier.__version__ or rows != facts.get("task.rows"):
        raise BadInput(
            f"The data of this run ({spec.task.path or spec.task.name}) has changed since its "
            "checkpoint, so it would not see the same prompts. Restore it, or start a new run."
        )
    journal.notice(
        "This release reads some of the run's rows differently from the one that wrote its "
        "checkpoint. The run goes on with the rows as they are read now."
    )


def lr_scale(train: TrainSpec, saved: Progress, folder: RunFolder) -> float:
    """A factor on the schedule, with which more steps decay from the rate that was reached."""
    if saved.step <= train.warmup_steps:
        return 1.0
    reached = saved.lr_share
    if reached is None:  # in such a checkpoint's run train.lr never changed
        rates = {step: metrics.get("lr", 0.0) for step, metrics in folder.curves().items()}
        peak = max(rates.values(), default=0.0)
        reached = rates.get(saved.step, peak) / peak if peak else 1.0
    return min(1.0, reached / share_of_peak(train, saved.step))
