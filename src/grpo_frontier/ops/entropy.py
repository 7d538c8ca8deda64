"""Entropy estimators. Each is a function of the largest log-probs, and every head can use it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# Log-probs are raised to this where they are multiplied by their own probability, so that an
# impossible token gives 0 and not 0 · ∞. Its exponential is still a normal float32: subnormal
# numbers would slow every product on a CPU.
LOG_FLOOR = -50.0

# float32 knows the tail's mass to about 1e-6, and the bounds multiply that by up to ln(V / mass).
_ROUNDING = 5e-5


@dataclass(frozen=True)
class TokenStats:
    """Per-token statistics in nats, each of shape [N] and at least float32."""

    logp: Tensor
    entropy: Tensor | None = None  # None for entropy="none"
    entropy_low: Tensor | None = None  # the exact entropy lies between these (topk_tail only)
    entropy_high: Tensor | None = None

    def columns(self) -> tuple[Tensor | None, ...]:
        return self.logp, self.entropy, self.entropy_low, self.entropy_high

    def detach(self) -> "TokenStats":
        return TokenStats(
            self.logp.detach(), *(c if c is None else c.detach() for c in self.columns()[1:])
        )

    @staticmethod
    def cat(parts: Sequence["TokenStats"]) -> "TokenStats":
        logp, *rest = zip(*(part.columns() for part in parts), strict=True)
        return TokenStats(torch.cat(logp), *(None if c[0] is None else torch.cat(c) for c in rest))


def entropy_of(logp: Tensor) -> Tensor:
    """−Σ p ln p over the last dimension."""
    logp = logp.clamp(min=LOG_FLOOR)
    return -(logp.exp() * logp).sum(-1)


def _renormalised(top: Tensor, vocab: int) -> tuple[Tensor, ...]:
    return (entropy_of(top.log_softmax(-1)),)


def _with_tail(top: Tensor, vocab: int) -> tuple[Tensor, ...]:
    """The tail's entropy is least when packed into tokens as likely as the k-th, most when flat."""
    top = top.clamp(min=LOG_FLOOR)
    known = entropy_of(top)
    mass = (1 - top.exp().sum(-1)).clamp(min=math.exp(LOG_FLOOR))
    low = known - mass * top[:, -1]
    high = known + mass * (math.log(vocab - top.shape[1]) - mass.log())
    return (low + high) / 2, low - _ROUNDING, high + _ROUNDING


# From the k largest log-probs [N, k], in falling order, to the entropy and any bounds on it.
_FROM_TOP: dict[str, Callable[[Tensor, int], tuple[Tensor, ...]]] = {
    "topk": _renormalised,
    "topk_tail": _with_tail,
}


@dataclass(frozen=True)
class Estimator:
    name: str
    k: int
    vocab: int

    def __post_init__(self) -> None:
        names = ("exact", *_FROM_TOP, "none")
        if self.name not in names:
            raise ValueError(f"entropy must be one of {', '.join(names)}, not {self.name!r}.")
        if self.k < 0:
            raise ValueError(f"k must be 0 (exact) or more, not {self.k}.")

    @property
    def top(self) -> int:
        """How many of the largest log-probs it reads."""
        return self.k if self.name in _FROM_TOP and self.k < self.vocab else 0

    @property
    def exact(self) -> bool:
        """Whether it reads the exact entropy."""
        return self.name != "none" and not self.top

    def __call__(self, logp: Tensor, exact: Tensor | None, top: Tensor) -> TokenStats:
        if self.top:
            return TokenStats(logp, *_FROM_TOP[self.name](top[:, : self.top], self.vocab))
        bound = exact if self.name == "topk_tail" else None
        return TokenStats(logp, exact, bound, bound)
