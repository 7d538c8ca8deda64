name: grpo           # the original objective
normalize: sequence  # every sequence weighs the same
clip_high: 0.2       # symmetric clipping
