"""What to write instead of a key or an option that does not exist."""

import difflib
from collections.abc import Sequence

from grpo_frontier.spec.fields import suggest

# What TRL, Unsloth, verl, open-instruct, PEFT and vLLM call each setting. A name stands for any
# dotted key that ends in it, since verl nests its keys deeply and moves them between versions.
_ELSEWHERE = {
    "model.name": "model_name_or_path model_name model_id model.path",
    "model.revision": "model_revision",
    "model.dtype": "bf16 fp16 torch_dtype mixed_precision model_dtype",
    "model.quantize": "load_in_4bit quantization_config bnb_4bit_quant_type use_qlora",
    "optimizer": "optim",
    "optimizer.in_backward": "optimizer_in_bwd",
    "lora.rank": "lora_r lora_rank lora.r use_peft use_lora peft_config",
    "lora=none, the default": "full_finetuning",
    "lora.alpha": "lora_alpha",
    "lora.targets": "lora_target_modules target_modules",
    "task.path": "train_files train_file data_files data_path",
    "task.eval_path": "val_files eval_file",
    "task.dataset": "dataset_name train_dataset dataset_mixer_list",
    "task.subset": "dataset_config dataset_config_name",
    "task.split": "dataset_train_split",
    "task.eval_split": "dataset_test_split",
    "task.prompt_column": "prompt_key dataset_prompt_column",
    "task.chat_template_kwargs": "apply_chat_template_kwargs",
    "task.chat_template_kwargs.enable_thinking": "enable_thinking",
    "task.max_prompt_tokens": "max_prompt_length max_prompt_token_length",
    "task.max_prompt_tokens plus rollout.max_new_tokens": "max_seq_length",
    "task.rewards": "reward reward_funcs reward_fn custom_reward_function apply_verifiable_reward "
    "custom_reward_function.path custom_reward_function.name apply_r1_style_format_reward",
    "task.tools": "tool_config_path",
    "task.environment": "environment_factory",
    "train.steps": "max_steps num_steps total_training_steps",
    "train.steps, which counts batches": "total_episodes",
    "train.epochs": "num_train_epochs total_epochs",
    "train.prompts": "train_batch_size batch_size num_unique_prompts_rollout",
    "train.prompts × train.group_size": "generation_batch_size gradient_accumulation_steps",
    "train.mini_batches": "num_mini_batches",
    "train.mini_batches, which counts optimizer steps": "steps_per_generation ppo_mini_batch_size",
    "train.group_size": "num_generations rollout.n num_samples_per_prompt_rollout",
    "train.updates_per_batch": "num_iterations ppo_epochs num_epochs",
    "train.micro_batch_tokens": "ppo_max_token_len_per_gpu pack_length",
    "train.micro_batch_tokens, which counts tokens": "per_device_train_batch_size "
    "micro_batch_size ppo_micro_batch_size ppo_micro_batch_size_per_gpu",
    "train.lr": "learning_rate",
    "train.schedule": "lr_scheduler_type lr_scheduler warmup_style",
    "train.warmup_steps": "lr_warmup_steps warm_up_steps",
    "train.warmup_steps, which counts steps": "warmup_ratio lr_warmup_steps_ratio",
    "train.max_grad_norm": "grad_clip clip_grad",
    "train.activation_checkpointing": "gradient_checkpointing enable_gradient_checkpointing",
    "train.processes": "num_processes nproc_per_node n_gpus_per_node num_gpus",
    "train.checkpoint_every": "save_steps save_freq save_strategy",
    "rollout.max_new_tokens": "max_completion_length max_response_length response_length "
    "max_tokens",
    "rollout.max_turns": "max_assistant_turns",
    "rollout.max_turns, which is one more": "max_tool_calling_iterations",
    "rollout.max_tool_tokens": "max_tool_response_length",
    "rollout.max_sequences": "max_num_seqs",
    "rollout.cache_dtype": "kv_cache_dtype",
    "rollout.keep_cache, which is the opposite": "vllm_enable_sleep_mode enable_sleep_mode "
    "free_cache_engine",
    "cuda_graph": "enforce_eager vllm_enforce_eager cudagraph_capture_sizes",
    "sampler=vllm": "use_vllm fast_inference vllm_mode rollout.name",
    "sampler.memory_share": "gpu_memory_utilization vllm_gpu_memory_utilization",
    "rollout.stop": "stop_strings stop_sequences",
    "rollout.stop, rollout.top_p or rollout.top_k": "generation_kwargs",
    "algo": "adv_estimator",
    "algo, or algo.normalize alone": "loss_type",
    "algo.normalize": "loss_agg_mode loss_denominator",
    "algo.ratio": "importance_sampling_level loss_mode",
    "algo.clip_low": "epsilon clip_ratio clip_ratio_low clip_lower",
    "algo.clip_high": "epsilon_high clip_ratio_high clip_higher",
    "algo.scale_rewards": "norm_adv_by_std_in_grpo advantage_normalization_type",
    "algo.mask_truncated": "mask_truncated_completions",
    "algo.dynamic_sampling": "filter_groups filter_groups.enable active_sampling",
    "algo.max_sampling_rounds": "max_num_gen_batches",
    "algo.beta": "kl_coef kl_loss_coef use_kl_loss",
    "algo.kl_times_ratio": "use_bias_correction_kl",
    "algo.entropy_coef": "entropy_coeff",
    "rollout_is.level": "vllm_importance_sampling_correction vllm_importance_sampling_mode "
    "rollout_is",
    "rollout_is.threshold": "vllm_importance_sampling_cap vllm_importance_sampling_clip_max "
    "rollout_is_threshold",
    "offload": "deepspeed deepspeed_stage optimizer_offload param_offload",
    "head=fused": "use_liger_kernel use_liger_loss use_fused_kernels",
    "output_dir": "default_local_dir",
    "resume": "resume_from_checkpoint resume_from_path",
}
_HERE = {name: key for key, names in _ELSEWHERE.items() for name in names.split()}
# An option is a file of ready values, and most wrong ones, as lora=r64, were meant for a key.
_FOR_ANY_OTHER = {
    "model": "model.name",
    "lora": "lora.rank",
    "task": "task=file, with task.path or task.dataset",
    "head": "head.k",
    "entropy": "entropy.k",
    "offload": "offload.zero_stage",
    "preset": "a list, as in 'preset=[gpu,minimal]'",
}


def for_key(key: str, known: Sequence[str]) -> str:
    parts = key.replace("-", "_").split(".")
    for tail in (".".join(parts[start:]) for start in range(len(parts))):
        if tail in _HERE:
            return f"Here that is {_HERE[tail]}."
        if same := [name for name in known if f".{name}".endswith(f".{tail}")]:
            return f"Did you mean {' or '.join(same)}?"
    if close := difflib.get_close_matches(key, known, n=1, cutoff=0.8):
        return f"Did you mean {close[0]}?"
    if close := difflib.get_close_matches(parts[-1], [*_HERE, *map(_last, known)], 1, 0.85):
        return for_key(close[0], known)
    return "To see every key, run with --cfg job."


def for_option(group: str, value: str, options: Sequence[str]) -> str:
    other = f" For other values, set {_FOR_ANY_OTHER[group]}." if group in _FOR_ANY_OTHER else ""
    return suggest(value, options) + other


def _last(key: str) -> str:
    return key.rpartition(".")[2]
