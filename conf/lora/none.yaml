rank: 0      # 0 trains every weight
alpha: 32.0  # the adapter's output is scaled by alpha / rank
targets: []  # module names to adapt; empty is every linear layer but the head
