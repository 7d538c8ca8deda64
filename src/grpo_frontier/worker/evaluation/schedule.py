"""When a training run evaluates, and keeping the model that scored best."""

import math
from pathlib import Path

from grpo_frontier.records import write_json
from grpo_frontier.records.files import recover_folder
from grpo_frontier.worker.build import Trainer
from grpo_frontier.worker.evaluation.scores import REWARD, evaluate, record_as_last
from grpo_frontier.worker.measure.meters import Meters
from grpo_frontier.worker.model.saving import save_model
from grpo_frontier.worker.runtime.run_logger import RunLogger
from grpo_frontier.worker.runtime.safe_stop import SafeStop


class Evaluations:
    """Every process makes the same calls. The first one reads the folder, and tells the others."""

    def __init__(self, trainer: Trainer, logger: RunLogger, meters: Meters, stop: SafeStop) -> None:
        self._trainer, self._logger, self._meters, self._stop = trainer, logger, meters, stop
        self._spec, self._world = trainer.spec, trainer.collector.world
        self._best: tuple[int, float] | None = None  # its step and reward

    def before_training(self) -> None:
        folder, done = self._logger.folder, self._trainer.steps_done
        if not self._trainer.task.held_out:
            return
        if not done:
            reward = self._evaluate(0).get(REWARD, math.nan)
            self._logger.emit("summary", metrics={"reward/eval_before": reward})
            return
        known = []
        if self._logger.writes:
            recover_folder(folder.best_model_dir)
            known = [(folder.best_score(), folder.evaluations().get(done))]
        ((self._best, recorded),) = self._world.gather(known)
        if recorded is None:  # the run may have stopped between a checkpoint and its evaluation
            self.after_step(done)
        else:
            self._keep_if_best(done, recorded)

    def after_step(self, step: int) -> None:
        every = self._spec.eval.every
        is_due = every and step % every == 0 and step < self._spec.train.steps
        if is_due and self._trainer.task.held_out:
            self._evaluate(step)

    def after_training(self) -> None:
        if self._trainer.task.held_out:
            record_as_last(self._logger, self._evaluate(self._spec.train.steps))

    def _evaluate(self, step: int) -> dict[str, float]:
        placement = self._trainer.policy.placement
        with self._meters.phase("rollout"), placement.model(), self._stop.interruptible():
            metrics = evaluate(self._trainer.collector, self._logger, step, step)
        self._keep_if_best(step, metrics)
        return metrics

    def _keep_if_best(self, step: int, metrics: dict[str, float]) -> None:
        if not self._spec.eval.keep_best or REWARD not in metrics:
            return
        if self._best is None or metrics[REWARD] > self._best[1]:
            self._best = step, metrics[REWARD]
            with self._meters.phase("save"), self._trainer.policy.placement.weights():
                if self._logger.writes:
                    self._save(*self._best)
        best = {"eval/best_step": self._best[0], "eval/best_reward": self._best[1]}
        self._logger.emit("summary", metrics=best)

    def _save(self, step: int, reward: float) -> None:
        """The score goes in the model's own folder, so that no kill can part them."""
        run, trainer = self._logger.folder, self._trainer

        def add_score(folder: Path) -> None:
            write_json(folder / run.best_score_file.name, {"step": step, "reward": reward})

        policy, source, folder = trainer.policy, trainer.source, run.best_model_dir
        save_model(policy, source, self._spec, folder, may_merge=False, add_files=add_score)
