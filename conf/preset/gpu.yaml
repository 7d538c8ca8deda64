# @package _global_
# A GPU's defaults, on any machine. It is lossy, since the weights are 16-bit. AdamW is fused already.
# To save memory as well: preset=[gpu,lean] or preset=[gpu,minimal].
defaults:
  - override /cuda_graph: linear
  - override /preset/micro_batch: auto

model:
  dtype: auto                      # bfloat16, or float16 on a GPU without it
