# What does each way of offloading save, and what does it cost in time?
# On a CPU, the host is the device: only offload=disk can save memory there.
defaults:
  - config
  - _self_

task:
  eval_size: 0
train:
  steps: 3
  lr: 0.0  # the weights stay put, so every run samples and scores the same tokens
  save_model: false
probe:
  every: 0

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      offload: none,disk,optimizer_torch,optimizer,params
      train.activation_checkpointing: false,true
    minimize: [memory/peak_mib, memory/host_peak_mib, time/step_s]
