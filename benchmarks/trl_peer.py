"""TRL's GRPOTrainer, set up to do what a `RunSpec` says."""

from typing import Any

from grpo_frontier.spec import RunSpec


def trl_config(spec: RunSpec, folder: str, micro_batch: int, checkpointing: bool, cpu: bool) -> Any:
    from trl import GRPOConfig

    train, algo = spec.train, spec.algo
    return GRPOConfig(
        output_dir=folder,
        use_cpu=cpu,
        bf16=spec.model.dtype == "bfloat16",
        seed=spec.seed,
        max_steps=train.steps * train.updates_per_batch,
        num_iterations=train.updates_per_batch,
        num_generations=train.group_size,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=train.prompts * train.group_size // micro_batch,
        gradient_checkpointing=checkpointing,
        max_completion_length=spec.rollout.max_new_tokens,
        temperature=spec.rollout.temperature,
        learning_rate=train.lr,
        lr_scheduler_type="constant",
        max_grad_norm=train.max_grad_norm,
        optim="adamw_torch_fused",
        loss_type={"token": "dapo", "sequence": "grpo", "constant": "dr_grpo"}[algo.normalize],
        importance_sampling_level=algo.ratio,
        epsilon=algo.clip_low,
        epsilon_high=algo.clip_high,
        scale_rewards=algo.scale_rewards,
        mask_truncated_completions=algo.mask_truncated,
        beta=algo.beta,
        use_bias_correction_kl=algo.kl_times_ratio,
        entropy_coef=algo.entropy_coef,
        top_entropy_quantile=algo.top_entropy_quantile,
        shuffle_dataset=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
