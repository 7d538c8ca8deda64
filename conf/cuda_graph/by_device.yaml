name: by_device  # linear on a GPU, and none on a CPU
