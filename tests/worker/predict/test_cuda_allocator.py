"""The rules of c10/cuda/CUDACachingAllocator.cpp, each worked out by hand."""

import pytest

from grpo_frontier.worker.predict.cuda_allocator import CudaAllocator, OutOfMemory
from grpo_frontier.worker.predict.trace import CAPTURE_STREAM, Block

MIB = 2**20


def take(allocator, mib, **options):
    block = Block(int(mib * MIB), True, "", **options)
    allocator.allocate(block)
    return block


@pytest.mark.parametrize(
    ("asked", "used", "held"),
    [(1 / MIB, 512 / MIB, 2), (1, 1, 2), (1.5, 1.5, 20), (10.5, 10.5, 12), (11.5, 12, 12)],
)
def test_a_request_is_rounded_and_takes_a_segment_of_its_class(asked, used, held):
    take(allocator := CudaAllocator(), asked)
    assert (allocator.used / MIB, allocator.held / MIB) == (used, held)


def test_freed_neighbours_merge_and_only_whole_segments_go_back():
    allocator = CudaAllocator()
    first, second, third = (take(allocator, 6) for _ in range(3))
    allocator.free(first), allocator.free(second)
    merged = take(allocator, 12)
    allocator.free(merged), allocator.release()
    assert allocator.held == 20 * MIB
    allocator.free(third), allocator.release()
    assert allocator.held == 0


def test_the_smallest_block_that_fits_is_taken_and_only_on_its_own_stream():
    allocator = CudaAllocator()
    for block in [take(allocator, mib) for mib in (40, 30)]:
        allocator.free(block)
    take(allocator, 25), take(allocator, 40)
    assert allocator.held == 70 * MIB
    take(allocator, 2, stream=CAPTURE_STREAM)
    assert allocator.held == 90 * MIB


def test_the_cache_is_emptied_before_a_request_fails():
    allocator = CudaAllocator(64 * MIB)
    allocator.free(take(allocator, 30))
    take(allocator, 40)
    assert allocator.held == 40 * MIB
    with pytest.raises(OutOfMemory):
        take(allocator, 30)
