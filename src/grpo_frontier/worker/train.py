"""The train loop: sample, score, weigh, update, measure."""

import math
import statistics
from dataclasses import asdict

from grpo_frontier.errors import Diverged
from grpo_frontier.records import RunFolder
from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.build import assemble
from grpo_frontier.worker.engines import checkpoint
from grpo_frontier.worker.measure.meters import Meters
from grpo_frontier.worker.measure.probe import probe
from grpo_frontier.worker.measure.step_metrics import policy_metrics, reward_metrics
from grpo_frontier.worker.model.loading import save_model
from grpo_frontier.worker.runtime.guard import Guard
from grpo_frontier.worker.runtime.journal import Journal
from grpo_frontier.worker.runtime.world import World, join_world
from grpo_frontier.worker.types import Rollouts
from grpo_frontier.worker.update.passes import Plan, learning_rate


def train(spec: RunSpec, folder: RunFolder, guard: Guard) -> None:
    world = join_world(spec)
    journal = Journal(spec, folder, writes=world.rank == 0)

    def enter(phase: str) -> None:
        guard.check_memory()  # the last phase's peak, before it is forgotten
        guard.phase = phase
        journal.emit("phase", phase=phase)

    meters = Meters(world.device, enter)
    guard.on_cpu, guard.last_peaks = world.device.type == "cpu", meters.read
    Run(spec, world, journal, meters).run()
    guard.check_memory()


class Run:
    def __init__(self, spec: RunSpec, world: World, journal: Journal, meters: Meters) -> None:
        self.spec, self.world, self.journal, self.meters = spec, world, journal, meters
        with meters.phase("load"):
            self.trainer = assemble(spec, world, journal)

    def run(self) -> None:
        train, done = self.spec.train, self.trainer.steps_done
        if done:
            self.journal.emit("resume", done)
        else:
            self.evaluate("reward/eval_before", step=0)
        for step in range(done + 1, train.steps + 1):
            self.measure()  # what came before is not part of this step
            metrics = self.step(step)
            self.journal.step(step, metrics | self.measure())
            if train.checkpoint_every and (
                step % train.checkpoint_every == 0 or step == train.steps
            ):
                self.save_checkpoint(step)
        self.journal.sum_up()
        self.journal.emit("setup", effective=self.trainer.collector.sampler.effective)
        self.evaluate("reward/eval_after", step=train.steps)
        if train.save_model:
            self.save_model()
        self.measure()

    def step(self, step: int) -> dict[str, float]:
        train, trainer, phase = self.spec.train, self.trainer, self.meters.phase
        engine, updater = trainer.engine, trainer.updater

        with phase("rollout"), engine.whole_weights():
            prompts = trainer.task.batch(step, train.prompts)
            rollouts, metrics = trainer.collector.collect(prompts, train.group_size, f"step {step}")
        self.journal.samples(step, "train", rollouts)

        ref_logp = old_logp = None
        if trainer.reference:
            with phase("reference"), trainer.reference() as reference:
                ref_logp = updater.reference_logp(reference, rollouts)

        lr, updates = learning_rate(train, step), []
        for _ in range(train.updates_per_batch):
            with phase("update"):
                plan = updater.plan(rollouts, ref_logp, old_logp)
            if old_logp is None:
                metrics |= self.probe(step, rollouts, plan)
            with phase("update"):
                outcome = updater.accumulate(rollouts, plan)
                if old_logp is None:
                    old_logp = outcome.stats.logp
                    gap = updater.mismatch(rollouts, old_logp).metrics
                    metrics |= policy_metrics(plan, outcome) | {
                        f"rollout_is/{k}": v for k, v in gap.items()
                    }
            with phase("optimizer"):
                norm = engine.step(lr)
            if not math.isfinite(norm):
                raise Diverged(
                    f"The gradient at step {step} is not finite, and was not applied. "
                    "Lower train.lr."
                )
            clipped = float(plan.objective.is_clipped(outcome.stats.logp).float().mean())
            updates.append(
                {"loss": outcome.loss, "grad_norm": norm, "update/clipped_share": clipped}
            )

        metrics |= {name: statistics.fmean(u[name] for u in updates) for name in updates[0]}
        return metrics | reward_metrics(rollouts) | {"lr": lr}

    def probe(self, step: int, rollouts: Rollouts, plan: Plan) -> dict[str, float]:
        if not self.spec.probe.every or (step - 1) % self.spec.probe.every:
            return {}
        with self.meters.unmetered("probe"), self.trainer.engine.whole_weights():
            found = probe(self.trainer.policy, self.spec, rollouts, plan.objective, step)
        self.trainer.findings.extend(found)
        self.journal.emit("summary", metrics=self.trainer.findings.metrics())
        return found.metrics()

    def evaluate(self, name: str, step: int) -> None:
        """One completion per held-out prompt, with the same random draws before and after."""
        if held_out := self.trainer.task.held_out:
            with self.meters.phase("rollout"), self.trainer.engine.whole_weights():
                rollouts, _ = self.trainer.collector.collect(held_out, 1, "held out")
            self.journal.samples(step, "held_out", rollouts)
            self.journal.emit(
                "summary", metrics={name: reward_metrics(rollouts).get("reward/mean", math.nan)}
            )

    def measure(self) -> dict[str, float]:
        """The worst process's peaks and times since the last call."""
        taken = self.world.gather([self.meters.take()])
        worst = {name: max(metrics[name] for metrics in taken) for name in taken[0]}
        if peaks := {name: mib for name, mib in worst.items() if name.startswith("memory/")}:
            self.journal.emit("peaks", metrics=peaks)
        return worst

    def save_checkpoint(self, step: int) -> None:
        trainer, folder = self.trainer, self.journal.folder.checkpoints_dir
        updates, data_hash = (
            step * self.spec.train.updates_per_batch,
            trainer.task.facts.get("task.data_hash"),
        )
        state = checkpoint.Checkpoint(step, updates, data_hash, asdict(trainer.findings))
        with self.meters.phase("save"):
            checkpoint.save(folder, state, trainer.policy, trainer.engine, self.journal.writes)
        self.journal.emit("checkpoint", step)

    def save_model(self) -> None:
        with self.meters.phase("save"), self.trainer.engine.whole_weights():
            if self.journal.writes:
                save_model(
                    self.trainer.policy,
                    self.trainer.source,
                    self.spec,
                    self.journal.folder.model_dir,
                )
