# @package _global_
task:
  name: gsm8k              # grade-school word problems (Cobbe et al., 2021; MIT licence)
  path: null               # a local copy; null reads openai/gsm8k from the hub
  eval_path: null          # the held-out file; null is the hub's test split, or rows held out of path
  max_prompt_tokens: 512   # longer prompts are left out, and counted
  require_finished: false  # true: a completion cut off at max_new_tokens earns 0
rollout:
  max_new_tokens: 256      # room for a worked solution
