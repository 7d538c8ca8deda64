# @package _global_
# The fastest exact settings that are predicted to fit the budget, or else the device.
# Keys that you set on the command line stay as they are.
train:
  auto_memory: true
