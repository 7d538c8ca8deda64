"""What can be said of `sampler=vllm`, whose own working memory cannot be traced."""

from collections.abc import Callable, Iterator

from grpo_frontier.lab.predict.wording import mib
from grpo_frontier.spec import RunSpec
from grpo_frontier.spec.cards import CONTEXT_GIB
from grpo_frontier.spec.prediction import (
    CACHE,
    GRADIENTS,
    PEAK,
    RUNTIME,
    STATE,
    WEIGHTS,
    Prediction,
)
from grpo_frontier.spec.sizing import shared_with_vllm

_NATIVE = {"sampler.name": "native", "sampler.memory_share": None}


def least_peaks(predict: Callable[[RunSpec], Prediction], spec: RunSpec) -> Prediction:
    """Each phase has the trainer's lasting tensors and vLLM's share, and no activations."""
    native = predict(spec.with_values(_NATIVE))
    limit = native.limit
    dtype_bytes = 4 if native.effective["model.dtype"] == "float32" else 2
    own = native.effective["model.parameters"] * dtype_bytes / 2**20
    own += native.parts_by_phase["rollout"][CACHE]
    if share := spec.sampler.memory_share:
        device_mib = limit + 1024 * CONTEXT_GIB * bool(native.gpu)  # a card's limit leaves that out
        own = share * shared_with_vllm(spec.budget, device_mib * 2**20, bool(native.gpu)) / 2**20
    sleeps = native.gpu and not spec.rollout.keep_cache
    parts = {
        phase: {name: native.parts_by_phase[phase][name] for name in (WEIGHTS, STATE, RUNTIME)}
        | {GRADIENTS: native.parts_by_phase["optimizer"][GRADIENTS] * (phase == "update")}
        | {"vLLM": 0 if sleeps and phase == "update" else own}
        for phase in ("rollout", "update")
    }
    top = max(parts, key=lambda phase: sum(parts[phase].values()))
    peak = sum(parts[top].values())
    return Prediction(
        {PEAK: peak}, top, parts, {}, native.gpu, {PEAK: limit}, [PEAK] * (peak > limit)
    )


def in_words(least: Prediction) -> Iterator[str]:
    for phase, parts in least.parts_by_phase.items():
        share = f"{mib(parts['vLLM'])} is vLLM's weights and cache" if parts["vLLM"] else ""
        yield (
            f"The {phase} takes at least {mib(sum(parts.values()))}, "
            + (f"of which {share}." if share else "while vLLM sleeps.")
        )
    left = least.limits[PEAK] - least.summary[PEAK]
    if least.fits:
        yield f"That leaves {mib(left)} for activations and vLLM's graphs, so it may fit."
    else:
        yield f"That is {mib(-left)} over the limit, so it is predicted not to fit."
