"""8-bit AdamW's step as one Triton kernel, with the codes and the draws of `adamw_8bit`."""

import triton
import triton.language as tl

BLOCKS = 16  # of codes, for each program


@triton.jit
def _encode(values: tl.tensor, draws: tl.tensor, TOP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    scales = tl.max(tl.abs(values), 1)
    exact = tl.sqrt(tl.abs(values) / tl.maximum(scales, 1e-37)[:, None])
    return tl.minimum(tl.floor(draws + TOP * exact), TOP), scales


@triton.jit(do_not_specialize=["first"])
def step_kernel(
    weights: tl.tensor,
    gradients: tl.tensor,
    divisor: tl.tensor,
    mean_codes: tl.tensor,
    mean_scales: tl.tensor,
    root_codes: tl.tensor,
    root_scales: tl.tensor,
    mean_draws: tl.tensor,
    root_draws: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    mean_share: tl.tensor,
    square_share: tl.tensor,
    decay: tl.tensor,
    rate: tl.tensor,
    correction: tl.tensor,
    EPSILON: tl.constexpr,
    PERIOD: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    blocks, start = program * BLOCKS + tl.arange(0, BLOCKS), program * BLOCKS * BLOCK
    own = tl.arange(0, BLOCKS)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    at, has_block = start + own, blocks * BLOCK < count
    inside, drawn = at < count, (((first + start) % PERIOD).to(tl.int32) + own) % PERIOD

    gradient = tl.load(gradients + at, inside, 0.0).to(tl.float32) / tl.load(divisor)
    mean = tl.load(mean_codes + at, inside, 0).to(tl.float32)
    root = tl.load(root_codes + at, inside, 0).to(tl.float32)
    mean *= tl.abs(mean) * (tl.load(mean_scales + blocks, has_block, 0.0) / 127**2)[:, None]
    root *= root * (tl.load(root_scales + blocks, has_block, 0.0) / 255**2)[:, None]
    mean += mean_share * (gradient - mean)
    root = tl.sqrt(root * root + square_share * (gradient * gradient - root * root))
    weight = tl.load(weights + at, inside, 0.0)
    weight -= decay * weight + rate * mean / (root / correction + EPSILON)
    tl.store(weights + at, weight, inside)

    codes, scales = _encode(mean, tl.load(mean_draws + drawn), 127)
    tl.store(mean_codes + at, tl.where(mean < 0, -codes, codes).to(tl.int8), inside)
    tl.store(mean_scales + blocks, scales, has_block)
    codes, scales = _encode(root, tl.load(root_draws + drawn), 255)
    tl.store(root_codes + at, tl.maximum(codes, 1).to(tl.uint8), inside)
    tl.store(root_scales + blocks, scales, has_block)
