"""The model: where it comes from, what it is capable of, and how it is run."""
