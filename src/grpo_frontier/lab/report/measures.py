"""The metrics that settings are compared by, and the one comparison that everything rests on."""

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
QUANTISATION, MISMATCH = "quantize/kl", "rollout_is/k3_mean"
ERRORS = {
    GRADIENT_ERROR: "gradient error",
    ENTROPY_ERROR: "entropy error",
    QUANTISATION: "quantisation error",
    "update/error": "update error",
    MISMATCH: "sampling error",
}


class Verdict(Enum):
    BETTER = "better"
    WORSE = "worse"
    UNKNOWN = "not known to differ"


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
        other, side = other or self.baselines.get(setting, setting), 0
        if not (self.can_compare(setting) and self.can_compare(other)):
            return Verdict.UNKNOWN
        if self.noise is not None:
            mine, theirs = self.of(setting), self.of(other)
            limit = self.noise * min(abs(mine), abs(theirs)) + self.floor
            side = (round(mine - theirs, 12) > limit) - (round(theirs - mine, 12) > limit)
        elif self.baselines[setting] is self.baselines[other]:
            side = self.differences[setting].side(self.differences[other])
        return (Verdict.UNKNOWN, Verdict.BETTER, Verdict.WORSE)[self.sign * side]

    def may_be_worse(self, setting: Setting, other: Setting) -> bool:
        """Whether there is a reason to fear it, although no verdict says so: its metric was not
        measured, or it trails by more than the luck of the held-out prompts explains."""
        if self.name not in setting.metrics or self.name not in other.metrics:
            return self.name in other.metrics
        if self.noise is not None or self.verdict(setting, other) is Verdict.BETTER:
            return False
        if self.verdict(setting) is Verdict.WORSE and self.verdict(other) is not Verdict.WORSE:
            return True
        lead = self.differences[other].last.gap - self.differences[setting].last.gap
        return self.sign * lead > 2 * self.scores[other].prompt_error

    def of(self, setting: Setting) -> float:
        return setting.metrics[self.name]

    def show(self, setting: Setting) -> str:
        value, unit = self.of(setting), metrics.describe(self.name).unit
        text = f"< {self.floor:g}" if abs(value) < self.floor else format_metric(self.name, value)
        return text + " nats" * (unit == "nats") + "*" * (not self.can_compare(setting))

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
    for name, title in (*ERRORS.items(), (TIME, "step time"), (HOST, "peak host memory")):
        titles.pop(name, None)
        titles[name] = title
    titles.pop(MEMORY, None)
    titles[MEMORY] = "peak GPU memory" if section.on_gpu else "peak memory"
    idle = {HOST: not section.on_gpu, REWARD: not any(s.can_learn for s in section.settings)}
    measures = {}
    for name, title in titles.items():
        if section.having(name) and (name in aims or not idle.get(name)):
            row = metrics.describe(name)
            quantity = metrics.ERROR if name in ERRORS else row.quantity
            rises = aims[name] != "minimize" if name in aims else row.better == "higher"
            measure = Measure(name, title, noise.of(quantity), quantity.floor, 1 if rises else -1)
            by_seeds = measure.noise is None
            measures[name] = _with_differences(measure, section, design) if by_seeds else measure
    return measures


def _with_differences(measure: Measure, section: Section, design: Design) -> Measure:
    """Settings that are scored alike share a baseline."""
    scored_alike, scores = defaultdict(list), {}
    for setting in sorted(section.having(measure.name), key=lambda s: s.as_baseline):
        scored_alike[setting.scoring].append(setting)
        runs = [(run.spec.seed, run.result.summary) for run in setting.runs]
        scores[setting] = Scores.of(measure.name, setting.spec, runs)
    baselines = {setting: group[0] for group in scored_alike.values() for setting in group}
    differences = {
        one: BASELINE if one is base else comparison.difference(scores[one], scores[base], design)
        for one, base in baselines.items()
    }
    return replace(measure, scores=scores, baselines=baselines, differences=differences)
