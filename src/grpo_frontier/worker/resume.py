"""What a resumed run checks, and what it takes over from the record of its earlier workers."""

import math
from collections.abc import Mapping
from typing import Any

import grpo_frontier
from grpo_frontier.errors import BadInput
from grpo_frontier.spec import RunSpec, TrainSpec
from grpo_frontier.worker.engines.checkpoint import Progress
from grpo_frontier.worker.optim.schedule import share_of_peak
from grpo_frontier.worker.runtime.run_logger import RunLogger


def check(spec: RunSpec, facts: Mapping[str, Any], saved: Progress, logger: RunLogger) -> None:
    """`facts` are those of the task as it has just been read."""
    if saved.step > spec.train.steps:
        fix = "Raise train.epochs" if spec.train.epochs else "Set train.steps to that or more"
        raise BadInput(f"The checkpoint is at step {saved.step}. {fix}.")
    if saved.data_hash == facts.get("task.data_hash"):
        return
    # The hash is of the rows as they are read, and another release may read one file differently,
    # or leave out a row. The command has compared a task.path's bytes, but not a task.dataset's.
    before, now = logger.folder.effective().get("task.rows", 0), facts.get("task.rows", 0)
    may_be_the_same = now <= before if spec.task.path else now == before
    if saved.release == grpo_frontier.__version__ or not may_be_the_same:
        raise BadInput(
            f"The data of this run ({spec.task.path or spec.task.name}) has changed since its "
            "checkpoint, or a template or a variable that its prompts are built from has. It would "
            "not see the same prompts. Restore that, or start a new run."
        )
    logger.notice(
        "This release reads some of the run's rows differently from the one that wrote its "
        "checkpoint. The run goes on with the rows as they are read now."
    )


def lr_scale(train: TrainSpec, saved: Progress, logger: RunLogger) -> float:
    """A factor on the schedule, with which more steps decay from the rate that was reached.

    A new `train.lr` asks for the schedule as it is.
    """
    if saved.step <= train.warmup_steps:
        return 1.0
    reached, peak = saved.lr_share, saved.peak_lr
    if reached is None or peak is None:  # in such a checkpoint's run train.lr never changed
        rates = {step: metrics.get("lr", 0.0) for step, metrics in logger.folder.curves().items()}
        peak = max(rates.values(), default=0.0)
        reached = rates.get(saved.step, peak) / peak if peak else 1.0
    scale = reached / share_of_peak(train, saved.step)
    if scale > 1 - 1e-9 or not math.isclose(peak, train.lr):
        return 1.0
    logger.notice(
        f"The learning rate had decayed to {reached * peak:.2g}, and falls from there. To take the "
        f"{train.schedule} schedule over all {train.steps} steps, resume with another train.lr."
    )
    return scale
