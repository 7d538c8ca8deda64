name: Qwen/Qwen3-0.6B  # with model.init=random, its shape is built in and needs no download
