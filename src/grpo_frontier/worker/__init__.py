"""One run, in a process of its own: `python -m grpo_frontier.worker spec.json`."""
