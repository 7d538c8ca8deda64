name: none                     # a label for the keys below
zero_stage: 0                  # DeepSpeed ZeRO: 1 shards the optimizer, 2 also gradients, 3 also weights
optimizer_to_cpu: false        # optimizer state and step on the host
params_to_cpu: false           # weights on the host between uses (stage 3)
cpu_adam: false                # DeepSpeedCPUAdam instead of torch's AdamW; compiles on first use
force_ds_cpu_optimizer: false  # have DeepSpeed reject any other offloaded optimizer
pin_memory: true               # page-lock offloaded tensors (CUDA only)
reduce_bucket_mib: 64          # gradients reduced at once, counted as float32
gather_bucket_mib: 64          # weights gathered or prefetched at once, counted as float32
moments_to_disk: false         # the optimizer's state in a file
moments_to_host: false         # the optimizer's state in host memory, without DeepSpeed
disk_dir: null                 # where its file goes; null is the run folder
disk_buffer_mib: 16            # state from the disk or the host that is on the device at once
reference: false               # move the reference model away between uses: to the host, or on a CPU to disk
stream_layers: false           # frozen weights wait on the host or on disk, and come to the device a layer at a time
resident_layers: null          # layers that are not streamed; null is as many as fit
activations: false             # keep saved activations on the host, or on a CPU in a file
