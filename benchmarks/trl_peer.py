"""TRL's GRPOTrainer, and Unsloth's model for it, set up to do what a `RunSpec` says."""

from typing import Any

import torch

from grpo_frontier.spec import RunSpec

OPTIMIZERS = {
    "adamw": "adamw_torch_fused",
    "adamw_8bit": "adamw_bnb_8bit",
    "adafactor": "adafactor",
    "sgd": "sgd",
}


def trl_model(spec: RunSpec) -> Any:
    """Under autocast, float32 weights are TRL's master weights. A frozen base needs none."""
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    dtype = getattr(torch, spec.model.dtype)
    four_bits = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    return AutoModelForCausalLM.from_pretrained(
        spec.model.name,
        dtype=torch.float32 if spec.model.master_weights and not spec.lora.rank else dtype,
        quantization_config=four_bits if spec.model.quantize == "nf4" else None,
    )


def unsloth_model(spec: RunSpec, checkpointing: bool) -> Any:
    from unsloth import FastLanguageModel

    lora, kept = spec.lora, "unsloth" if checkpointing else False
    model, _ = FastLanguageModel.from_pretrained(
        spec.model.name,
        dtype=getattr(torch, spec.model.dtype),
        load_in_4bit=spec.model.quantize == "nf4",
        full_finetuning=not lora.rank,
        use_gradient_checkpointing=kept,
        use_exact_model_name=True,
    )
    if not lora.rank:
        return model
    targets = {"target_modules": list(lora.targets)} if lora.targets else {}
    return FastLanguageModel.get_peft_model(
        model, r=lora.rank, lora_alpha=lora.alpha, use_gradient_checkpointing=kept, **targets
    )


def trl_adapter(spec: RunSpec) -> Any:
    from peft import LoraConfig

    lora = spec.lora
    targets = list(lora.targets) or "all-linear"
    return (
        LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets)
        if lora.rank
        else None
    )


def trl_config(spec: RunSpec, folder: str, micro_batch: int, checkpointing: bool, cpu: bool) -> Any:
    from trl import GRPOConfig

    train, algo = spec.train, spec.algo
    return GRPOConfig(
        output_dir=folder,
        use_cpu=cpu,
        bf16=spec.model.dtype == "bfloat16",
        fp16=spec.model.dtype == "float16",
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
        optim=OPTIMIZERS[spec.optimizer.name],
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
