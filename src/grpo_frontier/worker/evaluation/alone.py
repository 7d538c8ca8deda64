"""Evaluating without training: no engine, optimizer or reference is made."""

from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from torch import Tensor

from grpo_frontier.errors import BadInput
from grpo_frontier.records import RunFolder
from grpo_frontier.spec import HeadSpec, LoraSpec, ProbeSpec, RunSpec, TaskSpec, sizing
from grpo_frontier.spec.defaults import resolve
from grpo_frontier.spec.objects import moved
from grpo_frontier.spec.task import GYM, RESERVED
from grpo_frontier.worker.build import describe_policy, join_weights, scratch_folder, weight_store
from grpo_frontier.worker.evaluation.scores import REWARD, evaluate, record_as_last
from grpo_frontier.worker.measure.meters import Meters, record_peaks
from grpo_frontier.worker.model.loading import load_policy
from grpo_frontier.worker.model.saved_adapter import read_as_trained, set_adapter_tensors
from grpo_frontier.worker.model.source import ModelSource, explaining_failure, open_source
from grpo_frontier.worker.rollout.collect import Collector
from grpo_frontier.worker.rollout.samplers import Stopping, check_sampler, make_sampler
from grpo_frontier.worker.runtime import machine
from grpo_frontier.worker.runtime.run_logger import RunLogger
from grpo_frontier.worker.runtime.world import World
from grpo_frontier.worker.tasks import load_task
from grpo_frontier.worker.update.footprint import Footprint, free_bytes


def evaluate_alone(spec: RunSpec, world: World, logger: RunLogger, meters: Meters) -> None:
    if (named := RunFolder(Path(spec.model.name).expanduser())).spec_file.is_file():
        raise BadInput(
            f"{spec.model.name} is a run folder. Set model.name={named.model_dir}, or score it "
            "with the run's own settings by `grpo-frontier eval`."
        )
    run = RunFolder.of_model(spec.model.name)
    with meters.phase("load"):
        collector = _assemble(spec, run, world, logger)
    steps_trained = run.step_of(named.path.resolve()) if run else 0  # a reward may read it
    with meters.phase("rollout"):
        metrics = evaluate(collector, logger, 0, steps_trained)
    if REWARD not in metrics:
        logger.notice("No completion got a reward, so there is no score. Check task.rewards.")
    logger.emit("setup", effective=collector.sampler.effective)
    record_as_last(logger, metrics)
    record_peaks(meters, world, logger)


def _assemble(spec: RunSpec, run: RunFolder | None, world: World, logger: RunLogger) -> Collector:
    hardware, versions = machine.describe_hardware(world.device), machine.describe_versions()
    logger.emit("setup", hardware=hardware, versions=versions)
    spec = resolve(spec, world.card)
    check_sampler(spec, world.device.type == "cuda")
    loading, source, adapter = _what_to_load(spec, run)
    task = load_task(spec, source.tokenizer, run or logger.folder)  # with the run's own date
    for message in task.notices:
        logger.notice(message)
    if not task.held_out:
        raise BadInput("No prompt is held out. Name the rows to score with task.eval_path.")
    if run and (seen := _among_training_rows(spec.task, len(task.held_out), run)):
        logger.notice(
            f"{seen:,} of these {len(task.held_out):,} prompts were among that run's training "
            "rows, so this is no held-out score. Give other rows as task.eval_path."
        )

    longest = sizing.cache_length(spec.rollout, task.longest_prompt)
    # No loss is computed, so any model will do, and nothing is probed.
    loading = replace(loading, head=HeadSpec("full"), probe=ProbeSpec(every=0))
    store = weight_store(spec, world.device, scratch_folder(spec, logger))
    policy = load_policy(loading, source, world.device, longest, logger.notice, store)
    if adapter:
        with explaining_failure(spec.model):
            set_adapter_tensors(policy.model, adapter)
    join_weights(spec, policy)
    stopping = Stopping(spec.rollout, source.tokenizer, policy.model, task.fixed_length)
    effective = describe_policy(spec, policy, world) | {"rollout.end_ids": sorted(stopping.end_ids)}
    if spec.offload.stream_layers:
        footprint = Footprint.measure(policy, spec, task.longest_prompt)
        spare = free_bytes(world.device, spec) - footprint.without_gradient(0, policy.on_cuda)
        effective |= policy.placement.keep_layers(spare, spec.offload.resident_layers)
    logger.emit("setup", effective=effective | source.commits | dict(task.facts))
    sampler = make_sampler(policy, spec, stopping, task.longest_prompt, logger.notice)
    return Collector(spec, sampler, task, world)


def _what_to_load(
    spec: RunSpec, run: RunFolder | None
) -> tuple[RunSpec, ModelSource, dict[str, Tensor] | None]:
    """A LoRA run is scored as it trained, with its start and its adapter, to repeat its draws."""
    folder = Path(spec.model.name).expanduser()
    if run and spec.lora.rank and (found := read_as_trained(run, folder)):
        trained = run.spec_to_load()
        start = trained.model
        model = replace(spec.model, name=start.name, init=start.init, revision=start.revision)
        as_run = replace(spec, model=model, lora=trained.lora, seed=trained.seed)
        return replace(as_run, resume=str(run.path)), *found  # on the base that it began with
    return replace(spec, lora=LoraSpec()), open_source(spec.model), None


def _among_training_rows(asked: TaskSpec, count: int, run: RunFolder) -> int:
    """More prompts held out of the same rows are those that the run held out, and then others."""
    trained, source = run.read_spec().task, attrgetter("name", "path", "dataset", "subset", "split")
    asked = replace(asked, path=moved(asked.path))
    if source(asked) != source(trained) or not _holds_out_of_its_rows(asked):
        return 0
    kept_out = run.outcome().effective.get("task.eval_rows", trained.eval_size or 0)
    kept_out = kept_out if _holds_out_of_its_rows(trained) else 0
    return int(max(0, count - max(kept_out, RESERVED.get(asked.name, 0))))


def _holds_out_of_its_rows(task: TaskSpec) -> bool:
    # GSM8K from the hub has its own test split.
    has_rows = task.name in (*RESERVED, GYM) or task.path or task.dataset
    return bool(has_rows) and not (task.eval_path or task.eval_split)
