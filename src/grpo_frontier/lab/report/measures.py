"""The metrics that settings are compared by, and when a difference is more than noise."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum

from grpo_frontier.lab.console.terminal import clean, format_metric
from grpo_frontier.lab.report.noise import Noise
from grpo_frontier.lab.report.settings import Section, Setting
from grpo_frontier.lab.results.comparison import REWARD, SAME_AS_REWARD, Estimate, Scores, compare
from grpo_frontier.records import metrics

MEMORY, HOST, TIME = "memory/peak_mib", "memory/host_peak_mib", "time/step_s"
GRADIENT_ERROR, ENTROPY_ERROR = "gradient/error", "entropy/error_mean"
ERRORS, NUMERICAL_ERROR = (GRADIENT_ERROR, ENTROPY_ERROR), "numerical error"
ROUNDING = metrics.ERROR.floor


class Verdict(Enum):
    BETTER = "better"
    WORSE = "worse"
    SAME = "same"  # within the noise
    UNKNOWN = "unknown"  # nothing says how large the noise is


@dataclass(frozen=True)
class Measure:
    name: str
    title: str
    good: str  # what is saved or lost: memory, time, numerical error, reward
    noise: float | None  # a share of the metric; None where only seeds can tell
    floor: float = 0.0  # a difference this small is noise, however small the metric
    sign: int = 1  # -1 where more is better
    unit: str = ""
    # Where only seeds can tell: each setting's estimate, and the baseline that it is against.
    estimates: Mapping[Setting, Estimate] = field(default_factory=dict, compare=False)
    baselines: Mapping[Setting, Setting] = field(default_factory=dict, compare=False)

    @property
    def is_cost(self) -> bool:
        """Memory or time: positive, and compared as a ratio."""
        return self.name in (MEMORY, HOST, TIME)

    @property
    def aim(self) -> str:
        return "minimize" if self.sign > 0 else "maximize"

    def of(self, setting: Setting) -> float:
        return setting.metrics[self.name]

    def cost(self, setting: Setting) -> float:
        return self.sign * setting.metrics[self.name]

    def show(self, setting: Setting) -> str:
        """With half the 95% interval, where only the seeds can tell the noise."""
        value, estimate = self.of(setting), self.estimates.get(setting)
        text = f"< {self.floor:g}" if abs(value) < self.floor else format_metric(self.name, value)
        margin = f" ± {estimate.margin:.2g}" if estimate and estimate.margin else ""
        text += "*" if self.is_timed_unfairly(setting) else ""
        return f"{text} nats{margin}" if self.unit == "nats" else text + margin

    def show_changes(self, *sizes: float) -> str:
        """One change, or the two ends of a range."""
        ends = dict.fromkeys(f"{size:.0%}" if self.is_cost else f"{size:.2g}" for size in sizes)
        return " to ".join(ends) + (" nats" if self.unit == "nats" else "")

    def change(self, setting: Setting, base: Setting) -> float:
        """A share for a cost, and otherwise a difference."""
        one, other = self.of(setting), self.of(base)
        return one / other - 1 if self.is_cost else one - other

    def is_timed_unfairly(self, setting: Setting) -> bool:
        return bool(setting.time_doubt) and metrics.describe(self.name).quantity is metrics.TIME

    def can_compare(self, setting: Setting) -> bool:
        return self.name in setting.metrics and not self.is_timed_unfairly(setting)

    def verdict(self, setting: Setting, base: Setting) -> Verdict:
        if not (self.can_compare(setting) and self.can_compare(base)):
            return Verdict.UNKNOWN
        gap = self.cost(setting) - self.cost(base)
        if self.noise is not None:
            limit = self.noise * min(abs(self.of(setting)), abs(self.of(base))) + self.floor
        elif self.baselines[setting] is self.baselines[base] and self.estimates[base].can_tell:
            mine, theirs = self.estimates[setting], self.estimates[base]
            gap = self.sign * (mine.gap - theirs.gap)  # a seed that ran twice counts once
            limit = max(mine.gap_margin, theirs.gap_margin)
        else:
            return Verdict.UNKNOWN
        if round(abs(gap), 12) <= limit:
            return Verdict.SAME
        return Verdict.BETTER if gap < 0 else Verdict.WORSE

    def against_baseline(self, setting: Setting) -> Verdict:
        return self.verdict(setting, self.baselines[setting])


def canonical(name: str) -> str:
    return REWARD if name == SAME_AS_REWARD else name


def measures_of(section: Section, objectives: Mapping[str, str], noise: Noise) -> list[Measure]:
    """The usual metrics and the sweep's own objectives, where some setting has them."""
    titles = {
        MEMORY: ("peak GPU memory" if section.on_gpu else "peak memory", "memory"),
        HOST: ("peak host memory", "host memory"),
        TIME: ("step time", "time"),
        REWARD: ("held-out reward", "reward"),
        GRADIENT_ERROR: ("gradient error", NUMERICAL_ERROR),
        ENTROPY_ERROR: ("entropy error", NUMERICAL_ERROR),
    }
    aims = {canonical(name): aim for name, aim in objectives.items()}
    idle = set() if section.on_gpu else {HOST}
    if not any(setting.can_learn for setting in section.settings):
        idle.add(REWARD)
    measures = []
    for name in dict.fromkeys([*(name for name in titles if name not in idle), *aims]):
        if not section.having(name):
            continue
        row = metrics.describe(name)
        own = clean(name), NUMERICAL_ERROR if row.quantity is metrics.ERROR else clean(name)
        rises = aims[name] != "minimize" if name in aims else row.better == "higher"
        limits = noise.of(row.quantity), row.quantity.floor
        measure = Measure(name, *titles.get(name, own), *limits, -1 if rises else 1, row.unit)
        measures.append(_estimated(measure, section) if measure.noise is None else measure)
    return measures


def _estimated(measure: Measure, section: Section) -> Measure:
    """The baseline is the first of a sweep's named settings. Otherwise it is exact if any setting
    is, and then the nearest to the defaults."""
    settings = section.having(measure.name)
    settings.sort(key=lambda s: (not s.runs[0].listed_first, bool(s.lossy), s.departures))
    scored_alike = defaultdict(list)
    for setting in settings:
        scored_alike[setting.scoring].append(setting)
    estimates: dict[Setting, Estimate] = {}
    baselines: dict[Setting, Setting] = {}
    for group in scored_alike.values():
        first, *others = (Scores.of(measure.name, s.results) for s in group)
        estimates |= zip(group, compare(first, others), strict=True)
        baselines |= dict.fromkeys(group, group[0])
    return replace(measure, estimates=estimates, baselines=baselines)
