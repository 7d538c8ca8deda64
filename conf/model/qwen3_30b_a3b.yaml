name: Qwen/Qwen3-30B-A3B  # its shape is built in, for `predict` and for model.init=random
