# What fits a memory budget, and which of that is fastest?
#   python run.py -cn fit budget.host_gib=2.2
#   python run.py -cn fit model=qwen3_0_6b task=gsm8k budget.device_gib=13.2
# Give the settings that you mean to train with. It varies only what leaves the gradient
# unchanged, predicts the candidates, and runs at most three, each for three steps with every
# prompt and completion at its longest. For a GPU that is not here, use `grpo-frontier predict`.
defaults:
  - config
  - _self_

hydra:
  mode: MULTIRUN
  sweeper:
    sampler: fit
    minimize: [time/step_s]
