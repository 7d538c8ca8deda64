name: tiny    # a two-layer Llama over bytes, made on the spot
init: random  # it has no pretrained weights
