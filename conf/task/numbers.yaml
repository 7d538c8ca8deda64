# @package _global_
task:
  name: numbers            # generated questions, such as "The number after 482 is "
  rewards: [characters]    # the share of the answer's digits that are in their places
  eval_size: 120           # at most 960
  require_finished: false  # the answer is three tokens, with no end token after it
train:
  prompts: 12              # short prompts, so more of them
rollout:
  max_new_tokens: 3        # the digits
