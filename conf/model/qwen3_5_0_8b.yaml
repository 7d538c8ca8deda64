name: Qwen/Qwen3.5-0.8B  # a hybrid; its shape is built in, for `predict` and for model.init=random
