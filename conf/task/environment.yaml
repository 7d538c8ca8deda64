# @package _global_
task:
  name: environment       # no rows: each prompt is what the environment's reset returns
  rewards: []             # its get_reward is enough
  max_prompt_tokens: 512  # with the tools' schemas; what reset returns is cut to fit, and counted
rollout:
  max_new_tokens: 256     # room for several turns
