name: gspo           # one importance ratio per sequence
normalize: sequence  # every sequence weighs the same
ratio: sequence      # exp of the mean token log-ratio
clip_low: 3.0e-4     # such ratios stay close to 1,
clip_high: 4.0e-4    # so the range is narrow
