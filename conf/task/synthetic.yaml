name: synthetic         # the worst case: random tokens at full length, with seeded random rewards
max_prompt_tokens: 256  # every prompt has exactly this many tokens
eval_size: 0            # there is nothing to learn, so nothing is held out
distinct_prompts: false # each completion has a prompt of its own, as an environment may give it
