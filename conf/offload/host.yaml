name: host             # frees a GPU of the optimizer's state; needs no DeepSpeed and no compiler
moments_to_host: true  # the state streams from host memory through a buffer
disk_buffer_mib: 64    # fewer and larger transfers
