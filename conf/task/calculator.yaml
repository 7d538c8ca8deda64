# @package _global_
task:
  name: calculator             # generated sums of two five-digit numbers, after a worked example
  tools: [calculator]          # with [], the example and the model do without it
  chat_template: chatml_tools  # built in, since SmolLM2's own template has no tools
  max_prompt_tokens: 1024      # room for any model's way of listing tools
rollout:
  max_new_tokens: 80           # a call, its result and the answer
  max_turns: 2                 # one call, then the answer
