# @package _global_
task:
  name: digits             # generated questions, such as "The largest digit of 4827 is "
  eval_size: 256           # at most 624
  require_finished: false  # the answer is one token, with no end token after it
train:
  prompts: 12              # short prompts, so more of them
rollout:
  max_new_tokens: 1        # the digit
