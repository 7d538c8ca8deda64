name: dapo                 # a label for the keys below
normalize: token           # mean over all tokens (token), per sequence first (sequence), or sum over sequences x max_new_tokens (constant)
ratio: token               # importance ratio per token, or one per sequence
clip_low: 0.2              # the ratio is clipped below at 1 - clip_low
clip_high: 0.28            # and above at 1 + clip_high
scale_rewards: group       # divide advantages by the group's or the batch's deviation, or none
mask_truncated: false      # leave completions that hit max_new_tokens out of the loss
beta: 0.0                  # weight of the KL to the reference; 0 needs no reference
kl_times_ratio: true       # multiply the KL term by the importance ratio
entropy_coef: 0.0          # weight of the entropy bonus
top_entropy_quantile: 1.0  # train on this share of tokens, those of highest entropy
dynamic_sampling: false    # replace groups whose rewards are all equal by those of further prompts
max_sampling_rounds: 4     # with it, the most batches that one step samples
