"""The buckets that sampling steps are padded to, by Megatron-LM's rules for CUDA graphs."""

from dataclasses import dataclass

from grpo_frontier.spec import CudaGraphSpec, sizing

_SHORTEST_SPAN = 64


@dataclass(frozen=True, order=True)
class Bucket:
    """A step of `tokens` tokens that prefills `prefills` prompts and decodes `decodes` rows."""

    tokens: int
    prefills: int
    decodes: int

    def holds(self, step: "Bucket") -> bool:
        fits = step.tokens <= self.tokens and step.decodes <= self.decodes
        return (
            fits and step.prefills <= self.prefills and bool(step.prefills) == bool(self.prefills)
        )

    def __str__(self) -> str:
        return f"t{self.tokens}_p{self.prefills}" if self.prefills else f"d{self.tokens}"


def spaced(distribution: str, ceiling: int, count: int) -> list[int]:
    if count == 1:
        return [ceiling]
    if distribution == "linear":
        step = max(2, (ceiling // count + 1) // 2 * 2)
        return [*range(step, ceiling, step), ceiling]
    halves = (ceiling >> i for i in range(min(count, ceiling.bit_length())))
    sizes = sorted({1} | {min(ceiling, max(2, half // 2 * 2)) for half in halves})
    while len(sizes) > count:
        del sizes[1]
    return sizes


def span_bucket(length: int, ceiling: int) -> int:
    """How many cached tokens a graph reads, for sequences that have reached `length`."""
    return min(ceiling, max(_SHORTEST_SPAN, 1 << (length - 1).bit_length()))


def plan_buckets(spec: CudaGraphSpec, slots: int) -> list[Bucket]:
    """Smallest first, for a sampler that runs at most `slots` sequences at once."""
    if spec.name == "none":
        return []
    ceiling = min(spec.max_requests or slots, slots)
    decodes = [min(size, slots) for size in spec.sizes] or spaced(spec.name, ceiling, spec.count)
    buckets = {Bucket(size, 0, size) for size in decodes}
    buckets |= {
        Bucket(tokens, prefills, min(tokens, slots) - prefills)
        for prefills in sizing.prefill_counts(spec, slots)
        for tokens in spaced(spec.name, spec.max_tokens, spec.count)
        if prefills <= tokens
    }
    return sorted(buckets)
