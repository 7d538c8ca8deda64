"""A run's memory without running it: the trainer's own code, on tensors that hold no data."""
