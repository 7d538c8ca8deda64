# Memory, time and error together: which settings does no other beat?
#   python run.py -cn frontier budget.host_gib=2.5 hydra.sweeper.n_trials=40
defaults:
  - config
  - _self_

task:
  eval_size: 0
train:
  steps: 3
  lr: 0.0            # the weights stay put, so every run samples and scores the same tokens
  save_model: false
probe:
  every: 1

hydra:
  mode: MULTIRUN
  sweeper:
    sampler: tpe
    n_trials: 12
    params:
      head: fused,sparse,chunked
      head.k: 64,256,1024
      entropy: exact,topk,topk_tail
      entropy.k: tag(log, int(interval(16, 2048)))
      offload: none,disk
      train.micro_batch_tokens: 128,384,1024
      train.activation_checkpointing: false,true
    minimize: [memory/peak_mib, time/step_s, entropy/error_mean]
    constraints: ["gradient/error <= 0.02"]
