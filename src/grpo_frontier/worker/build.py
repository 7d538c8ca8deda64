"""The parts of a run, put together. Whatever can be refused without weights is refused first."""

import gc
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo_frontier.errors import BadInput
from grpo_frontier.ops.head import backend
from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.engines import Engine, checkpoint, make_engine
from grpo_frontier.worker.measure.probe import Findings
from grpo_frontier.worker.model.loading import checkpoint_activations, load_policy
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.model.reference import Reference, make_reference
from grpo_frontier.worker.model.source import ModelSource, open_source
from grpo_frontier.worker.rollout.collect import Collector
from grpo_frontier.worker.runtime import machine
from grpo_frontier.worker.runtime.journal import Journal
from grpo_frontier.worker.runtime.world import World
from grpo_frontier.worker.tasks import load_task
from grpo_frontier.worker.tasks.types import Task
from grpo_frontier.worker.update.passes import Updater


@dataclass(frozen=True)
class Trainer:
    source: ModelSource
    task: Task
    policy: Policy
    reference: Reference | None
    engine: Engine
    collector: Collector
    updater: Updater
    findings: Findings  # of the probes so far
    steps_done: int  # before this process started


def assemble(spec: RunSpec, world: World, journal: Journal) -> Trainer:
    hardware, versions = machine.describe_hardware(world.device), machine.describe_versions()
    journal.emit("setup", hardware=hardware, versions=versions)
    path, saved = checkpoint.latest(journal.folder.checkpoints_dir) if spec.resume else (None, None)
    source = open_source(spec.model)
    task = load_task(spec, source.tokenizer)
    if saved:
        _check_resumable(spec, task, saved)
    for message in task.notices:
        journal.notice(message)

    longest = task.longest_prompt + spec.rollout.max_new_tokens
    policy = load_policy(spec, source, world.device, longest, journal.notice)
    effective = _effective(spec, policy, world, journal) | dict(task.facts)
    scratch = Path(spec.offload.disk_dir or journal.folder.path).expanduser()
    reference, place = make_reference(policy, spec, scratch, lambda: engine.whole_weights())
    if spec.train.activation_checkpointing:
        checkpoint_activations(policy.model)
    engine: Engine = make_engine(policy, spec, world, scratch, journal.notice)
    if path and saved:
        checkpoint.restore(path, saved, policy, engine)
    collector = Collector(spec, policy, source.tokenizer, task, world, journal.notice)
    effective |= {"reference": place, "rollout.end_ids": sorted(collector.stopping.end_ids)}
    journal.emit("setup", effective=effective | engine.effective | collector.sampler.effective)

    gc.collect()
    gc.freeze()  # the libraries' objects would otherwise be walked, mid-step, by full collections
    return Trainer(
        source,
        task,
        policy,
        reference,
        engine,
        collector,
        Updater(spec, policy, engine, world),
        Findings(**saved.findings) if saved else Findings(),
        saved.step if saved else 0,
    )


def _check_resumable(spec: RunSpec, task: Task, saved: checkpoint.Checkpoint) -> None:
    if saved.data_hash != task.facts.get("task.data_hash"):
        raise BadInput(
            f"The data of this run ({spec.task.path or spec.task.name}) has changed since its "
            "checkpoint, so it would not see the same prompts. Restore it, or start a new run."
        )
    if saved.step > spec.train.steps:
        raise BadInput(f"The checkpoint is at step {saved.step}. Set train.steps to that or more.")


def _effective(spec: RunSpec, policy: Policy, world: World, journal: Journal) -> dict[str, Any]:
    on_cuda, weight = world.device.type == "cuda", policy.head().weight
    effective: dict[str, Any] = {
        "device": world.device.type,
        "memory.measure": "reserved by the CUDA allocator" if on_cuda else "resident",
        "model.parameters": sum(p.numel() for p in policy.parameters()),
        "model.trained_parameters": sum(p.numel() for p in policy.parameters() if p.requires_grad),
        "train.processes": world.size,
        "train.share_prefixes": policy.packed,
        "entropy.name": spec.entropy.estimator,
        "offload.activations": spec.offload.activations and on_cuda,
    }
    if weight is not None:
        if spec.entropy.k >= len(weight) and spec.entropy.name != "none":
            effective["entropy.name"] = "exact"
        if spec.head.name != "full":
            effective["head.chunk_tokens"] = spec.head.chunk_tokens or backend.chunk_tokens_for(
                weight
            )
        if spec.head.name in ("fused", "sparse"):
            effective["head.kernel"] = (
                "torch" if backend.passes_for(weight) is backend.rows else "triton"
            )
    if spec.offload.activations and not on_cuda:
        journal.notice(
            "offload.activations does nothing on a CPU, where they are on the host already."
        )
    if spec.cuda_graph.name != "none" and not on_cuda and policy.packed:
        journal.notice("Without CUDA no graph is captured. The same sizes and padding run eagerly.")
    return effective
