"""Held-out evaluation: during training, and on its own."""
