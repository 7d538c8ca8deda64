"""For `fit`: settings that trade time for memory at the same gradient, and the worst case."""

import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.overrides import parse, written
from grpo_frontier.lab.config.space import Dimension, Value, choice
from grpo_frontier.lab.results.constraints import Constraint
from grpo_frontier.records import RunFolder
from grpo_frontier.spec import RunSpec, TaskSpec, flatten, sizing

# DeepSpeed allocates the optimizer's state in the first step, so the peak may come in the second.
# The first is also left out of the step time.
_TRIAL_STEPS = 3
_GPU_ONLY = (
    *(("offload", option) for option in ("host", "optimizer", "optimizer_torch", "params")),
    ("offload.activations", True),
)
_PLACEMENT_KEYS = {"offload.zero_stage", "offload.optimizer_to_cpu", "offload.cpu_adam"}
_ALWAYS = ("load", "rollout", "reference", "update", "optimizer")


@dataclass(frozen=True)
class Lever:
    key: str
    leaner: list[Value]  # each saves more than the last
    relieves: tuple[str, ...]  # phases
    faster: tuple[Value, ...] = ()  # worth a try when memory is left over

    def dimension(self) -> Dimension:
        return choice(self.key, [*self.leaner, *self.faster])

    def rungs(self, on_gpu: bool) -> list[Value]:
        """On a CPU the host is the device, and moving things there saves nothing."""
        return [value for value in self.leaner if on_gpu or (self.key, value) not in _GPU_ONLY]


def usable_levers(spec: RunSpec, pinned: set[str]) -> list[Lever]:
    """Those that can still move and that the user has not set, the costliest in time first."""
    train, offload = spec.train, spec.offload
    sequence = sizing.cache_length(spec.rollout, spec.task.max_prompt_tokens)
    groups, at_once = sizing.prompts_per_process(train), sizing.slots(train, spec.rollout)
    tokens, batch = train.micro_batch_tokens, sizing.sequences_per_process(train) * sequence

    placed = offload.zero_stage or offload.streams_state or pinned & _PLACEMENT_KEYS
    if spec.optimizer.in_backward:  # then each micro-batch is a step, so their size is not exact
        pinned = pinned | {"train.micro_batch_tokens"}
    smaller = {max(tokens // 2, sequence), sequence}
    fewer = {max(groups // 2, 1) * train.group_size, train.group_size}
    has_reference = spec.algo.beta > 0 and not spec.lora.rank
    chunked = spec.head.name in ("fused", "sparse") and not 0 < spec.head.chunk_tokens <= 64
    levers = [
        Lever("offload.activations", _switch(not offload.activations), ("update",)),
        Lever("offload.reference", _switch(has_reference and not offload.reference), _ALWAYS),
        Lever(
            "train.activation_checkpointing",
            _switch(not train.activation_checkpointing),
            ("update",),
        ),
        Lever("offload", [] if placed else _placements(spec), _ALWAYS),
        Lever("rollout.max_sequences", _below(at_once, fewer), ("rollout",)),
        Lever(
            "train.micro_batch_tokens",
            _below(tokens or batch, smaller),  # 0 can stand for as much as the whole batch
            ("reference", "update"),
            tuple(tokens * n for n in (2, 4, 8, 16) if 0 < tokens * n // 2 < batch),
        ),
        Lever("head.chunk_tokens", [64] if chunked else [], ("reference", "update")),
    ]
    return [item for item in levers if (item.leaner or item.faster) and item.key not in pinned]


def budget_limits(spec: RunSpec, headroom: float) -> list[Constraint]:
    budgets = {
        "memory/peak_mib": spec.budget.device_gib,
        "memory/host_peak_mib": spec.budget.host_gib,
    }
    return [
        Constraint(metric, "<=", round(gib * 1024 * (1 - headroom), 1))
        for metric, gib in budgets.items()
        if gib
    ]


def worst_case(spec: RunSpec) -> list[str]:
    """Overrides for a short run in which every prompt and completion is as long as it can be."""
    task = TaskSpec(
        name="synthetic",
        max_prompt_tokens=_longest_prompt(spec),
        eval_size=min(spec.task.eval_size, spec.train.prompts * spec.train.group_size),
    )
    changes = flatten(asdict(task), "task.") | {
        "train.steps": _TRIAL_STEPS,
        "train.checkpoint_every": _TRIAL_STEPS if spec.train.checkpoint_every else 0,
        "budget.minutes": None,
    }
    before = flatten(spec.to_dict())
    return [written(key, value) for key, value in changes.items() if value != before[key]]


def as_tried(command: list[str], spec: RunSpec, summary: Mapping[str, float]) -> list[str]:
    """Full-length sequences can leave room in a micro-batch that shorter ones would fill.

    An automatic size is fixed too, since it might come out larger another time.
    """
    key, limit = "train.micro_batch_tokens", spec.train.micro_batch_tokens
    largest = int(summary.get("update/largest_micro_batch", limit))
    if 0 < limit <= largest:
        return command
    return [text for text in command if parse(text).key_or_group != key] + [f"{key}={largest}"]


def _longest_prompt(spec: RunSpec) -> int:
    """In tokens. Only the worker's side can tokenize, and it also checks the data on the way."""
    if spec.task.name == "synthetic":
        return spec.task.max_prompt_tokens
    with tempfile.TemporaryDirectory(prefix="grpo-frontier-") as scratch:
        folder = RunFolder(Path(scratch))
        folder.write_spec(spec)
        preview = ["-m", "grpo_frontier.worker.preview", str(folder.spec_file), "--longest-prompt"]
        done = subprocess.run([sys.executable, *preview], capture_output=True, text=True)
    if done.returncode:
        said = done.stderr.strip().splitlines() or [f"Reading the task failed ({done.returncode})."]
        raise BadInput(said[-1].removeprefix("Error: "))
    return int(done.stdout.split()[-1])


def _placements(spec: RunSpec) -> list[Value]:
    """The options of `offload` that this run's optimizer and precision allow."""
    streams = spec.train.processes == 1 and sizing.optimizer_bytes(spec.optimizer) > 0
    try:
        spec.with_values({"offload.zero_stage": 2})
    except BadInput:
        return ["host", "disk"] if streams else []
    if spec.optimizer.name != "adamw":  # the other two take DeepSpeedCPUAdam
        return ["optimizer_torch"]
    return ["optimizer", "disk", "params"] if streams else ["optimizer", "params"]


def _switch(can_turn_on: bool) -> list[Value]:
    return [True] if can_turn_on else []


def _below(limit: int, values: set[int]) -> list[Value]:
    return [value for value in sorted(values, reverse=True) if value < limit]
