name: Qwen/Qwen3-14B  # its shape is built in, for `predict` and for model.init=random
