name: exact  # over the whole vocabulary
