# Does top-k entropy save memory or time, and at what error? Head × estimator × k.
defaults:
  - config
  - _self_

task:
  eval_size: 0       # entropy that is only logged cannot move reward; see reward.yaml
train:
  steps: 3
  lr: 0.0            # the weights stay put, so every run samples and scores the same tokens
  save_model: false
probe:
  every: 1

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      head: full,chunked,fused
      entropy: exact,topk,topk_tail
      entropy.k: 64,256
    minimize: [memory/peak_mib, time/step_s, entropy/error_mean]
