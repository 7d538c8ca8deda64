# @package _global_
optimizer:
  name: sgd  # no state at all; lossy
train:
  lr: 0.015  # the step's length when the gradient is clipped to a norm of 1
