name: adamw_8bit  # two 8-bit moments: 2.1 bytes a parameter; lossy
