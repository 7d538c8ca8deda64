"""The sizes that follow from the settings, with one function for each rule.

The worker allocates by these, and whatever reasons about a run without running it reads them too.
"""

from collections.abc import Iterable
from typing import NamedTuple

from grpo_frontier.spec.groups import (
    BudgetSpec,
    CudaGraphSpec,
    HeadSpec,
    ModelSpec,
    OffloadSpec,
    OptimizerSpec,
    RolloutSpec,
    TrainSpec,
)

SHORTEST_SLOT = 64  # tokens in a small cache; fewer would be outgrown before they repay the move
_SMALLEST_AUTOMATIC = 64  # tokens in a micro-batch


def prompts_per_process(train: TrainSpec) -> int:
    """The largest share of a step's prompts."""
    return -(-train.prompts // train.processes)


def sequences_per_process(train: TrainSpec) -> int:
    return prompts_per_process(train) * train.group_size


def mini_batch(train: TrainSpec, number: int) -> range:
    """The sequences of one mini-batch. Neighbours share their prompt, and the first is largest."""
    sequences = train.prompts * train.group_size
    start, stop = (-(-sequences * n // train.mini_batches) for n in (number, number + 1))
    return range(start, stop)


def slots(train: TrainSpec, rollout: RolloutSpec) -> int:
    """How many sequences one process samples at once."""
    batch = sequences_per_process(train)
    return min(rollout.max_sequences or batch, batch)


def cache_length(rollout: RolloutSpec, longest_prompt: int) -> int:
    """The most tokens that a prompt and its completion can have, over all of its turns."""
    return longest_prompt + rollout.max_new_tokens


def has_window(rollout: RolloutSpec) -> bool:
    """Whether a completion can outgrow `rollout.window`."""
    return 0 < rollout.window < rollout.max_new_tokens - 1


def row_length(rollout: RolloutSpec) -> int:
    """The tokens in a completion's slot. The last one sampled is never fed back."""
    return rollout.window if has_window(rollout) else max(1, rollout.max_new_tokens - 1)


def prompt_slots(rows: int, group_size: int) -> int:
    """Under a cap, groups that are nearly done still hold their prompts, so some are spare."""
    return 2 * -(-rows // group_size)


def slot_lengths(
    rollout: RolloutSpec, longest_prompt: int, context: int, new_tokens: int
) -> tuple[int, int]:
    """Of a row's slot and a prompt's, for requests with at most so much context and so much to add.

    A later turn's context may outgrow a prompt's slot. The two lengths then go by quarters of a
    completion, so that few graphs are needed.
    """
    if context <= longest_prompt:
        return row_length(rollout), longest_prompt
    quarter = -(-rollout.max_new_tokens // 4)
    row, used = (
        min(row_length(rollout), -(-tokens // quarter) * quarter)
        for tokens in (new_tokens, context - longest_prompt)
    )
    return row, longest_prompt + used


def synthetic_turns(rollout: RolloutSpec) -> list[int]:
    """The tokens of each turn in the worst case: the last is short, so its context is longest."""
    total = rollout.max_new_tokens
    earlier = min(rollout.max_turns or 1, total) - 1
    if not earlier:
        return [total]
    last = min(2, total - earlier)
    return [(total - last + turn) // earlier for turn in range(earlier)] + [last]


def cache_tokens(
    train: TrainSpec, rollout: RolloutSpec, longest_prompt: int, multi_turn: bool = False
) -> int:
    """The KV cache's size: at most a slot for each running completion and each group's prompt.

    After a first turn a group no longer has one context, so each slot holds a whole sequence.
    """
    rows, least = slots(train, rollout), least_cache_tokens(rollout, longest_prompt, multi_turn)
    prompts = min(prompts_per_process(train), prompt_slots(rows, train.group_size))
    enough = rows * row_length(rollout) + prompts * longest_prompt
    if multi_turn:
        enough = max(least, rows * cache_length(rollout, longest_prompt))
    return min(enough, rollout.cache_tokens or enough)


def least_cache_tokens(rollout: RolloutSpec, longest_prompt: int, multi_turn: bool) -> int:
    """For one sequence. With turns, slots fit the longest context and the longest turn left."""
    return longest_prompt + row_length(rollout) * (2 if multi_turn else 1)


def cache_bytes(rollout: RolloutSpec, model_bytes: int) -> int:
    """Of one cached number, in a model whose own have `model_bytes`."""
    return {"same": model_bytes, "bfloat16": 2, "float8": 1}[rollout.cache_dtype]


def shared_with_vllm(budget: BudgetSpec, device_bytes: float, on_gpu: bool) -> float:
    """The bytes of which `sampler.memory_share` is a share: the budget, or else the device's."""
    gib = budget.device_gib or (None if on_gpu else budget.host_gib)
    return min(device_bytes, gib * 2**30) if gib else device_bytes


def keeps_cache(rollout: RolloutSpec, cuda_graph: CudaGraphSpec) -> bool:
    """Whether the KV cache outlives sampling. Graphs must be captured again when it does not."""
    return cuda_graph.name != "none" if rollout.keep_cache is None else rollout.keep_cache


def copies_weights(rollout: RolloutSpec, offload: OffloadSpec) -> bool:
    """Whether completions can be long enough to repay copying the weights into a faster form."""
    return rollout.max_new_tokens >= 32 and not offload.stream_layers


def prefill_counts(cuda_graph: CudaGraphSpec, slots: int) -> list[int]:
    """How many prompts the graphs for prefill steps take, if there are any such graphs."""
    if cuda_graph.name == "none" or not cuda_graph.mixed_prefill_count:
        return []
    doubling = [2**i for i in range(slots.bit_length())] + [slots]
    linear = [min(cuda_graph.mixed_prefill_count, slots)]
    counts = linear if cuda_graph.name == "linear" else doubling
    return [count for count in counts if count <= cuda_graph.max_tokens]


def prefill_tokens(cuda_graph: CudaGraphSpec, slots: int) -> int:
    """A sampling step takes no further prompt that would bring it over this many tokens."""
    return (cuda_graph if prefill_counts(cuda_graph, slots) else CudaGraphSpec).max_tokens


def prefill_chunk(on_cuda: bool) -> int:
    """A longer prompt enters the cache so many tokens at a time. Fewer would leave a GPU idle."""
    return 2048 if on_cuda else 512


def micro_batch_tokens(
    train: TrainSpec, longest: int, fitting: int, on_cuda: bool, earlier: int | None = None
) -> int:
    """What `train.micro_batch_tokens=0` stands for, where `fitting` tokens have room.

    Sizes are coarse, so that a little more or less free memory seldom changes the choice, and a
    resumed run keeps its `earlier` one while that nearly fits. Past the ceiling none is faster.
    """
    if earlier and earlier <= 1.25 * max(fitting, _SMALLEST_AUTOMATIC):
        return earlier
    ceiling = min(16_384 if on_cuda else 2_048, sequences_per_process(train) * longest)
    sizes = (m << shift for shift in range(5, 14) for m in (2, 3))
    largest = max((n for n in sizes if n <= fitting), default=_SMALLEST_AUTOMATIC)
    return ceiling if fitting >= ceiling else largest


class Extent(NamedTuple):
    """A sequence's tokens, as far as they decide its micro-batch."""

    length: int  # that the model gets
    shared: int  # of those, with the sequence before it
    scored: int  # that the head gets


def pack(
    sequences: Iterable[Extent], limit: int, shares_prefixes: bool, most_split: int = 0
) -> list[tuple[int, int]]:
    """For each micro-batch, how many of the next sequences it takes, and how many tokens it has.

    One that has more than `limit` begins with a sequence that is longer, and is to be split. Others
    join that sequence while they add no more tokens than they share, as each would else repeat
    those, and while the total stays within `most_split`.
    Without shared prefixes, each sequence is padded to the last, so they must come shortest first.
    """
    packed: list[tuple[int, int]] = []
    count = computed = scored = first = 0
    for one in sequences:
        count, scored = count + 1, scored + one.scored
        computed = computed + one.length - one.shared if shares_prefixes else count * one.length
        most = min(most_split, first + min(first, one.shared)) if first > limit else limit
        if packed and max(computed, scored) <= most:
            packed.pop()
        else:
            count, computed, scored, first = 1, one.length, one.scored, one.length
        packed.append((count, max(computed, scored)))
    return packed


def may_split(train: TrainSpec, longest: int) -> bool:
    """Whether a prompt and completion of `longest` tokens may be more than a micro-batch holds."""
    return longest - 1 > (train.micro_batch_tokens or _SMALLEST_AUTOMATIC)


def worst_micro_batches(
    train: TrainSpec, rollout: RolloutSpec, longest_prompt: int, tokens: int, most_split: int = 0
) -> list[int]:
    """The sizes of one process's micro-batches in a mini-batch of sequences at full length."""
    length = cache_length(rollout, longest_prompt) - 1  # the last token is only a target
    sequences = (
        Extent(length, longest_prompt if number % train.group_size else 0, rollout.max_new_tokens)
        for number in range(-(-sequences_per_process(train) // train.mini_batches))
    )
    return [size for _, size in pack(sequences, tokens, train.share_prefixes, most_split)]


def split_tokens(train: TrainSpec, rollout: RolloutSpec, longest_prompt: int) -> int:
    """The most that a split pass takes, which is what sequences at full length give it.

    Shorter ones could make a larger pass than the worst case that `predict` and `fit` have tried.
    """
    return max(worst_micro_batches(train, rollout, longest_prompt, 1, most_split=2**62))


def chunk_tokens(head: HeadSpec, vocab: int, weight_bytes: int, on_cuda: bool) -> int:
    """The tokens whose logits exist at once, for a head with `weight_bytes` to an element.

    Each chunk reads the weight three times, so it is as large as stays cheap to hold. A CPU's
    products reach their speed at a few hundred rows, and a GPU's at a thousand or more.
    """
    mib, most, multiple = (320, 4096, 128) if on_cuda else (180, 320, 16)
    logit_bytes = weight_bytes if on_cuda else max(weight_bytes, 4)
    fitting = mib * 2**20 // (vocab * logit_bytes)
    return head.chunk_tokens or max(multiple, min(most, fitting // multiple * multiple))


def zero_stage(offload: OffloadSpec, train: TrainSpec) -> int:
    """The ZeRO stage in effect, or 0 for a run without DeepSpeed.

    Several processes take stage 2: stage 0 has no float32 gradient sums for bfloat16.
    """
    return offload.zero_stage or (2 if train.processes > 1 else 0)


def optimizer_bytes(optimizer: OptimizerSpec) -> float:
    """Of its state, for each parameter. Adafactor's rows and columns are too few to count."""
    return {"adamw": 8, "adamw_8bit": 2.125, "adafactor": 0, "sgd": 0}[optimizer.name]


def keeps_checkpoint(train: TrainSpec) -> bool:
    """Whether a run that finishes still has one."""
    return train.keep_checkpoint or bool(train.checkpoint_every)


def checkpoint_bytes(model: ModelSpec, optimizer: OptimizerSpec) -> float:
    """For each trained parameter."""
    return (2 if model.rounds_updates else 4) + optimizer_bytes(optimizer)
