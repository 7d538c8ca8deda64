# What does each lean setting cost in held-out reward, at its own best learning rate?
#   python run.py -cn accuracy
#   python run.py -cn accuracy model=qwen3_0_6b task=gsm8k
defaults:
  - config
  - override task: digits  # still climbing at the end, so a slower rule ends lower
  - _self_

model:
  dtype: float32  # the baseline is exact on a GPU too
# With answers of one token, a seed can lose all its entropy in a few steps and then learn no more.
# That would hide any difference between settings, and these keep it from happening.
algo:
  entropy_coef: 0.1
  scale_rewards: none
train:
  steps: 12  # AdamW is still climbing here, and pauses from then to step 20
  warmup_steps: 4
  group_size: 16
  save_model: false
eval:
  samples: 4  # little work with answers of one token, and less noise
probe:
  every: 12  # at the first step, and the update at the last too

hydra:
  mode: MULTIRUN
  sweeper:
    compare:  # the first is the baseline; a train.lr here is where its tuning starts
      AdamW: []
      AdamW-8bit: [optimizer=adamw_8bit]
      Adafactor: [optimizer=adafactor]
      SGD: [optimizer=sgd]
      bf16-stochastic:
        [model.dtype=bfloat16, model.master_weights=false, optimizer.rounding=stochastic]
      bf16-nearest:  # it drops a step that is small beside the weight, so it needs larger ones
        [model.dtype=bfloat16, model.master_weights=false, optimizer.rounding=nearest, train.lr=1e-4]
      LoRA: [lora=r16, train.lr=3e-4]
      QLoRA: [lora=r16, model.quantize=nf4, train.lr=3e-4]
      sparse-head: [head=sparse]
      minimal: [preset=minimal]
    tune: [train.lr]
    tune_runs: 5
    tune_seeds: 1
    seeds: [0, 1, 2, 3, 4, 5, 6, 7]  # they differ by about 0.1, so three would show nothing
    minimize: [memory/peak_mib]
    maximize: [reward/eval_after]
    prune: false  # a comparison needs every curve whole
