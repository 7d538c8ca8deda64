"""Which elements of a tensor to sample, to measure what rounding does to it."""

import torch
from torch import Tensor


def spread_over(tensor: Tensor, most: int) -> Tensor:
    """The flat indices of that many different elements, or of all."""
    count = tensor.numel()
    places = torch.arange(min(count, most), device=tensor.device)
    # A prime, so that no row or column is favoured.
    return places * 2_654_435_761 % count if count > most else places
