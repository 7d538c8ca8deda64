"""The process around a run: its ranks, its budgets, its record and its scratch files."""
