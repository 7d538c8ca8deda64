# @package _global_
# The fastest exact settings that are predicted to fit the budget, or else the device.
# Keys that you set stay as they are.
train:
  auto_memory: true
