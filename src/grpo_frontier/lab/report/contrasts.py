"""What one value of a key changed, from pairs of settings that differ in nothing else."""

import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from grpo_frontier.lab.report import knobs
from grpo_frontier.lab.report.knobs import Value
from grpo_frontier.lab.report.measures import Measure, Verdict
from grpo_frontier.lab.report.settings import Section, Setting

Pair = tuple[Setting, Setting]  # with the value, and with the base value
_MOST_VALUES = 12  # a key with more was drawn from an interval


@dataclass(frozen=True)
class Effect:
    measure: Measure
    verdict: Verdict
    changes: list[float]  # in the pairs that the verdict is about
    pairs: int  # that have the metric
    only_with: tuple[str, list[Value]] | None = None  # the key and values that those pairs share
    scattered: bool = False  # some pairs differ, in no pattern

    @property
    def usual(self) -> float:
        return statistics.median(self.changes)

    @property
    def size(self) -> float:
        return abs(self.usual)


@dataclass(frozen=True)
class Contrast:
    key: str
    value: Value
    base: Value
    pairs: list[Pair]
    effects: list[Effect]


def contrasts(section: Section, measures: Sequence[Measure]) -> list[Contrast]:
    found = []
    for key in section.keys:
        having = defaultdict(list)
        for setting in section.finished:
            if key in setting.knobs:
                having[setting.knobs[key]].append(setting)
        if not 1 < len(having) <= _MOST_VALUES:
            continue
        base = base_value(key, list(having))
        for value in having:
            if value != base and (pairs := list(_matched(key, having[value], having[base]))):
                effects = [e for measure in measures for e in _effects(measure, pairs, key)]
                found.append(Contrast(key, value, base, pairs, effects))
    return found


def base_value(key: str, values: Sequence[Value]) -> Value:
    """The default, if it was run, and otherwise the first that was."""
    default = knobs.defaults().get(key)
    return default if default in values else values[0]


def _matched(key: str, ones: list[Setting], others: list[Setting]) -> Iterator[Pair]:
    """A key that has an effect on only one side, as k on `topk` against `exact`, is no mismatch."""
    for mine, theirs in itertools.product(_by_keys(ones), _by_keys(others)):
        shared = [name for name in mine[0].knobs if name in theirs[0].knobs and name != key]
        partners = defaultdict(list)
        for other in theirs:
            partners[tuple(other.knobs[name] for name in shared)].append(other)
        for one in mine:
            yield from ((one, o) for o in partners[tuple(one.knobs[name] for name in shared)])


def _by_keys(settings: list[Setting]) -> list[list[Setting]]:
    groups = defaultdict(list)
    for setting in settings:
        groups[tuple(setting.knobs)].append(setting)
    return list(groups.values())


def _effects(measure: Measure, pairs: list[Pair], key: str) -> list[Effect]:
    """A difference counts if most pairs show it. Among many pairs, a few pass the noise by chance,
    so a minority counts only if one other key marks it out and it is twice the noise.
    """
    measured = [pair for pair in pairs if all(measure.name in side.metrics for side in pair)]
    if measure.noise is None:  # its intervals allow only for comparisons with the baseline
        measured = [pair for pair in measured if measure.baselines[pair[0]] in pair]
    verdicts = {pair: measure.verdict(*pair) for pair in measured}
    known = {pair: item for pair, item in verdicts.items() if item is not Verdict.UNKNOWN}
    if not known:
        changes = [measure.change(*pair) for pair in measured]
        return [Effect(measure, Verdict.UNKNOWN, changes, len(measured))] if measured else []
    effects = []
    for verdict, count in Counter(known.values()).most_common():
        if verdict is not Verdict.SAME:
            showing = [pair for pair in known if known[pair] is verdict]
            rest = [pair for pair in known if known[pair] is not verdict]
            changes = [measure.change(*pair) for pair in showing]
            effect = Effect(
                measure, verdict, changes, len(known), _what_sets_apart(showing, rest, key)
            )
            is_large = not measure.is_cost or effect.size > 2 * (measure.noise or 0)
            if 2 * count > len(known) or (effect.only_with and is_large):
                effects.append(effect)
    if effects:
        return effects
    changes = [measure.change(*pair) for pair in known]
    scattered = any(verdict is not Verdict.SAME for verdict in known.values())
    return [Effect(measure, Verdict.SAME, changes, len(known), scattered=scattered)]


def _what_sets_apart(
    showing: list[Pair], rest: list[Pair], key: str
) -> tuple[str, list[Value]] | None:
    if not rest:
        return None
    inside, outside = ([b.knobs | a.knobs for a, b in pairs] for pairs in (showing, rest))
    for other in inside[0]:
        if other != key and all(other in values for values in inside):
            with_it = list(dict.fromkeys(values[other] for values in inside))
            without = {values[other] for values in outside if other in values}
            if without and without.isdisjoint(with_it) and len(with_it) <= 3:
                return other, with_it
    return None
