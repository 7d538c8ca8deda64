"""Which settings to run, and which never to, because another is better and no worse."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

from grpo_frontier.lab.report.measures import ERRORS, HOST, MEMORY, REWARD, TIME, Measure, Verdict
from grpo_frontier.lab.report.settings import Section, Setting


@dataclass(frozen=True)
class Pick:
    title: str
    measures: list[Measure]  # that it is best in
    setting: Setting
    equals: int  # other settings within the noise of the best
    by_luck: bool  # one seed cannot show that it is really ahead


def picks(section: Section, measures: Sequence[Measure], beaten: Container[Setting]) -> list[Pick]:
    fastest = "fastest within budget" if section.budgets_mib() else "fastest"
    titles = {MEMORY: "leanest", TIME: fastest, REWARD: "highest reward"}
    titles |= dict.fromkeys(ERRORS, "lowest numerical error")
    questions: dict[str, list[Measure]] = {}
    for measure in measures:
        own = f"{'lowest' if measure.sign > 0 else 'highest'} {measure.title}"
        if measure.name != HOST:
            questions.setdefault(titles.get(measure.name, own), []).append(measure)
    feasible = section.feasible
    answers = (_pick(title, aims, feasible, measures, beaten) for title, aims in questions.items())
    return [pick for pick in answers if pick]


def dominated(settings: Sequence[Setting], measures: Sequence[Measure]) -> dict[Setting, Setting]:
    """Each dominated setting, and one that beats it and is not itself dominated.

    With noise, beating is not transitive and can go round in a circle. Taking the best overall
    first, and letting only survivors beat others, keeps the outcome consistent.
    """
    standing: list[Setting] = []
    beaten = {}
    for setting in sorted(settings, key=lambda item: _overall(item, measures)):
        if winner := next((s for s in standing if beats(s, setting, measures)), None):
            beaten[setting] = winner
        else:
            standing.append(setting)
    return beaten


def beats(one: Setting, other: Setting, measures: Sequence[Measure]) -> bool:
    """Whether it is clearly better in a metric and worse in none. What is unknown never helps."""
    better = False
    for measure in measures:
        known = (measure.name in one.metrics) + (measure.name in other.metrics)
        if known == 1:
            return False
        if known:
            verdict = measure.verdict(one, other)
            behind = verdict is Verdict.UNKNOWN and measure.cost(one) > measure.cost(other)
            if verdict is Verdict.WORSE or behind:
                return False
            better |= verdict is Verdict.BETTER
    return better


def _pick(
    title: str,
    aims: list[Measure],
    feasible: list[Setting],
    measures: Sequence[Measure],
    beaten: Container[Setting],
) -> Pick | None:
    """Of the settings within the noise of the best, the one that is best in everything else.

    Among those that are level throughout, the plainest wins, and not the luckiest.
    """
    equals = [s for s in feasible if any(aim.can_compare(s) for aim in aims)]
    if not equals:
        return None
    for aim in aims:
        equals = _level_with_the_best(equals, aim)
    # A sweep with one objective has already printed its answer, and the report agrees with it.
    # Where seeds judge the metric, that answer was that the equals do not differ.
    printed = [s for s in equals if any(run.best_in == aims[0].name for run in s.runs)]
    left = printed if printed and aims[0].noise is not None else equals
    left = [setting for setting in left if setting not in beaten] or left
    for measure in sorted(measures, key=lambda item: item.name not in ERRORS):
        if measure.noise is not None:
            left = _level_with_the_best(left, measure)
    best = min(left, key=lambda setting: (setting.departures, _overall(setting, measures)))
    by_luck = aims[0].noise is None and len(best.seeds) == 1
    return Pick(title, aims, best, len(equals) - 1, by_luck)


def _level_with_the_best(settings: list[Setting], measure: Measure) -> list[Setting]:
    rivals = [setting for setting in settings if measure.can_compare(setting)]
    if not rivals:
        return settings
    best = min(rivals, key=measure.cost)
    return [
        setting
        for setting in rivals
        if measure.of(setting) == measure.of(best) or measure.verdict(setting, best) is Verdict.SAME
    ]


def _overall(setting: Setting, measures: Sequence[Measure]) -> float:
    return sum(item.in_noise_units(setting) for item in measures if item.name in setting.metrics)
