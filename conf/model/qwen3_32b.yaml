name: Qwen/Qwen3-32B  # its shape is built in, for `predict` and for model.init=random
