# What do linear and exponential CUDA-graph sizes cost in memory, and gain in time?
# Without CUDA the same sizes and padding run eagerly, and no graph is captured.
defaults:
  - config
  - _self_

task:
  eval_size: 0
train:
  steps: 3
  lr: 0.0            # the weights stay put, so every run samples from the same model
  save_model: false
rollout:
  max_sequences: 16  # fewer than the batch, so that some steps prefill waiting prompts
probe:
  every: 0

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      cuda_graph: none,linear,exponential
      cuda_graph.count: 2,8
      cuda_graph.mixed_prefill_count: 0,16
    minimize: [memory/peak_mib, time/step_s]
