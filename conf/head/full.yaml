name: full  # exact: all logits at once, under ordinary autograd
