name: params                  # ZeRO-3 with everything on the host
zero_stage: 3                 # shard weights too
optimizer_to_cpu: true        # optimizer state and step on the host
params_to_cpu: true           # weights on the host between uses
cpu_adam: true                # needs a C++ compiler once
force_ds_cpu_optimizer: true  # have DeepSpeed reject any other optimizer
