name: none  # take no entropy
