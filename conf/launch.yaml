# Hydra's own settings. The run folder is the record, so Hydra keeps no folders or logs of its own.
defaults:
  - override hydra/sweeper: frontier
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

hydra:
  output_subdir: null     # no .hydra folder
  sweep:
    dir: ${output_dir}    # a launcher's files go in each run's folder instead
    subdir: ""            # no folder per job
  job:
    name: grpo-frontier   # as Slurm lists it
    chdir: false          # relative paths stay the user's
