name: optimizer               # ZeRO-2 with DeepSpeedCPUAdam
zero_stage: 2                 # shard optimizer state and gradients
optimizer_to_cpu: true        # optimizer state and step on the host
cpu_adam: true                # needs a C++ compiler once
force_ds_cpu_optimizer: true  # have DeepSpeed reject any other optimizer
