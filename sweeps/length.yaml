# How does memory grow with the length of completions, and what does each leaner cache cost?
#   python run.py -cn length
# Every completion runs to its limit. All settings train an adapter, since a small model's full
# gradient would hide its cache. The cost of the two lossy caches shows as rollout_is/k3.
defaults:
  - config
  - override task: synthetic
  - override lora: r16
  - _self_

train:
  steps: 1
  prompts: 1
  micro_batch_tokens: 256  # every sequence is split
  save_model: false
offload:
  activations: true
rollout_is:
  level: none              # the mismatch is only measured, so every setting does the same work
probe:
  every: 0

hydra:
  mode: MULTIRUN
  sweeper:
    compare:
      whole-cache: []
      small-cache: [rollout.cache_tokens=2816]
      float8: [rollout.cache_dtype=float8]
      window: [rollout.window=128]
    params:
      rollout.max_new_tokens: 256,1024
    minimize: [memory/peak_mib, rollout_is/k3_mean]
