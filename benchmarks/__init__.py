"""Benchmarks beside the peers. Run them from the repository root."""
