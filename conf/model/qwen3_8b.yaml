name: Qwen/Qwen3-8B  # its shape is built in, for `predict` and for model.init=random
