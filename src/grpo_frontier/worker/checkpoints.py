"""When a run that is going well writes a checkpoint, and whether it keeps the last."""

import shutil
import time

from grpo_frontier.spec import sizing
from grpo_frontier.worker.build import Trainer
from grpo_frontier.worker.runtime.run_logger import RunLogger


class CheckpointSchedule:
    """Every process makes the same calls, and gets the first one's answers."""

    def __init__(self, trainer: Trainer, logger: RunLogger) -> None:
        self._train, self._world = trainer.spec.train, trainer.collector.world
        self._logger, self._trainer = logger, trainer
        self._saved_at = self._asked_at = time.monotonic()
        self._longest_wait = 0.0  # between two steps' ends, with any evaluation

    def is_due(self, step: int) -> bool:
        """Ask after every step. It is due in time if the next step might end too late."""
        train, now = self._train, time.monotonic()
        self._longest_wait, self._asked_at = max(self._longest_wait, now - self._asked_at), now
        if train.checkpoint_every and (step % train.checkpoint_every == 0 or step == train.steps):
            self._saved_at = now
            return True
        if not train.checkpoint_minutes:
            return False
        interval = 60 * train.checkpoint_minutes
        # One stall must not make a checkpoint due after every later step.
        is_late = now + min(self._longest_wait, interval / 2) - self._saved_at >= interval
        if not self._world.gather([is_late])[0]:
            return False
        self._saved_at = now
        return self._has_room(before_the_model=train.save_model)

    def is_due_at_the_end(self) -> bool:
        return self._train.keep_checkpoint and self._has_room(before_the_model=False)

    def clear_unless_kept(self) -> None:
        if self._logger.writes and not sizing.keeps_checkpoint(self._train):
            shutil.rmtree(self._logger.folder.checkpoints_dir, ignore_errors=True)

    def _has_room(self, before_the_model: bool) -> bool:
        """A checkpoint that nobody asked for must not fill the disk, and so end the run."""
        layout, policy = self._trainer.engine.layout, self._trainer.policy
        needed = sum(kind.nbytes for state in layout.values() for kind in state.values())
        needed += 4 * sum(weight.numel() for weight in policy.parameters()) * before_the_model
        free = self._world.gather([shutil.disk_usage(self._logger.folder.path).free])[0]
        if free < needed:
            self._logger.notice(
                f"A checkpoint was left out, since it needs {needed / 1e9:.3g} GB of free space in "
                f"{self._logger.folder.path}. Free some, and the next one will be written."
            )
        return free >= needed
