# What does each lean setting cost in held-out reward, at its own best learning rate?
#   python run.py -cn accuracy
#   python run.py -cn accuracy 'hydra.sweeper.only=[LoRA]'
defaults:
  - config
  - override task: numbers  # still climbing at the end, so a slower rule ends lower
  - _self_

model:
  dtype: float32  # the baseline is exact on a GPU too
train:
  steps: 10
  warmup_steps: 2
  save_model: false
eval:
  every: 5
  samples: 2  # little work with short answers, and less noise
probe:
  every: 0

hydra:
  mode: MULTIRUN
  sweeper:
    # The first is the baseline. Tuning starts from these rates: lower them for a larger model.
    compare:
      AdamW: [train.lr=6e-5]
      lean: [preset=lean, train.lr=6e-5]  # the leanest exact setting
      AdamW-8bit: [optimizer=adamw_8bit, train.lr=6e-5]
      LoRA: [lora=r16, train.lr=1e-3]
      QLoRA: [lora=r16, model.quantize=nf4, train.lr=1e-3]
      minimal: [preset=minimal, model.dtype=auto, train.lr=0.045]
      low-rate: [train.lr=1e-5]  # known to be worse, so the study must catch it
    untuned: [low-rate]
    control: true  # the baseline on other seeds, where the study must find nothing
    tune: [train.lr]
    tune_runs: 4
    tune_seeds: 2
    seeds: [0, 1, 2, 3, 4, 5]
    resolution: 0.05
    max_seeds: 24
    minimize: [memory/peak_mib]
    maximize: [reward/eval_after]
    prune: false  # a comparison needs every curve whole
