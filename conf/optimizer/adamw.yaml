name: adamw           # two float32 moments: 8 bytes a parameter
in_backward: false    # apply and free each gradient as soon as it is complete; lossy
rounding: stochastic  # how 16-bit weights without masters take an update: stochastic or nearest
