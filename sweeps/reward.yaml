# With entropy in the loss, does reward notice the estimator? The same seeds for each.
defaults:
  - config
  - _self_

algo:
  entropy_coef: 0.01         # the estimate is trained on,
  top_entropy_quantile: 0.5  # and it chooses the tokens that are
train:
  steps: 12
  save_model: false

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      entropy: exact,topk,topk_tail
      entropy.k: 16          # small, so that a difference has its best chance to show
    seeds: [0, 1, 2]
    maximize: [reward/eval_after]
    prune: false             # a comparison needs every curve whole
