name: sgd  # no state at all; lossy
