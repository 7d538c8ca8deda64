# What does each optimizer and precision hold, and what does it cost in time and in error?
#   python run.py -cn state
# Five steps say nothing of reward. -cn accuracy measures that.
defaults:
  - config
  - _self_

model:
  dtype: float32  # the baseline is exact on a GPU too
task:
  eval_size: 0
train:
  steps: 5
  save_model: false

hydra:
  mode: MULTIRUN
  sweeper:
    compare:
      AdamW: []
      AdamW-disk: [offload=disk]
      AdamW-host: [offload=host]
      AdamW-in-backward: [optimizer.in_backward=true]
      AdamW-8bit: [optimizer=adamw_8bit]
      Adafactor: [optimizer=adafactor]
      SGD: [optimizer=sgd]
      bf16: [model.dtype=bfloat16]
      fp16: [model.dtype=float16]
      bf16-stochastic: [model.dtype=bfloat16, model.master_weights=false]
      bf16-nearest: [model.dtype=bfloat16, model.master_weights=false, optimizer.rounding=nearest]
      SGD-bf16: [optimizer=sgd, model.dtype=bfloat16, model.master_weights=false]
      LoRA: [lora=r16, train.lr=2e-4]
      QLoRA: [lora=r16, model.quantize=nf4, train.lr=2e-4]
      minimal: [preset=minimal, model.dtype=auto]  # or the float32 above would hold
    minimize: [memory/peak_mib, time/step_s]
