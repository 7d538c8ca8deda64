# @package _global_
task:
  name: environment       # no rows: each prompt is what the environment's reset returns
  rewards: []             # its get_reward is enough
rollout:
  max_new_tokens: 256     # room for several turns
