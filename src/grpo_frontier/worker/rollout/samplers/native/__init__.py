"""The native sampler: shared prefixes, a static KV cache and CUDA graphs."""
