# @package _global_
task:
  name: gsm8k              # grade-school word problems (Cobbe et al., 2021; MIT licence)
  path: null               # a local copy; null reads openai/gsm8k from the hub
  eval_path: null          # the held-out file; null is the hub's test split, or rows held out of path
  require_finished: null   # a cut-off completion earns only for a marked answer that it closed
rollout:
  max_new_tokens: 256      # room for a worked solution
