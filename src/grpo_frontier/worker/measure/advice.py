"""Telling the user when the rate or the last steps' metrics show that nothing can be learned."""

import statistics
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from grpo_frontier.spec import RunSpec

_PATIENCE = 3  # steps in a row before advice is given: one flat batch is only chance
_ROUNDED, _NOTICEABLE = "update/rounded_away_share", 0.2
_LEAST_FOR_SGD, _MOST_FOR_OTHERS = 1e-4, 0.02  # rates beyond these are of the other kind


class Advisor:
    """Gives each kind of advice once."""

    def __init__(self, spec: RunSpec, notice: Callable[[str], None]) -> None:
        self._spec, self._notice = spec, notice
        self._recent: deque[dict[str, float]] = deque(maxlen=_PATIENCE)
        self._given: set[str] = set()
        if message := _on_rate(spec):
            notice(message)

    def watch(self, metrics: dict[str, float]) -> None:
        self._recent.append(metrics)
        if len(self._recent) < min(_PATIENCE, self._spec.train.steps):
            return
        spec, recent = self._spec, self._recent
        for message in (_advice(spec, recent), _on_rounding(recent), *_on_tools(spec, recent)):
            if message and (opening := message[:20]) not in self._given:
                self._given.add(opening)
                self._notice(message)


def _on_rate(spec: RunSpec) -> str | None:
    """As when `optimizer.name` is changed alone, or a user's file holds another rule's rate."""
    name, train = spec.optimizer.name, spec.train
    if name == "sgd":
        is_off = 0 < train.lr < _LEAST_FOR_SGD and 0 < train.max_grad_norm <= 1
    else:
        is_off = train.lr > _MOST_FOR_OTHERS
    if not is_off:
        return None
    return (
        f"train.lr={train.lr:g} is far too {'low' if name == 'sgd' else 'high'} for {name}. "
        "Without train.lr, a run takes a rate that suits its optimizer."
    )


def _on_rounding(recent: Sequence[dict[str, float]]) -> str | None:
    shares = [metrics[_ROUNDED] for metrics in recent if _ROUNDED in metrics]
    if not shares or min(shares) < _NOTICEABLE:
        return None
    return (
        f"Rounding to the nearest 16-bit weight loses {statistics.fmean(shares):.0%} of each "
        "update. Set optimizer.rounding=stochastic, or model.master_weights=true."
    )


def _on_tools(spec: RunSpec, recent: Sequence[dict[str, float]]) -> Iterator[str]:
    if not spec.task.has_tools:
        return
    calls, malformed, raised, timeouts, cut_prompts = (
        sum(metrics[f"tools/{name}"] for metrics in recent)
        for name in ("calls", "malformed", "exceptions", "timeouts", "cut_prompts")
    )
    if cut_prompts:
        limit = spec.task.max_prompt_tokens
        yield "What the environment's reset returns is being cut. " + (
            f"Raise task.max_prompt_tokens (now {limit})."
            if limit
            else "Shorten it, or lower rollout.max_new_tokens to leave it more of the context."
        )
    if calls and malformed + raised + timeouts == calls:
        yield (
            f"Every tool call fails ({malformed:g} malformed, {raised:g} raised, {timeouts:g} "
            "timed out). `grpo-frontier samples --split train` shows what the model was told."
        )
    if not calls and spec.task.tools and spec.rollout.max_turns != 1:
        yield (
            "The model calls no tool, so it cannot learn to. Put a worked example in the prompt, "
            f"or raise rollout.max_new_tokens (now {spec.rollout.max_new_tokens}) if calls are "
            "cut off."
        )


def _advice(spec: RunSpec, recent: Sequence[dict[str, float]]) -> str | None:
    """What to change, given the last steps' metrics."""

    def always(name: str, value: float | None) -> bool:
        return all(metrics.get(name) == value for metrics in recent)

    all_flat = always("reward/flat_group_share", 1)
    stuck = all_flat or spec.algo.mask_truncated
    is_meant = spec.task.require_finished is False and not spec.algo.mask_truncated
    if always("completion/truncated_share", 1) and not is_meant:
        return (
            f"Every completion is cut off{', so nothing is being learned' if stuck else ''}. "
            f"Raise rollout.max_new_tokens (now {spec.rollout.max_new_tokens}), "
            "or set rollout.stop."
        )
    if always("reward/missing_share", 1):
        return "No completion gets a reward, so nothing is being learned. Check task.rewards."
    if always("reward/std", 0) and always("reward/mean", reward := recent[0].get("reward/mean")):
        return (
            f"The reward is always {reward:g}, so nothing is being learned. Check task.rewards "
            "with `grpo-frontier preview`; if it is right, the task is too hard or already solved."
        )
    if all_flat:
        return (
            "Within each group all rewards are equal, so nothing is being learned. "
            "Raise rollout.temperature or train.group_size, or use a reward with partial credit."
        )
    return None
