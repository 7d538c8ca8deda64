# @package _global_
# For a model that is larger than the device, with lora=r16.
offload:
  name: layers
  stream_layers: true             # frozen weights come to the device a layer at a time
train:
  micro_batch_tokens: 0           # a layer, once fetched, serves as many tokens as memory allows
  activation_checkpointing: true  # which is then many more
