"""What each value of a key saved and cost, in words."""

from collections.abc import Sequence
from dataclasses import dataclass

from grpo_frontier.lab.report import knobs
from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.contrasts import Contrast, Effect
from grpo_frontier.lab.report.measures import NUMERICAL_ERROR, Verdict
from grpo_frontier.lab.report.wording import count, listed

_VERBS = ("saved", "improved", "cost", "lowered", "raised")


@dataclass(frozen=True)
class Finding:
    subject: str  # key=value
    verdict: str
    evidence: str
    gained: bool


def findings(analysis: Analysis) -> list[Finding]:
    order = analysis.keys_by_importance
    found = sorted(analysis.contrasts, key=lambda contrast: order.index(contrast.key))
    return [_finding(contrast) for contrast in found if contrast.effects]


def _finding(contrast: Contrast) -> Finding:
    effects = contrast.effects
    gains = [effect for effect in effects if effect.verdict is Verdict.BETTER]
    losses = [effect for effect in effects if effect.verdict is Verdict.WORSE]
    level = [e.measure.title for e in effects if e.verdict is Verdict.SAME and not e.scattered]
    scattered = [effect.measure.title for effect in effects if effect.scattered]
    untimed = [e for e in effects if e.verdict is Verdict.UNKNOWN and e.measure.is_cost and e.size]

    verdict = " and ".join(_claims(gains)) or f"saved {'no memory' if untimed else 'nothing'} here"
    if untimed and not gains and any(effect.measure.is_cost for effect in losses):
        verdict = " and ".join(_claims(losses))
    elif losses:
        verdict += f", {'but' if gains else 'and'} {' and '.join(_claims(losses))}"
    unequal = any(one.trial.work != other.trial.work for one, other in contrast.pairs)
    if unequal:
        verdict = "changes the work that a run does, so it neither saves nor wastes"

    parts = [_evidence(effect) for effect in (*gains, *losses)]
    parts += [f"no consistent difference in {listed(scattered, 'or')}"] if scattered else []
    parts += [f"no difference found in {listed(level, 'or')}"] if level else []
    for effect in untimed:
        doubts = (side.time_doubt for pair in contrast.pairs for side in pair)
        parts.append(
            f"{effect.measure.title} cannot be judged {listed(filter(None, doubts), 'or')}"
        )
    base = knobs.name({contrast.key: contrast.base})
    evidence = f"Against {base}, in {_pairs(contrast)}: {'; '.join(parts)}."
    subject = knobs.name({contrast.key: contrast.value})
    return Finding(subject, f"{verdict}.", evidence, bool(gains) and not unequal)


def _pairs(contrast: Contrast) -> str:
    """Pairs with one run in common all show that run's luck."""
    pairs = contrast.pairs
    shared = any(len(set(side)) == len(side[0].runs) == 1 for side in zip(*pairs, strict=True))
    return count(len(pairs), "pair") + (" that share one run" if shared and len(pairs) > 1 else "")


def _claims(effects: Sequence[Effect]) -> list[str]:
    """One clause for each verb. A condition at the end of a list would seem to hold for all."""
    goods: dict[str, list[str]] = {verb: [] for verb in _VERBS}
    for effect in sorted(effects, key=lambda effect: not effect.only_with):
        measure, condition = effect.measure, ""
        if effect.only_with:
            key, values = effect.only_with
            condition = f" (only with {listed((knobs.name({key: v}) for v in values), 'or')})"
        if measure.good == NUMERICAL_ERROR:
            verb = "raised" if effect.usual > 0 else "lowered"
        elif effect.verdict is Verdict.BETTER:
            verb = "saved" if measure.is_cost else "improved"
        else:
            verb = "cost"
        goods[verb].append(measure.good + condition)
    return [f"{verb} {listed(words)}" for verb, words in goods.items() if words]


def _evidence(effect: Effect) -> str:
    measure, sizes = effect.measure, sorted(abs(change) for change in effect.changes)
    direction = "higher" if effect.changes[0] > 0 else "lower"
    some = f" in {len(sizes)} of them" if len(sizes) < effect.pairs else ""
    return f"{measure.title} {measure.show_changes(sizes[0], sizes[-1])} {direction}{some}"
