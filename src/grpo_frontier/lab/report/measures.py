"""The metrics that settings are compared by, and the one comparison that everything rests on."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum

from grpo_frontier.lab.console.terminal import clean, format_metric
from grpo_frontier.lab.report.noise import Noise
from grpo_frontier.lab.report.settings import Section, Setting
from grpo_frontier.lab.results import comparison
from grpo_frontier.lab.results.comparison import BASELINE, REWARD, Difference, Scores
from grpo_frontier.lab.results.intervals import Design
from grpo_frontier.records import metrics

MEMORY, HOST, TIME = "memory/peak_mib", "memory/host_peak_mib", "time/step_s"
GRADIENT_ERROR, ENTROPY_ERROR = "gradient/error", "entropy/error_mean"
QUANTISATION = "quantize/kl"


class Verdict(Enum):
    BETTER = "better"
    WORSE = "worse"
    UNKNOWN = "not known to differ"
    TOO_FEW = "too few seeds to tell"

    @property
    def side(self) -> int:
        return (self is Verdict.BETTER) - (self is Verdict.WORSE)


@dataclass(frozen=True, eq=False)
class Measure:
    name: str
    title: str
    noise: float | None  # a share of the metric; None where only seeds can tell
    floor: float = 0.0  # a difference this small is noise, however small the metric
    sign: int = -1  # 1 where more is better
    # Where only seeds can tell:
    scores: Mapping[Setting, Scores] = field(default_factory=dict)
    baselines: Mapping[Setting, Setting] = field(default_factory=dict)
    differences: Mapping[Setting, Difference] = field(default_factory=dict)

    def verdict(self, setting: Setting, other: Setting | None = None) -> Verdict:
        """How a setting compares with another, or else with its baseline."""
        base = self.baselines.get(setting)
        other = other or base or setting
        if self.noise is None:
            if not (base and base is self.baselines.get(other)):
                return Verdict.TOO_FEW
            found = self.differences[setting], self.differences[other]
            side = found[0].side(found[1])
            if not side and any(one.last.margin == math.inf for one in found):
                return Verdict.TOO_FEW
        elif self.can_compare(setting) and self.can_compare(other):
            mine, theirs = self.of(setting), self.of(other)
            limit = self.noise * min(abs(mine), abs(theirs)) + self.floor
            side = (round(mine - theirs, 12) > limit) - (round(theirs - mine, 12) > limit)
        else:
            side = 0
        return (Verdict.UNKNOWN, Verdict.BETTER, Verdict.WORSE)[self.sign * side]

    def merit(self, setting: Setting) -> float:
        """As measured, and so no verdict. More is better, and means are over the same seeds."""
        if base := self.baselines.get(setting):
            return round(self.sign * (self.of(base) + self.differences[setting].last.gap), 12)
        return self.sign * self.of(setting) if self.name in setting.metrics else -math.inf

    def of(self, setting: Setting) -> float:
        if self.name in setting.metrics:
            return setting.metrics[self.name]
        return statistics.fmean(self.scores[setting].last.values())  # a baseline that failed

    def show(self, setting: Setting) -> str:
        value, unit = self.of(setting), metrics.describe(self.name).unit
        text = f"< {self.floor:g}" if abs(value) < self.floor else format_metric(self.name, value)
        is_doubtful = self.name in setting.metrics and not self.can_compare(setting)
        return text + " nats" * (unit == "nats") + "*" * is_doubtful

    def can_compare(self, setting: Setting) -> bool:
        is_doubtful = setting.time_doubt and metrics.describe(self.name).quantity is metrics.TIME
        return self.name in setting.metrics and not is_doubtful


def measures_of(
    section: Section, objectives: Mapping[str, str], noise: Noise, design: Design
) -> dict[str, Measure]:
    """The usual metrics and the sweep's own, where some setting has them. What a reader would
    least like to lose comes first."""
    aims = {comparison.canonical(name): aim for name, aim in objectives.items()}
    titles = {REWARD: "held-out reward"} | {name: clean(name) for name in aims if name != REWARD}
    for name, title in (*metrics.ERRORS.items(), (TIME, "step time"), (HOST, "peak host memory")):
        titles.pop(name, None)
        titles[name] = title
    titles.pop(MEMORY, None)
    titles[MEMORY] = "peak GPU memory" if section.on_gpu else "peak memory"
    idle = {HOST: not section.on_gpu, REWARD: not any(s.can_learn for s in section.settings)}
    measures = {}
    for name, title in titles.items():
        if section.having(name) and (name in aims or not idle.get(name)):
            row = metrics.describe(name)
            quantity = metrics.ERROR if name in metrics.ERRORS else row.quantity
            rises = aims[name] != "minimize" if name in aims else row.better == "higher"
            measure = Measure(name, title, noise.of(quantity), quantity.floor, 1 if rises else -1)
            by_seeds = measure.noise is None
            measures[name] = _with_differences(measure, section, design) if by_seeds else measure
    return measures


def _with_differences(measure: Measure, section: Section, design: Design) -> Measure:
    """Settings that train as much and are scored alike share a baseline. One that failed is
    compared on the seeds that it finished, and no other takes the place of one that a sweep named.
    """
    alike, scores = defaultdict(list), {}
    for one in sorted(section.settings, key=lambda setting: setting.as_baseline):
        runs = [(run.spec.seed, run.result.summary) for run in one.finished_runs]
        if runs and all(measure.name in summary for _, summary in runs):
            scores[one] = Scores.of(measure.name, one.spec, runs, one.trial.steps)
        if one in scores or one.is_named_baseline:
            alike[one.scoring, section.trains and str(one.trial.work)].append(one)
    baselines = {
        one: base
        for base, *others in alike.values()
        for one in (base, *(other for other in others if other.finished))
        if base in scores and any(other.finished for other in others) and not section.lacks_baseline
    }
    differences = {
        one: BASELINE if one is base else comparison.difference(scores[one], scores[base], design)
        for one, base in baselines.items()
    }
    return replace(measure, scores=scores, baselines=baselines, differences=differences)
