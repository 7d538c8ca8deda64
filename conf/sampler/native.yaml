name: native  # this project's own, in the trainer's process and on its weights
