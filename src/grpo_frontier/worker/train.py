"""The train loop: sample, score, update, measure."""

import math
from dataclasses import replace

from torch import Tensor

from grpo_frontier.errors import Diverged, is_out_of_memory
from grpo_frontier.records import RunFolder
from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.build import REAL, Factories, assemble
from grpo_frontier.worker.checkpoints import CheckpointSchedule
from grpo_frontier.worker.engines import checkpoint
from grpo_frontier.worker.engines.types import WEIGHT
from grpo_frontier.worker.evaluation.alone import evaluate_alone
from grpo_frontier.worker.evaluation.schedule import Evaluations
from grpo_frontier.worker.measure.advice import Advisor
from grpo_frontier.worker.measure.gpu_advice import advice_for
from grpo_frontier.worker.measure.meters import Meters, record_peaks
from grpo_frontier.worker.measure.probe import probe, probe_quantization
from grpo_frontier.worker.measure.step_metrics import policy_metrics, reward_metrics, update_metrics
from grpo_frontier.worker.model.saving import save_model
from grpo_frontier.worker.runtime.guard import Guard
from grpo_frontier.worker.runtime.run_logger import RunLogger
from grpo_frontier.worker.runtime.safe_stop import SafeStop
from grpo_frontier.worker.runtime.trimmer import keep_trimmed
from grpo_frontier.worker.runtime.world import World, join_world
from grpo_frontier.worker.types import Rollouts
from grpo_frontier.worker.update.batching import Batch


def train(spec: RunSpec, folder: RunFolder, guard: Guard) -> None:
    world = join_world(spec, guard.interrupter)
    logger = RunLogger(folder, writes=world.rank == 0)
    for message in advice_for(spec, world.card):
        logger.notice(message)

    def enter(phase: str) -> None:
        guard.check_memory()  # the last phase's peak, before it is forgotten
        guard.phase = phase
        logger.emit("phase", phase=phase)

    meters = Meters(world.device, enter)
    guard.on_cpu, guard.last_peaks = world.device.type == "cpu", meters.read
    if guard.on_cpu:
        keep_trimmed(lambda: guard.phase)
    if spec.eval.only:
        evaluate_alone(spec, world, logger, meters)
    else:
        run = Run(spec, world, logger, meters)
        guard.safe_stop = run.stop
        run.run()
    guard.finish()


class Run:
    def __init__(
        self, spec: RunSpec, world: World, logger: RunLogger, meters: Meters, make: Factories = REAL
    ) -> None:
        self.spec, self.world, self.logger, self.meters = spec, world, logger, meters
        with meters.phase("load"):
            self.trainer = assemble(spec, world, logger, make)
        self.spec = self.trainer.spec
        self.attention: set[str] = set()  # the kernels that the updates have taken
        if self.trainer.streams:
            meters.totals = self.trainer.policy.origin.store.totals
        self.stop = SafeStop(
            world,
            self.trainer.steps_done,
            lambda: not self.trainer.engine.has_changed,
            self.save_checkpoint,
        )
        self.mark_whole(self.trainer.steps_done)

    def run(self) -> None:
        train, done = self.spec.train, self.trainer.steps_done
        advisor = Advisor(self.spec, self.logger.notice)
        if self.spec.resume:
            self.logger.go_back_to(done, train.steps)
        evaluations = Evaluations(self.trainer, self.logger, self.meters, self.stop)
        evaluations.before_training()
        checkpoints = CheckpointSchedule(self.trainer, self.logger)
        for step in range(done + 1, train.steps + 1):
            self.measure()  # what came before is not part of this step
            with self.meters.step(self.is_measured(step)):
                metrics = self.step(step) | self.measure()
            self.logger.emit("step", step, metrics=metrics)
            self.mark_whole(step)
            advisor.watch(metrics)
            if checkpoints.is_due(step):
                self.stop.save()
            evaluations.after_step(step)
        self.logger.sum_up()
        attention = {"update.attention": " ".join(sorted(self.attention))}
        self.logger.emit("setup", effective=self.trainer.collector.sampler.effective | attention)
        if train.save_model:
            self.save_model()
        if self.stop.has_unsaved and checkpoints.is_due_at_the_end():
            self.stop.save()
        evaluations.after_training()
        self.measure()
        checkpoints.clear_unless_kept()

    def mark_whole(self, step: int) -> None:
        """The next step moves the cursor and the loss scale before it changes any weight."""
        self.cursor, self.scalars = self.trainer.collector.cursor, self.trainer.engine.get_scalars()
        self.stop.whole_step = step
        self.trainer.engine.has_changed = False

    def step(self, step: int) -> dict[str, float]:
        engine, updater, phase = self.trainer.engine, self.trainer.updater, self.meters.phase
        lr_share = self.trainer.lr_share(step)
        lr = self.spec.train.lr * lr_share

        with phase("rollout"), self.trainer.policy.placement.model(), self.stop.interruptible():
            rollouts, metrics = self.trainer.collector.next_batch(step)
        self.logger.samples(step, "train", rollouts)
        ref_logp = self.reference_logp(rollouts)
        with phase("update"):
            batch = updater.with_old_logp(rollouts, ref_logp)
        metrics |= self.probe(step, batch)

        outcomes, norms = [], []
        for update in updater.updates():
            with phase("update"):
                batch = replace(batch, update=update)
                objective = updater.build_objective(batch)
                outcomes.append(updater.backward(batch, objective, lr, self.meters.expect))
                batch = replace(batch, old=outcomes[-1].old)
                self.attention |= outcomes[-1].attention
            with phase("optimizer"):
                norms.append(engine.step(lr))
            _require_finite(norms[-1], step, self.spec)
            self.trainer.update_probe.follow(lr_share, norms[-1])

        metrics |= self.probe_update(step) | engine.take_metrics()
        metrics |= reward_metrics(rollouts) | policy_metrics(self.spec, batch)
        return metrics | update_metrics(outcomes, norms) | {"lr": lr}

    def reference_logp(self, rollouts: Rollouts) -> Tensor | None:
        if self.trainer.reference is None:
            return None
        with self.meters.phase("reference"):
            return self.trainer.updater.reference_logp(self.trainer.reference, rollouts)

    def is_measured(self, step: int) -> bool:
        """Only the second step has all of DeepSpeed's state, and transformers' cache can grow."""
        is_early = step <= self.trainer.steps_done + 2
        return is_early or self.is_probed(step) or not self.trainer.policy.packed

    def is_probed(self, step: int) -> bool:
        return bool(self.spec.probe.every) and (step - 1) % self.spec.probe.every == 0

    def probe_update(self, step: int) -> dict[str, float]:
        if not (self.is_probed(step) or (self.spec.probe.every and step == self.spec.train.steps)):
            return {}
        with self.meters.unmetered("probe"):
            engine = self.trainer.engine
            return self.trainer.update_probe.compare(lambda name: engine.get_state(name, WEIGHT))

    def probe(self, step: int, batch: Batch) -> dict[str, float]:
        if not self.is_probed(step):
            return {}
        trainer = self.trainer
        with self.meters.unmetered("probe"), trainer.policy.placement.model():
            try:
                scale = trainer.engine.get_scalars().get("loss_scale", 1.0)
                objective = trainer.updater.build_objective(batch).scaled(scale)
                found = probe(trainer.policy, self.spec, batch.rollouts, objective, step)
                if trainer.policy.origin.originals and not trainer.findings.quantize_kls:
                    found.extend(
                        probe_quantization(trainer.policy, self.spec, batch.rollouts, step)
                    )
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                self.logger.notice("A probe ran out of memory and was skipped. Lower probe.tokens.")
                return {}
        trainer.findings.extend(found)
        self.logger.emit("summary", metrics=trainer.findings.metrics())
        return found.metrics()

    def measure(self) -> dict[str, float]:
        return record_peaks(self.meters, self.world, self.logger)

    def save_checkpoint(self) -> None:
        folder, step = self.logger.folder.checkpoints_dir, self.stop.whole_step
        progress = replace(self.trainer.progress(step), cursor=self.cursor, scalars=self.scalars)
        with self.meters.phase("save"):
            probe_state = self.trainer.update_probe.state()
            checkpoint.save(folder, progress, self.trainer.engine, self.logger.writes, probe_state)
        self.logger.emit("checkpoint", step)

    def save_model(self) -> None:
        policy, logger = self.trainer.policy, self.logger
        with self.meters.phase("save"), policy.placement.weights():
            if logger.writes:
                folder = logger.folder.model_dir
                save_model(policy, self.trainer.source, self.spec, folder, logger.notice)
        logger.emit("model", self.stop.whole_step)


def _require_finite(norm: float, step: int, spec: RunSpec) -> None:
    if not math.isfinite(norm):
        fate = (
            "only its finite part was applied" if spec.optimizer.in_backward else "was not applied"
        )
        overflow = ", or use bfloat16 or float32" if spec.model.dtype == "float16" else ""
        raise Diverged(
            f"The gradient at step {step} is not finite, and {fate}. Lower train.lr{overflow}."
        )
