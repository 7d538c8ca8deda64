"""The rules that name a setting: for a title, and for a range of memory. The page states them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from grpo_frontier.lab.report.measures import MEMORY, Measure, Verdict
from grpo_frontier.lab.report.settings import Setting
from grpo_frontier.lab.results.comparison import REWARD
from grpo_frontier.lab.results.frontier import beaten_by


@dataclass(frozen=True)
class Lead:
    """The best in one metric as measured, among settings that do the same work."""

    measure: Measure
    best: Setting
    close: list[Setting]  # those that it is not clearly ahead of. With any, it wins no title


def lead(settings: Sequence[Setting], measure: Measure) -> Lead | None:
    alternatives = sorted((s for s in settings if measure.name in s.metrics), key=measure.cost)
    if len(alternatives) < 2:
        return None
    best, *others = alternatives
    return Lead(measure, best, [s for s in others if measure.verdict(best, s) != Verdict.BETTER])


def beaten(settings: Sequence[Setting], objectives: Mapping[str, str]) -> dict[Setting, Setting]:
    """The sweep's own rule for the frontier, with each setting off it and one that beats it."""
    by_number = {setting.number: setting for setting in settings}
    found = beaten_by([setting.trial for setting in settings], objectives)
    return {by_number[loser]: by_number[winner] for loser, winner in found.items()}


def by_memory(settings: Sequence[Setting], measures: Mapping[str, Measure]) -> list[Setting]:
    """The setting to run from its own peak up to the next one's: the highest reward that fits.

    A lead that may be luck is no reason to leave an exact setting for a lossy or a larger one.
    """
    memory, reward = measures[MEMORY], measures[REWARD]

    def rank(setting: Setting) -> tuple[bool, bool, float]:
        verdict = reward.against_baseline(setting)
        safe = not setting.lossy and verdict is not Verdict.WORSE
        return verdict is Verdict.BETTER, safe and verdict is not Verdict.BETTER, reward.of(setting)

    def displaces(setting: Setting, last: Setting) -> bool:
        is_larger = memory.verdict(setting, last) is Verdict.WORSE
        needs_proof = is_larger and not (setting.lossy or last.lossy)
        is_proved = reward.verdict(setting, last) is Verdict.BETTER
        return rank(setting) > rank(last) and (is_proved or not needs_proof)

    rising: list[Setting] = []
    for setting in sorted(unbeaten(settings, measures), key=memory.of):
        if not rising or displaces(setting, rising[-1]):
            rising.append(setting)
    kept = rising[-1:]
    for setting in reversed(rising[:-1]):  # a range that is narrower than the noise is none
        if memory.verdict(setting, kept[0]) is Verdict.BETTER:
            kept.insert(0, setting)
    return kept


def unbeaten(settings: Sequence[Setting], measures: Mapping[str, Measure]) -> list[Setting]:
    """In all metrics together, where to be exact is one of them."""
    aims = {name: measure.aim for name, measure in measures.items()}
    lost = {s for s in beaten(settings, aims) if s.lossy}
    lost.update(beaten([setting for setting in settings if not setting.lossy], aims))
    return [setting for setting in settings if setting not in lost]
