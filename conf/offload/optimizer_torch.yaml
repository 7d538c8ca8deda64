name: optimizer_torch   # ZeRO-2 with torch's AdamW; needs no compiler
zero_stage: 2           # shard optimizer state and gradients
optimizer_to_cpu: true  # optimizer state and step on the host
