name: linear             # evenly spaced sizes
count: 4                 # sizes to aim for
max_requests: 0          # largest decode size; 0 is all concurrent sequences
max_tokens: 512          # largest size for prefill steps
sizes: []                # decode sizes to use instead of the spaced ones
mixed_prefill_count: 16  # prompts that one graphed step may prefill; 0 graphs decode steps only
