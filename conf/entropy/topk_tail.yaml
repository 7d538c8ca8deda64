name: topk_tail  # the top k, plus the midpoint of bounds on the rest
k: 256           # logits kept; 0 means exact
