"""Telling the user, before a model loads, which settings do not suit the GPU at hand."""

from grpo_frontier.spec import RunSpec, flatten
from grpo_frontier.spec.cards import CONTEXT_GIB, OFFERED_GIB, Card, budget_for
from grpo_frontier.spec.defaults import by_device


def advice_for(spec: RunSpec, card: Card | None) -> list[str]:
    messages = [_on_repeating(spec)]
    if card:
        messages += [_on_budget(spec, card), _on_cpu_defaults(spec), _on_offload(spec, card)]
    return [message for message in messages if message]


def _on_budget(spec: RunSpec, card: Card) -> str | None:
    gib = spec.budget.device_gib
    if gib and gib > card.gib:
        return (
            f"budget.device_gib={gib:g} is more than this GPU's {card.gib:.1f} GiB, so the card is "
            "the limit, and running out of memory here says nothing about a larger one. "
            f"budget.device_gib={budget_for(card.gib):g} stands for this card, and "
            "`grpo-frontier predict --gpu NAME` answers for another."
        )
    if gib and gib in OFFERED_GIB:
        offered = OFFERED_GIB[int(gib)]
        return (
            f"budget.device_gib={gib:g} allows {gib:g} GiB of tensors, which a card sold as "
            f"{gib:g} GB cannot hold: it may offer only {offered:g} GiB, and CUDA takes up to "
            f"{CONTEXT_GIB:g} of that. budget.device_gib={budget_for(offered):g} stands for "
            "such a card."
        )
    return None


def _on_cpu_defaults(spec: RunSpec) -> str | None:
    """As when the run was submitted from a machine that has no GPU."""
    flat = flatten(spec.to_dict())
    if spec.device == "cuda" or not by_device(spec, on_gpu=False).items() <= flat.items():
        return None
    return (
        "This run is on a GPU with a CPU's defaults, which are slow there. "
        "Add device=cuda to get a GPU's defaults from any machine."
    )


def _on_offload(spec: RunSpec, card: Card) -> str | None:
    dtype, offload = spec.model.dtype, spec.offload
    in_bfloat16 = dtype == "bfloat16" or (dtype == "auto" and card.has_bfloat16)
    sums_little = spec.eval.only or spec.lora.rank
    if sums_little or not (in_bfloat16 and offload.optimizer_to_cpu and offload.zero_stage < 3):
        return None
    return (
        f"In bfloat16, ZeRO-{offload.zero_stage} sums the gradient on the GPU even though the "
        "optimizer is offloaded, which takes 4 bytes a parameter, shared among the processes. "
        "offload.zero_stage=3 sums it on the host."
    )


def _on_repeating(spec: RunSpec) -> str | None:
    if not spec.deterministic or spec.train.micro_batch_tokens or spec.eval.only:
        return None
    return (
        "train.micro_batch_tokens=0 follows the memory that is free, and another size rounds "
        "differently. For deterministic=true to repeat every bit, give it a number."
    )
