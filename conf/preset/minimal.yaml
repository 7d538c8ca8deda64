# @package _global_
# The leanest full fine-tune that still learns: about 2 bytes a parameter. It is lossy.
defaults:
  - override /optimizer: sgd

model:
  dtype: auto                      # bfloat16, or float16 on a GPU without it
  master_weights: false            # updates are rounded stochastically into the weights
optimizer:
  in_backward: true                # the whole gradient never exists
head:
  chunk_tokens: 128                # few logits at once
train:
  activation_checkpointing: true   # keep one tensor per layer
  micro_batch_tokens: 1024         # each micro-batch rounds the weights once, so have few
