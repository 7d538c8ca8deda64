"""A run's memory and time without running it: the trainer's own code, on tensors without data.

The trace records each allocation and each operator. For a GPU, the allocations are replayed through
the rules of torch's allocator, which gives the reserved peak. No constant is fitted to a run.
"""
