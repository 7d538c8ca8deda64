name: none  # every sampling step runs eagerly, at its exact size
