name: exponential        # sizes that halve, down to 1
count: 4                 # the most sizes
mixed_prefill_count: 16  # above 0, graphs that prefill 1, 2, 4, ... prompts; 0 graphs decode steps only
