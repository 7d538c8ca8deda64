# @package _global_
task:
  name: reasoning_gym       # generated puzzles; needs the extra reasoning-gym
  subset: chain_sum         # one of its data sets, with any options, as in chain_sum(max_digits=2)
  rewards: [reasoning_gym]  # the data set's own score
  system_prompt: Give your final answer between <answer> and </answer>.
  require_finished: null    # a cut-off completion earns only for a marked answer that it closed
  max_prompt_tokens: null   # some puzzles are long
rollout:
  max_new_tokens: 256       # room for some working
