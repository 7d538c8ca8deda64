"""The parts of a run, put together. Whatever can be refused without weights is refused first."""

import gc
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

import grpo_frontier
from grpo_frontier.ops.head import backend
from grpo_frontier.spec import OffloadSpec, RunSpec, sizing
from grpo_frontier.spec.defaults import resolve
from grpo_frontier.worker import resume
from grpo_frontier.worker.engines import Engine, checkpoint, make_engine
from grpo_frontier.worker.engines.checkpoint import Progress
from grpo_frontier.worker.engines.types import trained_parameters
from grpo_frontier.worker.measure.meters import release_memory
from grpo_frontier.worker.measure.probe import Findings
from grpo_frontier.worker.measure.update_probe import UpdateProbe
from grpo_frontier.worker.model import quantized
from grpo_frontier.worker.model.fused_layers import projections
from grpo_frontier.worker.model.loading import load_policy
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.model.reference import make_reference
from grpo_frontier.worker.model.source import ModelSource, open_source, recorded_commits
from grpo_frontier.worker.model.weight_store import WeightStore
from grpo_frontier.worker.optim import make_optimizer
from grpo_frontier.worker.optim.schedule import share_of_peak
from grpo_frontier.worker.optim.storage import Backing, OnDisk, OnHost, place_state
from grpo_frontier.worker.rollout.collect import Collector
from grpo_frontier.worker.rollout.samplers import (
    Sampler,
    Stopping,
    check_sampler,
    kept_bytes,
    make_sampler,
)
from grpo_frontier.worker.runtime import machine
from grpo_frontier.worker.runtime.run_logger import RunLogger
from grpo_frontier.worker.runtime.world import World
from grpo_frontier.worker.tasks import load_task
from grpo_frontier.worker.tasks.types import Task
from grpo_frontier.worker.update.activations import (
    Offload,
    activation_offload,
    checkpoint_activations,
)
from grpo_frontier.worker.update.footprint import Footprint, free_bytes, size_micro_batches
from grpo_frontier.worker.update.passes import Updater


@dataclass(frozen=True)
class Trainer:
    spec: RunSpec  # as resolved for this device, and with the steps that train.epochs comes to
    source: ModelSource
    task: Task
    policy: Policy
    reference: Policy | None
    engine: Engine
    collector: Collector
    updater: Updater
    findings: Findings  # of the probes so far
    update_probe: UpdateProbe
    steps_done: int  # before this process started
    lr_scale: float  # below 1 where a decaying run was extended

    @property
    def streams(self) -> bool:
        return any(model and model.placement.streams for model in (self.policy, self.reference))

    def lr_share(self, step: int) -> float:
        return self.lr_scale * share_of_peak(self.spec.train, step)

    def progress(self, step: int) -> Progress:
        """For a checkpoint after that step."""
        return Progress(
            step,
            self.engine.optimizer.updates,
            self.collector.cursor,
            self.task.facts.get("task.data_hash"),
            asdict(self.findings),
            self.engine.get_scalars(),
            self.lr_share(step),
            self.spec.train.lr,
            grpo_frontier.__version__,
        )


def _backing(spec: OffloadSpec, scratch: Path) -> Callable[[int], Backing]:
    return partial(OnDisk, scratch) if spec.moments_to_disk else OnHost


def weight_store(spec: RunSpec, device: torch.device, scratch: Path) -> WeightStore:
    """Beside a GPU, weights may take half of the host's free memory before they go to the disk."""
    host = torch.device("cpu")
    return WeightStore(scratch, 0 if device == host else free_bytes(host, spec) // 2)


def scratch_folder(spec: RunSpec, logger: RunLogger) -> Path:
    return Path(spec.offload.disk_dir or logger.folder.path).expanduser()


@dataclass(frozen=True)
class Factories:
    """Whatever reads files, holds weights or asks the device. The predictor hands in others."""

    source: Callable[..., ModelSource] = open_source
    policy: Callable[..., Policy] = load_policy
    store: Callable[[RunSpec, torch.device, Path], WeightStore] = weight_store
    reference: Callable[..., tuple[Policy | None, str]] = make_reference
    backing: Callable[[OffloadSpec, Path], Callable[[int], Backing]] = _backing
    engine: Callable[..., Engine] = make_engine
    sampler: Callable[..., Sampler] = make_sampler
    updater: Callable[..., Updater] = Updater
    activation_offload: Callable[[OffloadSpec, bool, Path], Offload] = activation_offload
    free_bytes: Callable[[torch.device, RunSpec], int] = free_bytes
    release_memory: Callable[[torch.device], None] = release_memory


REAL = Factories()


def assemble(spec: RunSpec, world: World, logger: RunLogger, make: Factories = REAL) -> Trainer:
    hardware, versions = machine.describe_hardware(world.device), machine.describe_versions()
    logger.emit("setup", hardware=hardware, versions=versions)
    spec = resolve(spec, world.card)
    saved = checkpoint.latest(logger.folder, spec.train) if spec.resume else None
    check_sampler(spec, world.device.type == "cuda")
    source = make.source(spec.model, **recorded_commits(logger.folder))
    task = load_task(spec, source.tokenizer, logger.folder)
    if spec.train.epochs:  # only the task knows how many rows are left to train on
        steps = spec.train.steps_over(task.facts["task.train_rows"])
        spec = replace(spec, train=replace(spec.train, steps=steps))
    progress = saved.progress if saved else Progress(0, 0, 0, task.facts.get("task.data_hash"), {})
    resume.check(spec, task.facts, progress, logger)
    for message in task.notices:
        logger.notice(message)

    longest = sizing.cache_length(spec.rollout, task.longest_prompt)
    scratch = scratch_folder(spec, logger)
    store = make.store(spec, world.device, scratch)
    policy = make.policy(spec, source, world.device, longest, logger.notice, store)
    with policy.placement.model():
        effective = _effective(spec, policy, world, logger) | source.commits | dict(task.facts)
        footprint = _footprint(spec, policy, task)
    join_weights(spec, policy, make)
    reference, place = make.reference(policy, spec)
    if spec.train.activation_checkpointing:
        checkpoint_activations(policy.model)
    offload = make.activation_offload(spec.offload, policy.on_cuda, scratch)
    update_probe = UpdateProbe(spec, trained_parameters(policy), world)
    optimizer = make_optimizer(spec)
    keep = place_state(spec.offload, world.device, optimizer, make.backing(spec.offload, scratch))
    engine = make.engine(policy, optimizer, spec, world, keep, logger.notice, update_probe.sample)
    if saved:
        # The checks at load leave freed memory behind, and reading a checkpoint would add to it.
        make.release_memory(world.device)
        checkpoint.restore(saved, engine, policy.origin.frozen)
        update_probe.restore(saved.probe_state())
    tokens = spec.train.micro_batch_tokens
    if footprint:
        make.release_memory(world.device)
        free = make.free_bytes(world.device, spec) - engine.late_state_bytes
        in_update = free - engine.gradient_bytes
        on_host = make.free_bytes(torch.device("cpu"), spec) - engine.late_host_bytes
        tokens = tokens or size_micro_batches(
            spec, footprint, in_update, on_host, task.longest_prompt, policy, world, logger
        )
        spare = free - footprint.without_gradient(tokens, policy.on_cuda)
        if spec.offload.stream_layers:  # these layers stay through the update too
            spare = min(spare, in_update - footprint.of_update(tokens, spec, task.longest_prompt))
        effective |= _keep_layers(spec, policy, reference, min(world.gather([spare])), logger)
    effective["train.micro_batch_tokens"] = tokens
    copy_budget = footprint.copy_budget(spec, engine, tokens) if footprint else 0
    stopping = Stopping(spec.rollout, source.tokenizer, policy.model, task.fixed_length)
    sampler = make.sampler(policy, spec, stopping, task.longest_prompt, logger.notice, copy_budget)
    effective |= {"reference": place, "rollout.end_ids": sorted(stopping.end_ids)}
    logger.emit("setup", effective=effective | engine.effective | sampler.effective)

    gc.collect()
    gc.freeze()  # the libraries' objects would otherwise be walked, mid-step, by full collections
    return Trainer(
        spec,
        source,
        task,
        policy,
        reference,
        engine,
        Collector(spec, sampler, task, world, progress.cursor),
        make.updater(spec, policy, engine, world, tokens, offload),
        Findings(**progress.findings),
        update_probe,
        progress.step,
        resume.lr_scale(spec.train, progress, logger),
    )


def join_weights(spec: RunSpec, policy: Policy, make: Factories = REAL) -> None:
    """On a GPU, where they stay. Their products round differently, so `eval` joins them too."""
    stays = not (spec.offload.stream_layers or sizing.zero_stage(spec.offload, spec.train))
    if policy.on_cuda and stays:
        release = partial(make.release_memory, policy.device)
        projections.join_in_place(policy.model, policy.fused_layers.copies, release)


def _keep_layers(
    spec: RunSpec, policy: Policy, reference: Policy | None, spare: int, logger: RunLogger
) -> dict[str, Any]:
    """Each model may take all `spare` bytes, as the two never run at once."""
    wanted = spec.offload.resident_layers
    effective = reference.placement.keep_layers(spare, wanted) if reference else {}
    if spec.sampler.name == "native":  # vLLM takes the whole model
        effective |= policy.placement.keep_layers(spare, wanted)
    if policy.placement.streams and policy.on_cuda and spec.cuda_graph.name != "none":
        logger.notice("No graph is captured, since the layers are streamed while it samples.")
    return effective


def _footprint(spec: RunSpec, policy: Policy, task: Task) -> Footprint | None:
    is_needed = not spec.train.micro_batch_tokens or policy.fused_layers.copies
    if not (is_needed or spec.offload.moves_weights):
        return None
    footprint = Footprint.measure(policy, spec, task.longest_prompt)
    if spec.sampler.name == "native":
        return footprint
    fixed = footprint.fixed + kept_bytes(policy, spec, task.longest_prompt)
    return replace(footprint, fixed=fixed, cache=0, sampling=0)


def describe_policy(spec: RunSpec, policy: Policy, world: World) -> dict[str, Any]:
    """The effective settings that a run has whether or not it trains."""
    on_cuda = world.device.type == "cuda"
    return {
        "device": world.device.type,
        "memory.measure": "reserved by the CUDA allocator" if on_cuda else "resident",
        "model.dtype": spec.model.dtype,
        "model.parameters": quantized.parameter_count(policy),
        "train.processes": world.size,
        "train.share_prefixes": policy.packed,
    }


def _effective(spec: RunSpec, policy: Policy, world: World, logger: RunLogger) -> dict[str, Any]:
    on_cuda, head = world.device.type == "cuda", policy.head()
    effective = describe_policy(spec, policy, world) | {
        "model.trained_parameters": sum(p.numel() for p in policy.parameters() if p.requires_grad),
        "entropy.name": spec.entropy.estimator,
        "train.steps": spec.train.steps,
        "offload.activations": spec.offload.activations,
    }
    effective |= quantized.describe(policy)
    if (weight := head.weight) is not None:
        if spec.entropy.k >= len(weight) and spec.entropy.name != "none":
            effective["entropy.name"] = "exact"
        if spec.head.name != "full":
            effective["head.chunk_tokens"] = head.options["chunk_tokens"]
        if passes := head.options["passes"]:
            effective["head.kernel"] = "torch" if passes is backend.rows else "triton"
    is_native = spec.sampler.name == "native"
    if spec.cuda_graph.name != "none" and not on_cuda and (policy.packed or not is_native):
        how = "The same sizes and padding run" if is_native else "vLLM runs"
        logger.notice(f"Without CUDA no graph is captured. {how} eagerly.")
    return effective
