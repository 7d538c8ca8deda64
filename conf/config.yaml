# One run. Override any key on the command line: python run.py train.steps=5 head=chunked
# spec/defaults.py has the rule for each key that says auto or by_device here.
defaults:
  - schema
  - _self_
  - optimizer: adamw
  - model: smollm2_135m
  - lora: none
  - task: arithmetic
  - algo: dapo
  - head: fused
  - entropy: exact
  - offload: none
  - cuda_graph: by_device
  - sampler: native
  - preset/micro_batch: null
  - preset: none
  - launch

model:
  dtype: by_device                 # float32, bfloat16, float16, or auto for the device's best; by_device is auto on a GPU, and float32 on a CPU

task:
  eval_size: auto                  # held-out prompts, scored before and after training; 0 skips that, and null is all; auto is all of eval_path or eval_split, else 64
  max_prompt_tokens: auto          # longer prompts are left out, and counted; null keeps all that the model can take; auto is null for your own rows, environments and GSM8K
  main_reward: auto                # decides pass@k and dynamic sampling; auto is the correctness reward, or the heaviest
  join_columns: auto               # add columns such as input, context and choices to the prompt; auto is true for task=file

train:
  steps: 20                        # batches to sample and learn from
  epochs: null                     # passes over the training rows, such as 2 or 0.5, in place of steps
  prompts: 4                       # prompts per step, over all processes
  group_size: 8                    # completions per prompt
  updates_per_batch: 1             # passes over each batch; clipping acts from the second optimizer step
  mini_batches: 1                  # parts of a batch, each with an optimizer step of its own in every pass
  micro_batch_tokens: by_device    # tokens per forward pass, or 0 to size it from free memory; a longer sequence is split; by_device is 0 on a GPU, and on a CPU 384, or 768 from 64 new tokens
  lr: auto                         # the peak learning rate; auto suits the optimizer, LoRA and the model's width
  schedule: constant               # constant, linear or cosine, after the warm-up
  warmup_steps: 0                  # steps over which the learning rate rises to lr
  adam_beta1: 0.9                  # decay of Adam's first moment
  adam_beta2: 0.999                # decay of Adam's second moment
  weight_decay: 0.0                # decoupled, on every trained parameter
  max_grad_norm: 1.0               # clip the gradient to this norm; 0 does not clip
  activation_checkpointing: false  # recompute each layer in the backward pass
  auto_memory: false               # take the fastest exact settings that are predicted to fit; preset=auto sets it
  share_prefixes: true             # compute shared tokens once; false takes the transformers fallback
  processes: 1                     # data-parallel processes on this machine, one per GPU
  checkpoint_minutes: auto         # the longest time between checkpoints to resume from; 0 is never; auto is 10, and more for a large model without LoRA
  checkpoint_every: 0              # also write one after every so many steps; 0 does not
  checkpoint_on_stop: true         # write one of the last whole step when a run is stopped or fails
  keep_checkpoint: true            # a finished run keeps one of its last step, so that it can be extended
  save_model: true                 # save the trained model in the run folder

rollout:
  max_new_tokens: auto             # longest completion, with all of its turns and its tools' output; auto is 16 for sums, and for task=file 512 or a quarter of the context
  temperature: 1.0                 # for sampling and for scoring
  top_p: 1.0                       # sample from the likeliest tokens that hold this mass
  top_k: 0                         # sample from this many tokens; 0 is all, 1 is greedy
  stop: []                         # strings that end a completion
  max_sequences: 0                 # sequences sampled at once per process; 0 is the whole batch
  cache_tokens: 0                  # the KV cache's size; sequences that outgrow it are paused and resumed; 0 holds all at full length
  window: 0                        # the cache keeps a completion's prompt and only this many recent tokens; 0 is all; lossy
  cache_dtype: same                # same, bfloat16 or float8; lossy, and its cost shows in rollout_is/*
  keep_cache: null                 # keep the KV cache through the update; null keeps it only for graphs
  max_turns: null                  # with tools, the model's turns in a completion; null leaves it to max_new_tokens
  max_tool_tokens: null            # a tool's output is cut to this; null cuts only what does not fit
  tool_timeout: 60.0               # seconds for one call, after which the model is told that it timed out
  tool_concurrency: 64             # calls that a process runs at once; 0 runs them in the main thread, with no time limit

rollout_is:                        # correcting for sampler and trainer disagreeing
  level: auto                      # none only logs; token, sequence or geometric weights the loss; auto is token under sampler=vllm or rollout.window, else none
  mode: truncate                   # a weight over the threshold is cut to it (truncate) or to 0 (mask)
  threshold: 2.0                   # the largest weight
  veto: 1.0e-4                     # drop a sequence with any token ratio under this; 0 never does

eval:                              # on the task's held-out prompts
  every: 0                         # steps between evaluations; 0 is only before and after training
  samples: 1                       # completions per held-out prompt, and the k of eval/pass_at_k
  temperature: null                # for evaluation; 0 is greedy, and null is rollout.temperature
  top_p: null                      # for evaluation; null is rollout.top_p
  keep_best: false                 # also save the model of the best evaluation, in best_model/
  only: false                      # evaluate and do not train; `grpo-frontier eval` sets it

probe:                             # entropy and gradient error against float64
  every: 5                         # steps between probes, from the first; 0 turns them off
  tokens: 256                      # completion tokens per probe

budget:                            # a run that goes over stops as oom or timeout; null is no limit
  device_gib: null                 # GPU memory per process; on a CPU, resident memory
  host_gib: null                   # resident memory per process
  minutes: null                    # wall time

seed: 0                            # prompts, sampling and random weights
device: auto                       # auto, cpu or cuda
deterministic: false               # on a GPU, take only kernels that repeat bit for bit; slower
output_dir: outputs                # run folders, studies and mlflow.db
report_to: []                      # tensorboard and wandb, which then mirror the run as MLflow always does
resume: null                       # a run folder to continue from its last checkpoint
