"""A whole run's settings: validation across groups, and a run's identity."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from grpo_frontier.errors import BadInput
from grpo_frontier.spec import groups, limits, objects, sizing
from grpo_frontier.spec.fields import build, flatten, nested, setting
from grpo_frontier.spec.redact import expanded
from grpo_frontier.spec.sampler import SamplerSpec
from grpo_frontier.spec.task import TaskSpec

# What `report_to` may name, with its title. MLflow gets every run.
TRACKERS = {"tensorboard": "TensorBoard", "wandb": "W&B"}
# These say where a run is recorded. They are in no name or identity, and no sweep varies them.
RECORD_KEYS = ("output_dir", "resume", "report_to")
# Where a run's data lies does not change what it measures either.
_PATHS = {*RECORD_KEYS, "task.path", "task.eval_path"}
# These guard a run against losing work, and change none of its results.
_SAFEGUARDS = {"train.checkpoint_minutes", "train.keep_checkpoint"}


@dataclass(frozen=True)
class RunSpec:
    model: groups.ModelSpec = field(default_factory=groups.ModelSpec)
    lora: groups.LoraSpec = field(default_factory=groups.LoraSpec)
    task: TaskSpec = field(default_factory=TaskSpec)
    algo: groups.AlgoSpec = field(default_factory=groups.AlgoSpec)
    head: groups.HeadSpec = field(default_factory=groups.HeadSpec)
    entropy: groups.EntropySpec = field(default_factory=groups.EntropySpec)
    offload: groups.OffloadSpec = field(default_factory=groups.OffloadSpec)
    cuda_graph: groups.CudaGraphSpec = field(default_factory=groups.CudaGraphSpec)
    train: groups.TrainSpec = field(default_factory=groups.TrainSpec)
    rollout: groups.RolloutSpec = field(default_factory=groups.RolloutSpec)
    rollout_is: groups.RolloutIsSpec = field(default_factory=groups.RolloutIsSpec)
    probe: groups.ProbeSpec = field(default_factory=groups.ProbeSpec)
    budget: groups.BudgetSpec = field(default_factory=groups.BudgetSpec)
    seed: int = setting(0, at_least=0, below=2**32)
    device: str = setting("auto", choices=("auto", "cpu", "cuda"))
    output_dir: str = "outputs"
    resume: str | None = None
    optimizer: groups.OptimizerSpec = field(default_factory=groups.OptimizerSpec)
    eval: groups.EvalSpec = field(default_factory=groups.EvalSpec)
    deterministic: bool = False
    sampler: SamplerSpec = field(default_factory=SamplerSpec)
    report_to: list[str] = setting([], choices=TRACKERS)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """A validated spec from nested plain data. Raises `BadInput`. Touches no file."""
        spec = cls.from_record(data)
        spec.check_limits()
        return spec

    @classmethod
    def from_record(cls, data: Mapping[str, Any]) -> Self:
        """The same for a stored run, which may be older than a limit that it is over."""
        spec = build(cls, data)
        for group in spec._groups().values():
            group.check()
        spec._check_across_groups()
        return spec

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def with_values(self, changes: Mapping[str, Any]) -> Self:
        """A validated copy with dotted keys changed, as in `{"train.steps": 2}`."""
        data = self.to_dict()
        for key, value in changes.items():
            group, _, name = key.rpartition(".")
            (data.setdefault(group, {}) if group else data)[name] = value
        spec = self.from_record(data)
        if spec.resume is None:  # a run that has begun keeps its sizes
            spec.check_limits()
        return spec

    def with_environment(self) -> Self:
        """A copy with the value of each `${oc.env:NAME}`. It must not be stored or shown."""
        return self.from_record(expanded(self.to_dict()))

    def with_objects_in(self, folder: str | Path) -> Self:
        """With each stored object named in that folder, or for "" as spec.json names it."""
        flat = flatten(self.to_dict())
        moved = {key: objects.moved(flat[key], folder) for key in objects.KEYS}
        return self.from_record(nested(flat | moved)) if objects.folders_of(flat) else self

    @property
    def is_multi_turn(self) -> bool:
        """Whether the completions of a group may each go on from a context of their own."""
        if self.task.name == "synthetic":
            return self.task.distinct_prompts or (self.rollout.max_turns or 1) > 1
        return self.task.has_tools

    def as_synthetic(self, longest_prompt: int, eval_size: int) -> Self:
        """The worst case: every prompt and completion as long as it can be, in as many turns."""
        task, turns = self.task, self.rollout.max_turns
        is_distinct = task.distinct_prompts if task.name == "synthetic" else bool(task.environment)
        if task.name != "synthetic":
            turns = max(2, turns or 2) if task.has_tools else None
        synthetic = TaskSpec(
            name="synthetic",
            max_prompt_tokens=longest_prompt,
            eval_size=eval_size,
            distinct_prompts=is_distinct,
        )
        rollout, train = replace(self.rollout, max_turns=turns), replace(self.train, epochs=None)
        return replace(self, task=synthetic, rollout=rollout, train=train)

    def inert(self) -> groups.Inert:
        """The keys whose values change nothing that this run computes or measures, and why."""
        by_group = {name: group.inert() for name, group in self._groups().items()}
        if not self.algo.beta or self.lora.rank:
            by_group["offload"] = replace(self.offload, reference=False).inert() | {
                "reference": "without a separate reference model: algo.beta above 0, and no LoRA"
            }
        idle = flatten(by_group)
        if not sizing.zero_stage(self.offload, self.train):
            why = "without DeepSpeed: offload.zero_stage=1, 2 or 3, or several processes"
            idle |= {"offload.reduce_bucket_mib": why, "offload.gather_bucket_mib": why}
        if self.offload.stream_layers:
            why = "with offload=layers, since a CUDA graph cannot fetch weights"
            idle |= {f"cuda_graph.{key}": why for key in vars(self.cuda_graph)}
        if not self.task.evaluates:
            for key in ("every", "samples", "temperature", "top_p", "keep_best"):
                idle[f"eval.{key}"] = "without held-out prompts: task.eval_size above 0"
        if not self.rollout.tool_concurrency:
            idle["rollout.tool_timeout"] = "with rollout.tool_concurrency=0"
        if not self.task.has_tools:
            turns = () if self.task.name == "synthetic" else ("max_turns",)
            for key in ("max_tool_tokens", "tool_timeout", "tool_concurrency", *turns):
                idle[f"rollout.{key}"] = "without task.tools or task.environment"
        if self.rollout.window and not sizing.has_window(self.rollout):
            idle["rollout.window"] = "unless it is below rollout.max_new_tokens - 1"
        if not self.model.rounds_updates:
            idle["optimizer.rounding"] = "without 16-bit weights and model.master_weights=false"
        if not self.optimizer.is_adam:
            why = "without optimizer=adamw or adamw_8bit"
            idle |= {"train.adam_beta1": why, "train.adam_beta2": why}
        return idle

    def lossy(self) -> dict[str, Any]:
        """The settings that give up part of the update for memory. With none, a run is exact.

        Exact means the update of float32 AdamW on every weight, for the run's own objective.
        """
        estimates_entropy = self.algo.trains_on_entropy and self.entropy.estimator != "exact"
        changes_update = {
            "model.dtype": self.model.dtype != "float32",
            "model.master_weights": self.model.rounds_updates,
            "model.quantize": self.model.quantize != "none",
            "lora.rank": self.lora.rank > 0,
            "optimizer.name": self.optimizer.name != "adamw",
            "optimizer.in_backward": self.optimizer.in_backward,
            "optimizer.rounding": self.model.rounds_updates,
            "rollout.cache_dtype": self.rollout.cache_dtype not in ("same", self.model.dtype),
            "rollout.window": sizing.has_window(self.rollout),
            "head.name": self.head.name == "sparse",
            "entropy.name": estimates_entropy,
        }
        flat = flatten(self.to_dict())
        return {key: flat[key] for key, changes in changes_update.items() if changes}

    def is_lossier_than(self, other: Self) -> bool:
        return bool(self.lossy().items() - other.lossy().items())

    def active(self) -> dict[str, Any]:
        """The flat settings that shape the run: no paths, labels or keys without effect."""
        left_out = self.inert().keys() | _PATHS | _SAFEGUARDS
        flat = flatten(self.to_dict()) | {"entropy.name": self.entropy.estimator}
        if self.cuda_graph.name == "exponential" and self.cuda_graph.mixed_prefill_count:
            flat["cuda_graph.mixed_prefill_count"] = 1  # its grid only asks whether this is 0
        return {key: value for key, value in flat.items() if key not in left_out}

    def hash(self) -> str:
        """Equal for two specs that would do the same work on the same data."""
        chosen = json.dumps(distinguishing(self.active()), sort_keys=True)
        return hashlib.sha256(chosen.encode()).hexdigest()[:12]

    def _groups(self) -> dict[str, groups.Group]:
        return {name: item for name, item in vars(self).items() if isinstance(item, groups.Group)}

    def _check_across_groups(self) -> None:
        self.sampler.check_beside(flatten(self.to_dict()))
        if self.entropy.name == "none" and self.algo.trains_on_entropy:
            raise BadInput(
                "algo.entropy_coef and algo.top_entropy_quantile need an entropy, but "
                "entropy=none. Choose entropy=exact, topk or topk_tail."
            )
        if sizing.has_window(self.rollout) and self.is_multi_turn:
            raise BadInput(
                "rollout.window does not work with tools or an environment, where each turn's "
                "prompt holds all earlier turns. Use rollout.cache_tokens instead."
            )
        if self.offload.streams_state and self.train.processes > 1:
            raise BadInput(
                f"offload={'disk' if self.offload.moments_to_disk else 'host'} runs in one "
                "process. With train.processes above 1, shard the optimizer instead: "
                "offload=none offload.zero_stage=2."
            )
        if self.offload.stream_layers and not self.eval.only:
            self._check_streamed_layers()
        if sizing.zero_stage(self.offload, self.train) and not self.eval.only:
            self._check_under_deepspeed()
        if self.model.quantize != "none" and not (self.lora.rank or self.eval.only):
            raise BadInput(
                f"model.quantize={self.model.quantize} freezes the weights, so nothing would "
                "train. Add lora=r16, or set model.quantize=none."
            )
        if self.model.quantize != "none" and sizing.zero_stage(self.offload, self.train) == 3:
            raise BadInput(
                f"ZeRO-3 (offload=params or offload.zero_stage=3) cannot shard the weights of "
                f"model.quantize={self.model.quantize}. Set offload=none offload.zero_stage=2, "
                "or model.quantize=none."
            )
        free, most = self.task.free_tokens, self.rollout.max_new_tokens
        if "length_penalty" in self.task.rewards and free >= most:
            raise BadInput(
                f"task.free_tokens={free} leaves length_penalty nothing to penalise. "
                f"Make it less than rollout.max_new_tokens (now {most})."
            )
        if self.train.epochs and self.task.name in ("synthetic", "environment"):
            raise BadInput(
                f"train.epochs counts passes over the rows, and task={self.task.name} has none. "
                "Set train.steps instead."
            )
        if self.eval.only and not self.task.evaluates:
            raise BadInput(
                "There is nothing to evaluate, because task.eval_size is 0. "
                "Set it to the number of prompts to score, as in task.eval_size=64."
            )

    def _check_streamed_layers(self) -> None:
        if not self.lora.rank:
            raise BadInput(
                "offload=layers streams frozen weights, and this run trains all of them. "
                "Add lora=r16, or use offload=params."
            )
        if sizing.zero_stage(self.offload, self.train):
            raise BadInput(
                "offload=layers runs in one process, without DeepSpeed. "
                "Set train.processes=1 offload.zero_stage=0, or use offload=params."
            )

    def _check_under_deepspeed(self) -> None:
        name, model = self.optimizer.name, self.model
        reasons = {
            f"optimizer={name}": name in ("adamw_8bit", "adafactor")
            and "steps on flat shards of float32 state",
            "optimizer.in_backward=true": self.optimizer.in_backward
            and "sums the whole gradient before it steps",
            "model.master_weights=false": model.rounds_updates and "always keeps master weights",
            "model.dtype=float16": model.dtype == "float16"
            and "is set up here without loss scaling",
        }
        processes, stage = self.train.processes, self.offload.zero_stage
        cause = f"offload.zero_stage={stage}" if stage else f"train.processes={processes}"
        for chosen, reason in reasons.items():
            if reason:
                raise BadInput(
                    f"{chosen} does not work with {cause}, which takes DeepSpeed: it {reason}. "
                    "Use one process, with offload=none, host or disk."
                )
        if self.offload.cpu_adam and name != "adamw":
            raise BadInput(
                f"optimizer={name} does not work with offload.cpu_adam=true, which is an AdamW. "
                "Use offload=optimizer_torch, or offload=none."
            )

    def check_limits(self) -> None:
        limits.check_keys(flatten(self.to_dict()))
        train, task = self.train, self.task
        completions = train.prompts * train.group_size
        limits.check("train.prompts × train.group_size", completions, limits.COMPLETIONS)
        held_out, longest = task.eval_size or 0, task.max_prompt_tokens or 0
        if task.environment:
            limits.check(
                "The number of environments that a process needs at once",
                max(sizing.sequences_per_process(train), -(-held_out // train.processes)),
                limits.ENVIRONMENTS,
                "Lower train.prompts, train.group_size or task.eval_size.",
            )
        if task.name == "synthetic":  # for other tasks these keys only cap what the data holds
            limits.check(
                "With task=synthetic, task.max_prompt_tokens", longest, limits.SYNTHETIC_PROMPT
            )
            limits.check(
                "With task=synthetic, (train.prompts + task.eval_size) × task.max_prompt_tokens",
                (train.prompts + held_out) * longest,
                limits.SYNTHETIC_TOKENS,
            )
            limits.check_held_out(held_out, self.eval.draws)


_WHEN_ABSENT = flatten(RunSpec().to_dict())


def distinguishing(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that name a run or a sweep: those that say more than an absent key does.

    A new key therefore renames nothing, and a new default renames only what it changes.
    """
    return {
        key: objects.moved(value)
        for key, value in flat.items()
        if value != _WHEN_ABSENT.get(key, ...) and key not in _SAFEGUARDS
    }
