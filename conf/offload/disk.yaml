name: disk             # saves memory on any machine, with or without a GPU
moments_to_disk: true  # Adam's moments stream from a file through a small buffer
