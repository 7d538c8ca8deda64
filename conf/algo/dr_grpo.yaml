name: dr_grpo        # GRPO without its length and difficulty biases
normalize: constant  # by sequences x max_new_tokens
clip_high: 0.2       # symmetric clipping
scale_rewards: none  # advantages are plain differences
