"""The settings that save memory: exact ones in their order of cost, and then lossy ones."""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config import presets
from grpo_frontier.lab.config.space import Point, Value
from grpo_frontier.prediction import (
    ACTIVATIONS,
    CACHE,
    GRADIENTS,
    GRAPHS,
    HEAD,
    STATE,
    WEIGHTS,
    Prediction,
)
from grpo_frontier.spec import RunSpec, sizing

_SMALLEST_CHUNK = 64
_PLACEMENT_KEYS = {"offload", "offload.zero_stage", "offload.optimizer_to_cpu", "offload.cpu_adam"}

# By part of a peak, the least share of it that a change can leave. Only ever too hopeful, it spares
# the predictions of settings that have no chance.
Leaves = Mapping[str, float]

# In the order of what they free on the device: the moments; the same, and the host's copy of them;
# the master weights too; and the gradients. All weights are whole while a run samples.
_PLACES: dict[Value, Leaves] = {
    "host": {STATE: 0.0},
    "disk": {STATE: 0.0},
    "optimizer": {STATE: 0.0, GRADIENTS: 0.0},
    "optimizer_torch": {STATE: 0.0, GRADIENTS: 0.0},
    "params": {STATE: 0.0, GRADIENTS: 0.0},
}


@dataclass(frozen=True)
class Lever:
    key: str
    leaner: Sequence[Value]  # each costs more time than the last, and saves more
    faster: Sequence[Value] = ()  # than the user's own value, the fastest first

    @property
    def values(self) -> list[Value]:
        """From the fastest to the leanest. None stands for the user's own."""
        return [*self.faster, None, *self.leaner]


@dataclass(frozen=True)
class LossyRecipe:
    point: Point
    leaves: Leaves = field(default_factory=dict)


def exact_levers(
    spec: RunSpec, longest_prompt: int, on_gpu: bool, pinned: frozenset[str] = frozenset()
) -> list[Lever]:
    """Those that can still move and are not `pinned`, the costliest in time first."""
    train, offload = spec.train, spec.offload
    groups, at_once = sizing.prompts_per_process(train), sizing.slots(train, spec.rollout)
    fewer = sorted({max(groups // 2, 1) * train.group_size, train.group_size}, reverse=True)
    has_reference = spec.algo.beta > 0 and not spec.lora.rank
    is_chunked = spec.head.name in ("fused", "sparse")
    may_graph = on_gpu and train.share_prefixes and not any("cuda_graph." in k for k in pinned)
    has_graphs = spec.cuda_graph.name != "none"
    smaller, larger = _micro_batch_sizes(spec, longest_prompt)
    has_chunk = 0 < spec.head.chunk_tokens <= _SMALLEST_CHUNK
    levers = [
        Lever("offload", [] if pinned & _PLACEMENT_KEYS else _places(spec, on_gpu)),
        Lever("offload.activations", _if(on_gpu and not offload.activations, True)),
        Lever("train.activation_checkpointing", _if(not train.activation_checkpointing, True)),
        Lever("offload.reference", _if(has_reference and not offload.reference, True)),
        Lever(
            "cuda_graph",
            _if(may_graph and has_graphs, "none"),
            _if(may_graph and not has_graphs, "linear"),
        ),
        Lever("rollout.max_sequences", [rows for rows in fewer if rows < at_once]),
        Lever("train.micro_batch_tokens", smaller, larger),
        Lever("head.chunk_tokens", _if(is_chunked and not has_chunk, _SMALLEST_CHUNK)),
    ]
    return [lever for lever in levers if len(lever.values) > 1 and lever.key not in pinned]


def head_lever(spec: RunSpec) -> list[Lever]:
    """Exact too, but `fit` leaves the head as the user chose it."""
    return [Lever("head", ["fused"])] if spec.head.name in ("full", "chunked") else []


def leaves(key: str, value: Any, spec: RunSpec, before: Prediction, phase: str) -> Leaves:
    """What moving a lever can leave of that phase's peak, which was predicted `before`."""
    in_passes, samples = phase in ("update", "reference"), phase == "rollout"
    if key == "offload":
        has_masters = before.effective["model.dtype"] != "float32" and spec.model.master_weights
        if has_masters and value in ("host", "disk"):
            return {STATE: 4 / (4 + sizing.optimizer_bytes(spec.optimizer))}
        if has_masters and value != "params":  # ZeRO-2 then sums the gradient on the device
            return {STATE: 0.0}
        return {**_PLACES[value], WEIGHTS: 0.0 if value == "params" and not samples else 1.0}
    if key == "rollout.max_sequences":
        share = value / sizing.slots(spec.train, spec.rollout)
        return {CACHE: share, GRAPHS: share} | ({HEAD: share, ACTIVATIONS: 0.0} if samples else {})
    if key == "train.micro_batch_tokens" and in_passes:
        share = min(1.0, value / before.summary["update/largest_micro_batch"])
        return {ACTIVATIONS: 0.9 * share, HEAD: 0.9 * share}
    freed = {
        "offload.activations": (ACTIVATIONS, HEAD) if in_passes else (),
        "train.activation_checkpointing": (ACTIVATIONS,) if in_passes else (),
        "cuda_graph": (GRAPHS,) if samples else (GRAPHS, CACHE),
        "head.chunk_tokens": (HEAD,) if in_passes else (),
        "head": (HEAD, ACTIVATIONS) if in_passes else (),
    }
    if key == "offload.reference":
        return {} if phase == "reference" else {WEIGHTS: 0.4}
    return dict.fromkeys(freed.get(key, ()), 0.0)


def lossy_recipes(spec: RunSpec, on_gpu: bool, given: Sequence[str]) -> list[LossyRecipe]:
    """The mildest first. On a GPU each takes 16-bit weights too, as nearly every run there does."""
    halved = {WEIGHTS: 0.5, ACTIVATIONS: 0.4, HEAD: 0.4, CACHE: 0.5, GRAPHS: 0.0}
    narrow: Point = {"model.dtype": "auto"} if on_gpu and spec.model.dtype == "float32" else {}
    base = halved if narrow else {}
    lora: Point = {} if spec.lora.rank else {"lora": "r16"}
    adapted = {**base, GRADIENTS: 0.0, STATE: 0.0, ACTIVATIONS: 0.2}
    adapted[WEIGHTS] = base.get(WEIGHTS, 1.0) * (0.5 if spec.algo.beta else 1)
    kept = [name for text in given for name in presets.names_in(text)][-2:]
    minimal = presets.as_value([*(name for name in kept if name == "gpu"), "minimal"])
    eight_bits: Point = {"optimizer": "adamw_8bit"} if spec.optimizer.name == "adamw" else {}
    recipes = [
        LossyRecipe(narrow, base),
        LossyRecipe(narrow | eight_bits, {**base, STATE: 0.25}),
        LossyRecipe(narrow | lora, adapted),
        LossyRecipe(
            {"preset": minimal}, {**halved, GRADIENTS: 0.0, STATE: 0.0, ACTIVATIONS: 0.0, HEAD: 0.0}
        ),
        LossyRecipe(narrow | lora | {"model.quantize": "nf4"}, adapted | {WEIGHTS: 0.05}),
    ]
    distinct = {tuple(recipe.point.items()): recipe for recipe in reversed(recipes) if recipe.point}
    return [recipe for recipe in recipes if distinct.get(tuple(recipe.point.items())) is recipe]


def adds_loss(spec: RunSpec, asked: RunSpec) -> bool:
    return bool(spec.lossy().items() - asked.lossy().items())


def _places(spec: RunSpec, on_gpu: bool) -> list[Value]:
    """On a CPU the host is the device, so only the disk frees anything."""
    offload, name = spec.offload, spec.optimizer.name
    if offload.zero_stage or offload.moments_to_disk:
        return []
    places: list[Value] = []
    if spec.train.processes == 1 and sizing.optimizer_bytes(spec.optimizer):
        places += [*_if(on_gpu and not offload.moments_to_host, "host"), "disk"]
    try:
        spec.with_values({"offload.zero_stage": 2, "offload.moments_to_host": False})
    except BadInput:
        return places
    if on_gpu and not spec.lora.rank:  # an adapter's state is too small to be worth DeepSpeed
        places += ["optimizer", "params"] if name == "adamw" else ["optimizer_torch"]
    return places


def _micro_batch_sizes(spec: RunSpec, longest_prompt: int) -> tuple[list[Value], list[Value]]:
    """Smaller sizes, down to one sequence, and larger ones, from the whole batch down.

    Of sizes that give equally many micro-batches, only the smallest is kept.
    """
    if spec.optimizer.in_backward:  # then each micro-batch is a step, so their size is not exact
        return [], []
    train, own = spec.train, spec.train.micro_batch_tokens

    def split(tokens: int) -> list[int]:
        return sizing.worst_micro_batches(train, spec.rollout, longest_prompt, tokens)

    (whole,), counts = split(2**62), {len(split(own)) if own else 0}
    sizes = []
    for halvings in range(whole.bit_length()):
        # The least that gives as few as that share of the batch would.
        wanted = min(2**halvings, sizing.sequences_per_process(train))
        size = bisect.bisect_left(range(whole + 1), True, 1, key=lambda n: len(split(n)) <= wanted)
        if len(parts := split(size)) not in counts:
            counts.add(len(parts))
            sizes.append(max(parts))
    if not own:  # it follows the free memory already, and only a fixed size can be smaller
        return [*sizes[-1:]], []
    return [n for n in sizes if n < own], [n for n in sizes if n > own]


def _if(condition: bool, value: Value) -> list[Value]:
    return [value] if condition else []
