"""What a run measures: memory, time, numerical error and each step's metrics."""
