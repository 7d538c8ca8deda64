# How a multirun chooses its runs. Override as hydra.sweeper.<key>=<value>; see docs/sweeps.md.
_target_: hydra_plugins.grpo_frontier_sweeper.FrontierSweeper
name: null       # of the sweep's folder, study and MLflow parent; null is the file's name, or "grid"
params: {}       # the space: a key or a group, and a,b or choice(), range(), interval(), tag(log, ...)
compare: {}      # named settings, each a list of overrides, as in `LoRA: [lora=r16]`
sampler: grid    # grid, random, tpe, nsga2, or fit, which chooses its own memory levers
sampler_seed: 0  # of the sampler's draws
n_trials: null   # distinct settings to measure; null is the whole grid, or 20 for a sampler
minimize: []     # summary metrics, such as [memory/peak_mib, time/step_s]
maximize: []     # summary metrics, such as [reward/eval_after]
constraints: []  # limits on summary metrics, such as ["entropy/error_mean <= 0.05"]
seeds: []        # run each setting with each of these seeds and average; [] runs it once
resolution: null # add seeds to each setting until its reward against the baseline is known to ± this, such as 0.05, or is clearly worse
max_seeds: 20    # with a resolution, the most seeds that one setting gets
control: false   # also run the first named setting on other seeds, where no difference should be found
only: []         # run only these named settings and the baseline; other commands add the rest to the same sweep
tune: []         # keys, such as [train.lr], that stand at their best value in each setting
tune_runs: 8     # the most values tried for one key of one setting
tune_seeds: 2    # each of those values runs on this many seeds, which are never reported
untuned: []      # named settings that keep their own values
prune: null      # when the only objective is to maximize a reward, stop runs that lag; null does so in a search, and not in a grid
headroom: 0.03   # sampler=fit: the share of each memory budget that must stay free
skip_predicted: null  # skip a setting whose predicted peak is over this many times its budget, such as 1.2
parallel: 1      # runs at once, each on its own GPU where there are enough; 0 is one per GPU
storage: null    # an Optuna storage URL; null is study.db in the sweep's folder
