# A sweep file as a user writes one.
defaults:
  - config
  - override model: tiny
  - override task: synthetic
  - _self_

task:
  max_prompt_tokens: 4
rollout:
  max_new_tokens: 4
train:
  steps: 2
  prompts: 1
  group_size: 4
  save_model: false

hydra:
  mode: MULTIRUN
  sweeper:
    sampler: tpe
    n_trials: 4
    params:
      entropy: topk,topk_tail
      entropy.k: tag(log, int(interval(4, 256)))
    minimize: [entropy/error_mean]
