# What does each way of offloading save, and what does it cost in time?
# On a CPU, the host is the device: only offload=disk can save memory there.
defaults:
  - config
  - override task: synthetic  # the same lengths for every setting
  - _self_

task:
  max_prompt_tokens: 32
train:
  steps: 3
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
