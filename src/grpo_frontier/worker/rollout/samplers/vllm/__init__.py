"""vLLM as a sampler, in the trainer's own process. Only `engine.py` imports it."""
