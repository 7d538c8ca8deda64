"""The settings that are tried to save memory, in one table.

`predict`, `fit`, `preset=auto` and the advice after running out of memory choose among them, and a
resumed run may change the exact ones.
"""

import bisect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from grpo_frontier.errors import BadInput
from grpo_frontier.spec import sizing
from grpo_frontier.spec.prediction import (
    ACTIVATIONS,
    CACHE,
    GRADIENTS,
    GRAPHS,
    HEAD,
    STATE,
    WEIGHTS,
    Prediction,
)
from grpo_frontier.spec.run import RunSpec

Value = int | float | bool | str | None  # the right-hand side of an override
# By part of a peak, the least share of it that a change can leave. An estimate must err low, since
# a setting that would not fit even then is never predicted.
Leaves = Mapping[str, float]

_PASSES = ("reference", "update")
_WINDOW_SHARE = 4  # the window that is offered is this part of the longest completion
_PLACEMENT_KEYS = ("offload.zero_stage", "offload.optimizer_to_cpu", "offload.cpu_adam")
# The lossy levers that are offered together, the mildest first. On a GPU each takes 16-bit weights
# too, as nearly every run there does.
RECIPES = (
    ("model.dtype",),
    ("model.dtype", "optimizer"),
    ("model.dtype", "lora"),
    ("preset",),
    ("model.dtype", "lora", "model.quantize"),
    ("model.dtype", "rollout.cache_dtype"),
    ("model.dtype", "rollout.window"),
    ("model.dtype", "lora", "model.quantize", "rollout.cache_dtype", "rollout.window"),
)


@dataclass(frozen=True)
class Lever:
    key: str  # of its override: a setting, or a group
    leaner: Sequence[Value] = ()  # each saves more than the last; none where it does not apply
    # A function takes what `left` does.
    leaves: Leaves | Callable[..., Leaves] = field(default_factory=dict)
    phases: Collection[str] | None = None  # those that it helps; None is all
    faster: Sequence[Value] = ()  # than the user's own value, the fastest first
    is_exact: bool = True
    pinned_by: tuple[str, ...] = ()  # a user who sets a key that begins so has made this choice

    @property
    def values(self) -> list[Value]:
        """From the fastest to the leanest. None stands for the user's own."""
        return [*self.faster, None, *self.leaner]

    def is_leaner(self, value: Value, other: Value) -> bool:
        """A value that is not among its own is taken to be the leanest."""
        ranks = {known: rank for rank, known in enumerate(self.values)}
        return ranks.get(value, len(ranks)) > ranks.get(other, len(ranks))

    def left(self, value: Value, spec: RunSpec, before: Prediction, phase: str) -> Leaves:
        """What that value can leave of a phase's peak, which was predicted `before` for `spec`."""
        if self.phases and phase not in self.phases:
            return {}
        return self.leaves(value, spec, before, phase) if callable(self.leaves) else self.leaves


def table(
    spec: RunSpec, longest_prompt: int, on_gpu: bool, presets: Collection[str] = ()
) -> dict[str, Lever]:
    """Every lever, with its values for this run. Exact ones that cost the most time come first."""
    train, offload, head = spec.train, spec.offload, spec.head
    may_graph, has_graphs = (
        on_gpu and train.share_prefixes and not offload.stream_layers,
        spec.cuda_graph.name != "none",
    )
    smaller, larger = _micro_batch_sizes(spec, longest_prompt, on_gpu)
    window = spec.rollout.max_new_tokens // _WINDOW_SHARE
    may_window = not (spec.is_multi_turn or spec.rollout.window) and window >= sizing.SHORTEST_SLOT
    is_long = sizing.cache_length(spec.rollout, longest_prompt) > sizing.prefill_chunk(on_gpu)
    chunk = 256 if on_gpu else 64  # each reads the head's whole weight
    may_chunk = not head.keeps_logits and not 0 < head.chunk_tokens <= chunk
    halved = {WEIGHTS: 0.5, ACTIVATIONS: 0.4, HEAD: 0.4, CACHE: 0.5, GRAPHS: 0}
    adapted = {WEIGHTS: 0.5 if spec.algo.beta else 1, GRADIENTS: 0, STATE: 0, ACTIVATIONS: 0.2}
    minimal = halved | {GRADIENTS: 0, STATE: 0, ACTIVATIONS: 0, HEAD: 0}
    places, keeps_cache = _places(spec, on_gpu), sizing.keeps_cache(spec.rollout, spec.cuda_graph)
    splits_freely = not spec.optimizer.in_backward  # under which each micro-batch is a step
    exact = [
        Lever("offload", places, _left_by_place, pinned_by=_PLACEMENT_KEYS),
        Lever("offload.resident_layers", _resident_layers(spec, places), _left_by_layers),
        Lever(
            "offload.activations",
            _if(not offload.activations and (on_gpu or is_long), True),
            {ACTIVATIONS: 0, HEAD: 0},
            _PASSES,
        ),
        Lever(
            "train.activation_checkpointing",
            _if(not train.activation_checkpointing, True),
            {ACTIVATIONS: 0},
            _PASSES,
        ),
        Lever(
            "offload.reference",
            _if("offload.reference" not in spec.inert() and not offload.reference, True),
            lambda value, spec, before, phase: {WEIGHTS: 1 if phase == "reference" else 0.4},
        ),
        Lever(
            "cuda_graph",
            _if(may_graph and has_graphs, "none"),
            lambda value, spec, before, phase: {GRAPHS: 0, CACHE: 1 if phase == "rollout" else 0},
            faster=_if(may_graph and not has_graphs, "linear"),
            pinned_by=("cuda_graph.",),
        ),
        Lever("rollout.max_sequences", _sequences(spec), _left_by_sequences),
        Lever("rollout.cache_tokens", _cache_sizes(spec, longest_prompt), _left_by_cache),
        Lever(
            "rollout.keep_cache",
            _if(keeps_cache and spec.sampler.name == "native", False),
            {CACHE: 0, GRAPHS: 0},
            (*_PASSES, "optimizer", "save"),
        ),
        Lever(
            "train.micro_batch_tokens",
            smaller,
            _left_by_micro_batch,
            _PASSES,
            faster=larger,
            is_exact=splits_freely,
        ),
        Lever("head.chunk_tokens", _if(may_chunk, chunk), {HEAD: 0}, _PASSES),
        Lever("head", _if(head.keeps_logits, "fused"), {HEAD: 0, ACTIVATIONS: 0}, _PASSES),
        # No value of these is tried, so only the user moves them.
        Lever("train.share_prefixes", is_exact=splits_freely),  # it changes what a size holds
        *map(Lever, ("train.processes", "sampler.memory_share")),
    ]
    lossy = [
        Lever("model.dtype", _if(on_gpu and spec.model.dtype == "float32", "auto"), halved),
        Lever("optimizer", _if(spec.optimizer.name == "adamw", "adamw_8bit"), {STATE: 0.25}),
        Lever("lora", _if(not spec.lora.rank, "r16"), adapted),
        Lever("preset", ["[gpu,minimal]" if "gpu" in presets else "minimal"], minimal),
        Lever("model.quantize", ["nf4"], {WEIGHTS: 0.05, ACTIVATIONS: 0.2}),
        Lever("rollout.cache_dtype", _if(is_long, "float8"), {CACHE: 0.25, GRAPHS: 0}),
        Lever("rollout.window", _if(may_window, window), _left_by_window),
    ]
    return {x.key: x for x in (*exact, *(replace(x, is_exact=False) for x in lossy))}


def exact_levers(levers: Mapping[str, Lever], pinned: Collection[str] = ()) -> list[Lever]:
    """Those that can still move, and that the keys which a user has `pinned` leave free."""
    usable = (x for x in levers.values() if x.is_exact and (x.leaner or x.faster))
    return [x for x in usable if not any(k == x.key or k.startswith(x.pinned_by) for k in pinned)]


def exact_keys(spec: RunSpec) -> tuple[str, ...]:
    """The beginnings of the keys that say where and in what pieces this run computes its update.

    The sparse head, and its `head.k`, are exceptions that the caller must make.
    """
    return tuple(key for key, lever in table(spec, 1, on_gpu=False).items() if lever.is_exact)


def layer_inputs_mib(spec: RunSpec, before: Prediction) -> float:
    """Of one sequence, in 16 bits. Of an update's activations, only offloading frees these."""
    longest = sizing.cache_length(spec.rollout, before.effective["task.longest_prompt"])
    return float(2 * before.effective.get("model.layer_inputs", 0) * (longest - 1) / 2**20)


def _places(spec: RunSpec, on_gpu: bool) -> list[Value]:
    """In the order of what they free. On a CPU the host is the device, so only the disk helps."""
    offload, name = spec.offload, spec.optimizer.name
    if offload.zero_stage or offload.stream_layers:
        return []
    may_stream = spec.lora.rank and spec.train.processes == 1 and spec.sampler.name == "native"
    layers = _if(bool(may_stream), "layers")
    if offload.moments_to_disk:
        return layers
    places: list[Value] = []
    if spec.train.processes == 1 and sizing.optimizer_bytes(spec.optimizer):
        places += [*_if(on_gpu and not offload.moments_to_host, "host"), "disk"]
    try:
        spec.with_values({"offload.zero_stage": 2, "offload.moments_to_host": False})
    except BadInput:
        return places + layers
    if on_gpu and not spec.lora.rank:  # an adapter's state is too small to be worth DeepSpeed
        places += ["optimizer", "params"] if name == "adamw" else ["optimizer_torch"]
    return places + layers


def _left_by_place(place: str, spec: RunSpec, before: Prediction, phase: str) -> Leaves:
    has_masters = before.effective["model.dtype"] != "float32" and spec.model.master_weights
    if place in ("host", "disk"):  # master weights stay on the device
        return {STATE: 4 / (4 + sizing.optimizer_bytes(spec.optimizer)) if has_masters else 0}
    if place == "params":
        return {STATE: 0, GRADIENTS: 0, WEIGHTS: 0, GRAPHS: 0}
    if place == "layers":  # it also brings checkpointing, and takes no graphs
        return {WEIGHTS: 0, ACTIVATIONS: 0, GRAPHS: 0, CACHE: 1 if phase == "rollout" else 0}
    return {STATE: 0, GRADIENTS: 1 if has_masters else 0}  # 16-bit ZeRO-2 sums them on the device


def _resident_layers(spec: RunSpec, places: Sequence[Value]) -> list[Value]:
    """An automatic count takes up whatever the other levers free, so it can only go to 0."""
    count = spec.offload.resident_layers
    if count == 0 or not (spec.offload.stream_layers or "layers" in places):
        return []
    return [*sorted({(count or 0) * 3 // 4, (count or 0) // 2, 0}, reverse=True)]


def _left_by_layers(count: int, spec: RunSpec, before: Prediction, phase: str) -> Leaves:
    now = before.effective.get("offload.resident_layers") if spec.offload.stream_layers else 0
    return {WEIGHTS: count / now} if now else {}


def _sequences(spec: RunSpec) -> list[Value]:
    """Half of the groups, and one. Fewer than a group save little that a smaller cache does not."""
    size, groups = spec.train.group_size, sizing.prompts_per_process(spec.train)
    counts = sorted({max(groups // 2, 1) * size, size}, reverse=True)
    return [count for count in counts if count < sizing.slots(spec.train, spec.rollout)]


def _cache_sizes(spec: RunSpec, longest_prompt: int) -> list[Value]:
    """Each is a third of the last, down to one sequence. Short completions take too little."""
    if sizing.row_length(spec.rollout) < 2 * sizing.SHORTEST_SLOT:
        return []
    sizes = [sizing.cache_tokens(spec.train, spec.rollout, longest_prompt, spec.is_multi_turn)]
    least = sizing.least_cache_tokens(spec.rollout, longest_prompt, spec.is_multi_turn)
    while sizes[-1] > least:
        sizes.append(max(least, sizes[-1] // 3))
    return [*sizes[1:]]


def _left_by_cache(tokens: int, spec: RunSpec, before: Prediction, phase: str) -> Leaves:
    longest = before.effective["task.longest_prompt"]
    now = sizing.cache_tokens(spec.train, spec.rollout, longest, spec.is_multi_turn)
    return {CACHE: min(1, tokens / now), GRAPHS: 0} | _if_sampling(phase)


def _left_by_window(tokens: int, spec: RunSpec, before: Prediction, phase: str) -> Leaves:
    return {CACHE: tokens / spec.rollout.max_new_tokens, GRAPHS: 0} | _if_sampling(phase)


def _if_sampling(phase: str) -> dict[str, float]:
    """A step's temporaries grow with the cache that it reads."""
    return {ACTIVATIONS: 0} if phase == "rollout" else {}


def _left_by_sequences(count: int, spec: RunSpec, before: Prediction, phase: str) -> Leaves:
    share = count / sizing.slots(spec.train, spec.rollout)
    sampling = {HEAD: share, ACTIVATIONS: 0} if phase == "rollout" else {}
    longest, fewer = (
        before.effective["task.longest_prompt"],
        replace(spec.rollout, max_sequences=count),
    )
    then, now = (
        sizing.cache_tokens(spec.train, x, longest, spec.is_multi_turn)
        for x in (fewer, spec.rollout)
    )
    is_capped = then == spec.rollout.cache_tokens
    return {CACHE: 1 if is_capped else min(share, then / now), GRAPHS: share} | sampling


def _left_by_micro_batch(size: int | None, spec: RunSpec, before: Prediction, phase: str) -> Leaves:
    tokens = size or 0  # None is the user's own, after a larger one
    share = 0.9 * min(1, tokens / before.summary["update/largest_micro_batch"])
    longest = sizing.cache_length(spec.rollout, before.effective["task.longest_prompt"])
    splits = tokens < longest - 1  # and then holds the activations of only one layer
    return {ACTIVATIONS: 0 if splits else share, HEAD: share}


def _micro_batch_sizes(
    spec: RunSpec, longest_prompt: int, on_gpu: bool
) -> tuple[list[Value], list[Value]]:
    """Smaller sizes, down to chunks of a sequence, and larger ones, from the whole batch down.

    Of sizes that give equally many micro-batches, only the smallest is kept.
    """
    if spec.optimizer.in_backward:  # then each micro-batch is a step, so their size is not exact
        return [], []
    train, own = spec.train, spec.train.micro_batch_tokens

    def split(tokens: int) -> list[int]:
        return sizing.worst_micro_batches(train, spec.rollout, longest_prompt, tokens)

    longest = max(split(1))
    (whole,), counts = split(2**62), {len(split(own)) if own >= longest else 0}
    sizes = []
    for halvings in range(whole.bit_length()):
        # The least that gives as few as that share of the batch would.
        wanted = min(2**halvings, sizing.sequences_per_process(train))
        size = bisect.bisect_left(range(whole + 1), True, 1, key=lambda n: len(split(n)) <= wanted)
        if len(parts := split(size)) not in counts:
            counts.add(len(parts))
            sizes.append(max(parts))
    chunk = sizing.prefill_chunk(on_gpu)
    sizes += [size for size in (chunk, chunk // 4) if 2 * size <= longest]
    if not own:  # it follows the free memory already, and only a fixed size can be smaller
        return [*sizes[-1:]], []
    return [n for n in sizes if n < own], [n for n in sizes if n > own]


def _if(condition: bool, value: Value) -> list[Value]:
    return [value] if condition else []
