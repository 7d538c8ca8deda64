"""Notices for settings that a user gave and that change nothing."""

import re
from collections.abc import Iterable, Sequence

from grpo_frontier.lab.config import presets
from grpo_frontier.lab.config.overrides import KEYS, parse, setting_of, slot
from grpo_frontier.spec import RunSpec

_ZERO = "DeepSpeed: offload.zero_stage=1, 2 or 3, or several processes"
_GRAPHS = "cuda_graph=linear or exponential"
_SECOND_UPDATE = (
    "train.updates_per_batch above 1, since a batch's first update is never clipped, "
    "or train.mini_batches above 1"
)
_TOOLS = "task.tools or task.environment"
_ADAM = "optimizer=adamw or adamw_8bit"
# What `eval` reads. The sizes of a training batch are also those of the sampler.
_FOR_EVALUATION = (
    *("model.", "lora.", "task.", "rollout.", "cuda_graph.", "budget."),
    *("eval.samples", "eval.temperature", "eval.only", "seed", "device", "output_dir"),
    "deterministic",
    *("train.prompts", "train.group_size", "train.processes", "train.share_prefixes"),
)
_NEEDS = {
    "model.master_weights": "model.dtype=bfloat16, float16 or auto",
    "optimizer.rounding": "16-bit weights with model.master_weights=false",
    "train.adam_beta1": _ADAM,
    "train.adam_beta2": _ADAM,
    "lora.alpha": "LoRA, as in lora.rank=16",
    "lora.targets": "LoRA, as in lora.rank=16",
    "head.k": "head=sparse",
    "head.chunk_tokens": "head=fused, chunked or sparse",
    "entropy.k": "entropy=topk or topk_tail",
    "algo.kl_times_ratio": "algo.beta above 0",
    "algo.max_sampling_rounds": "algo.dynamic_sampling=true",
    "rollout.max_turns": _TOOLS,
    "rollout.max_tool_tokens": _TOOLS,
    "rollout.tool_timeout": f"{_TOOLS}, and rollout.tool_concurrency above 0",
    "rollout.tool_concurrency": _TOOLS,
    "algo.clip_low": _SECOND_UPDATE,
    "algo.clip_high": _SECOND_UPDATE,
    "offload.reference": "a separate reference model: algo.beta above 0, and no LoRA",
    "offload.pin_memory": "something offloaded to the host",
    "offload.disk_buffer_mib": "offload=disk or host",
    "offload.disk_dir": "offload=disk or offload.reference=true",
    "offload.reduce_bucket_mib": _ZERO,
    "offload.gather_bucket_mib": _ZERO,
    "cuda_graph.count": f"{_GRAPHS}, with sizes left for it to choose",
    "cuda_graph.max_requests": f"{_GRAPHS}, without cuda_graph.sizes",
    "cuda_graph.max_tokens": f"{_GRAPHS}, with cuda_graph.mixed_prefill_count above 0",
    "cuda_graph.sizes": _GRAPHS,
    "cuda_graph.mixed_prefill_count": _GRAPHS,
    "rollout.stop": "a task other than synthetic, whose completions all have the full length",
    "rollout_is.mode": "rollout_is.level=token, sequence or geometric",
    "probe.tokens": "probe.every above 0",
    **{key: "held-out prompts: task.eval_size above 0" for key in KEYS if key.startswith("eval.")},
    "task.free_tokens": "length_penalty in task.rewards",
    "task.require_finished": "a built-in reward that compares answers",
}


def without_effect(overrides: Iterable[str], specs: Sequence[RunSpec]) -> list[str]:
    """A notice for each override that changes none of these runs."""
    idle = set.intersection(*map(_idle, specs)) if specs else set()
    keys = {text: setting_of(parse(text).key_or_group) for text in _last(overrides).values()}
    return [
        f"{text} has no effect{_reason(key, specs[0])}" for text, key in keys.items() if key in idle
    ]


def for_training_only() -> set[str]:
    return {key for key in KEYS if not key.startswith(_FOR_EVALUATION)}


def overridden(overrides: Sequence[str]) -> list[str]:
    """A notice for each override that a later one replaces."""
    last = _last(overrides)
    return [
        f"{text} has no effect, because {last[slot(text)]} comes after it."
        + _on_combining(text, last[slot(text)])
        for text in overrides
        if text != last[slot(text)]
    ]


def unread_line_breaks(overrides: Sequence[str]) -> list[str]:
    """A backslash and an n that begin no LaTeX command were probably meant as a line break."""
    return [
        "task.system_prompt keeps \\n as a backslash and an n. For a line break, put a real one "
        "inside the quotes, or set the prompt in a YAML file."
        for text in overrides
        if text.startswith("task.system_prompt=") and re.search(r"\\n(?![a-z])", text)
    ]


def _on_combining(earlier: str, later: str) -> str:
    names = [*presets.names_in(earlier), *presets.names_in(later)]
    adds_up = "gpu" in names and len(set(names) - {"none"}) > 1
    return f" {presets.how_to_combine(names)}" if adds_up else ""


def _last(overrides: Iterable[str]) -> dict[str, str]:
    return {slot(text): text for text in overrides}


def _idle(spec: RunSpec) -> set[str]:
    """The inert keys, less labels and values that are inert because they were obeyed."""
    idle = spec.inert() - {"algo.name", "offload.name"}
    if spec.entropy.name in ("topk", "topk_tail"):  # k=0 asks for the exact entropy
        idle.discard("entropy.k")
    if spec.offload.moments_to_disk or (spec.offload.reference and "offload.reference" not in idle):
        idle.discard("offload.disk_dir")
    if spec.task.name == "synthetic":
        idle.add("rollout.stop")
    else:
        idle.discard("task.reward_weights")
    if spec.train.updates_per_batch == spec.train.mini_batches == 1:
        idle |= {"algo.clip_low", "algo.clip_high"}
    if spec.eval.temperature == 0:
        idle.add("eval.samples")
    return idle | _idle_in_evaluation(spec)


def _idle_in_evaluation(spec: RunSpec) -> set[str]:
    """Keys, and groups as a whole. An adapter comes from the model, and `lora=none` merges it."""
    if not spec.eval.only:
        return set()
    keys = for_training_only() | {"model.master_weights", "lora.alpha", "lora.targets"}
    keys |= {key.partition(".")[0] for key in for_training_only()}
    return keys | ({"lora", "lora.rank"} if spec.lora.rank else set())


def _reason(key: str, spec: RunSpec) -> str:
    if key in _idle_in_evaluation(spec):
        return ", because an evaluation does not train."
    if key == "eval.samples" and spec.task.evaluates:
        return ", because eval.temperature=0 gives the same completion every time."
    if key.startswith("task.") and (spec.task.name == "synthetic" or key not in _NEEDS):
        return f" with task={spec.task.name}."
    return f". It needs {_NEEDS[key]}." if key in _NEEDS else " with these settings."
