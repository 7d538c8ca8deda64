name: synthetic         # the worst case: random tokens at full length, with seeded random rewards
max_prompt_tokens: 256  # every prompt has exactly this many tokens
eval_size: 0            # there is nothing to learn, so nothing is held out
