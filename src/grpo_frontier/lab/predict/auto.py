"""`preset=auto`: the fastest exact settings that are predicted to fit."""

from collections.abc import Sequence
from dataclasses import replace

import psutil

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.gpus import has_gpu
from grpo_frontier.lab.config.overrides import keys_of
from grpo_frontier.lab.config.space import Point, as_overrides
from grpo_frontier.lab.predict import wording
from grpo_frontier.lab.predict.client import Predictor
from grpo_frontier.lab.predict.remedies import Remedies, Remedy, SpecOf
from grpo_frontier.spec import RunSpec
from grpo_frontier.spec.prediction import PEAK, RUNTIME, SLACK

CHOSEN = "train.auto_memory.chosen"  # among a run's effective settings
_HEADROOM = 0.03
# After running out of memory, the share of that phase's tensors that should go: the first that can.
_CUTS = (0.1, 0.001)
NO_PREDICTION = (
    "preset=auto needs a prediction, and the predictor cannot model {}. Find settings by running "
    "them instead, with -cn fit."
)


class NothingFits(BadInput):
    """No exact setting is predicted to. The message lists the lossy ones that are."""


def choose(predictor: Predictor, spec_of: SpecOf, given: Sequence[str]) -> Remedy:
    """The keys that the user has `given` stay as they are. May raise `CannotPredict`."""
    remedies = _remedies(predictor, spec_of, given)
    if found := remedies.exact():
        return _with_sizes(found[0], spec_of, remedies.pinned)
    asked, lossy = remedies.asked, list(remedies.lossy())
    lines = [
        "preset=auto found no exact setting that is predicted to fit, so nothing was loaded. As "
        f"given, the run would take {wording.mib(asked.summary[PEAK])}, of which the largest part "
        f"is the {asked.largest_part}. The limit is {wording.mib(min(asked.limits.values()))}.",
        "These are predicted to fit, but are lossy:" if lossy else wording.NOTHING_LOSSY,
        *(f"  {wording.remedy(remedy, asked)}" for remedy in lossy),
    ]
    raise NothingFits("\n".join(lines))


def next_lever(
    predictor: Predictor, spec_of: SpecOf, given: Sequence[str], phase: str
) -> Remedy | None:
    """For a run that ran out of memory in that phase, whatever had been predicted."""
    remedies = _remedies(predictor, spec_of, given)
    phase = phase if phase in remedies.asked.parts_by_phase else remedies.asked.phase
    parts = remedies.asked.parts_by_phase[phase]
    tensors = sum(mib for part, mib in parts.items() if part not in (RUNTIME, SLACK))
    for cut in _CUTS:
        caps = {phase: sum(parts.values()) - cut * tensors}
        if found := replace(remedies, caps=caps, like=None, may_speed_up=False).exact():
            return _with_sizes(found[0], spec_of, remedies.pinned)
    return None


def in_words(chosen: Remedy) -> str:
    changes = " ".join(as_overrides(chosen.point)) or "no change"
    return f"preset=auto chose {changes}, which is predicted at {wording.cost(chosen.prediction)}."


def _remedies(predictor: Predictor, spec_of: SpecOf, given: Sequence[str]) -> Remedies:
    spec, pinned = spec_of({}), keys_of(given)
    budgets = spec.budget.with_headroom(_HEADROOM)
    if not (budgets or spec.device == "cuda" or (spec.device == "auto" and has_gpu())):
        free = psutil.virtual_memory().available / 2**30 / spec.train.processes
        budgets = {"budget.host_gib": round(free * (1 - _HEADROOM), 2)}

    def predicted(point: Point) -> RunSpec:
        return spec_of(point).with_values(budgets)

    return Remedies(predictor, predicted, given, pinned, may_speed_up=True)


def _with_sizes(remedy: Remedy, spec_of: SpecOf, pinned: frozenset[str]) -> Remedy:
    """With the automatic sizes that were predicted, since the run might choose larger ones."""
    spec, effective = spec_of(remedy.point), remedy.prediction.effective
    is_automatic = {
        "train.micro_batch_tokens": not spec.train.micro_batch_tokens,
        "offload.resident_layers": spec.offload.resident_layers is None,
    }
    sizes = {
        key: effective[key]
        for key, x in is_automatic.items()
        if x and key in effective and key not in pinned
    }
    return replace(remedy, point=remedy.point | sizes)
