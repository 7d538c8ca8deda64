name: Qwen/Qwen3-4B  # its shape is built in, for `predict` and for model.init=random
