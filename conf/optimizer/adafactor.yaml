# @package _global_
optimizer:
  name: adafactor  # no momentum, and a second moment for each row and column; lossy
train:
  lr: 1.0e-5  # absolute, and so on AdamW's scale
