# @package _global_
# Part of preset=gpu. It is composed before every preset, so that another preset's size holds
# whichever of the two is named first.
train:
  micro_batch_tokens: 0
