# @package _global_
# Full fine-tuning in little memory. The gradient is the default run's.
defaults:
  - override /offload: disk

head:
  chunk_tokens: 128                # few logits at once
train:
  activation_checkpointing: true   # keep one tensor per layer
  micro_batch_tokens: 256          # few activations at once
