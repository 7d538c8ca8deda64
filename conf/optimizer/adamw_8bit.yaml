# @package _global_
optimizer:
  name: adamw_8bit  # two 8-bit moments: 2.1 bytes a parameter; lossy
train:
  lr: 1.0e-5  # the same as for AdamW
