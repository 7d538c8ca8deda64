"""Rotary position embeddings in two operators for each of queries and keys, in place of five."""

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

_FUNCTION = "apply_rotary_pos_emb"  # the name under which a model's file keeps it, by convention
_FACTORS = "_rotary_factors"


def find(model: nn.Module) -> tuple[str, ...]:
    """The Python modules whose function rotates the first half of a head against the second."""
    query, key, cos, sin = torch.randn(4, 1, 3, 8, generator=torch.Generator().manual_seed(0))
    inputs = query[None], key[None], cos, sin

    def is_alike(module: ModuleType) -> bool:
        try:
            pairs = zip(getattr(module, _FUNCTION)(*inputs), _rotated(*inputs), strict=True)
            return all(torch.allclose(*pair, atol=1e-5) for pair in pairs)
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            return False

    names = sorted({type(module).__module__ for module in model.modules()})
    return tuple(name for name in names if name in sys.modules and is_alike(sys.modules[name]))


def replacement(name: str) -> tuple[ModuleType, str, Callable[..., Any]]:
    module = sys.modules[name]
    return module, _FUNCTION, partial(_apply, getattr(module, _FUNCTION))


def _apply(own: Callable[..., Any], *inputs: Tensor, **options: Any) -> Any:
    if options or len(inputs) != 4 or inputs[0].shape[-1] != inputs[2].shape[-1]:
        return own(*inputs, **options)
    return _rotated(*inputs)


def _rotated(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """Halves (x, y) become x·(cos, sin) + y·(−sin, cos)."""
    if not hasattr(cos, _FACTORS):  # every layer of a pass gets the same `cos`
        (cos_x, cos_y), (sin_x, sin_y) = cos[:, None].chunk(2, -1), sin[:, None].chunk(2, -1)
        setattr(cos, _FACTORS, (torch.stack([cos_x, sin_y], -2), torch.stack([-sin_x, cos_y], -2)))
    of_x, of_y = getattr(cos, _FACTORS)
    halves = (states[..., None, :].chunk(2, -1) for states in (query, key))
    return tuple((x * of_x).addcmul_(y, of_y).flatten(-2) for x, y in halves)
