"""The metrics that settings are compared by, and when a difference is more than noise."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from grpo_frontier import metrics
from grpo_frontier.lab.console.terminal import clean, format_metric
from grpo_frontier.lab.report.knobs import Value
from grpo_frontier.lab.report.noise import Noise
from grpo_frontier.lab.report.settings import Section, Setting
from grpo_frontier.lab.results.frontier import differ, interval

MEMORY, HOST, TIME = "memory/peak_mib", "memory/host_peak_mib", "time/step_s"
GRADIENT_ERROR, ENTROPY_ERROR, REWARD = "gradient/error", "entropy/error_mean", "reward/eval_after"
ERRORS, NUMERICAL_ERROR = (GRADIENT_ERROR, ENTROPY_ERROR), "numerical error"
ROUNDING = metrics.ERROR.floor
_ENOUGH_SEEDS = 3  # on two, a t-test would miss even a halving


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
    # Each (key, value) that made no consistent difference to it, and its usual ratio to the base.
    idle: Mapping[tuple[str, Value], float] = field(default_factory=dict, compare=False)

    @property
    def is_cost(self) -> bool:
        """Memory or time: positive, and compared as a ratio."""
        return self.name in (MEMORY, HOST, TIME)

    def of(self, setting: Setting) -> float:
        return setting.metrics[self.name]

    def cost(self, setting: Setting) -> float:
        return self.sign * setting.metrics[self.name]

    def show(self, setting: Setting) -> str:
        """With half the 95% interval, where only the seeds can tell the noise."""
        value, seeds = self.of(setting), list(setting.by_seed(self.name).values())
        text = f"< {self.floor:g}" if abs(value) < self.floor else format_metric(self.name, value)
        margin = f" ± {interval(seeds):.2g}" if self.noise is None and len(seeds) > 1 else ""
        return f"{text} nats{margin}" if self.unit == "nats" else text + margin

    def show_changes(self, *sizes: float) -> str:
        """One change, or the two ends of a range."""
        ends = dict.fromkeys(f"{size:.0%}" if self.is_cost else f"{size:.2g}" for size in sizes)
        return " to ".join(ends) + (" nats" if self.unit == "nats" else "")

    def change(self, setting: Setting, base: Setting) -> float:
        """A share for a cost, and otherwise a difference."""
        if self.noise is None and (gaps := self.gaps(setting, base)):
            return statistics.fmean(gaps)
        one, other = self.of(setting), self.of(base)
        return one / other - 1 if self.is_cost else one - other

    def gaps(self, setting: Setting, base: Setting) -> list[float]:
        """The difference on each seed that both ran."""
        mine, theirs = setting.by_seed(self.name), base.by_seed(self.name)
        return [mine[seed] - theirs[seed] for seed in sorted(mine.keys() & theirs.keys())]

    def is_timed_unfairly(self, setting: Setting) -> bool:
        return bool(setting.time_doubt) and metrics.describe(self.name).quantity is metrics.TIME

    def can_compare(self, setting: Setting) -> bool:
        return self.name in setting.metrics and not self.is_timed_unfairly(setting)

    def verdict(self, setting: Setting, base: Setting) -> Verdict:
        if self.is_timed_unfairly(setting) or self.is_timed_unfairly(base):
            return Verdict.UNKNOWN
        if self.noise is None:
            gaps = self.gaps(setting, base) if len(setting.seeds) > 1 else []
            if len(gaps) < 2:
                return Verdict.UNKNOWN
            real, gap = differ(gaps, [0.0] * len(gaps)), sum(gaps)
        else:
            one, other = self.of(setting), self.of(base)
            gap, noise = one - other, self.noise * min(abs(one), abs(other)) + self.floor
            real = abs(gap) > noise and abs(gap) > noise * self.leeway(setting, base)
            real = real and not (self.is_cost and self._seeds_disagree(setting, base))
        if not real:
            return Verdict.SAME
        return Verdict.BETTER if self.sign * gap < 0 else Verdict.WORSE

    def _seeds_disagree(self, setting: Setting, base: Setting) -> bool:
        """Several seeds show the noise as it was, which may be more than was assumed."""
        if min(len(setting.seeds), len(base.seeds)) < _ENOUGH_SEEDS:
            return False
        gaps = self.gaps(setting, base)
        return len(gaps) >= _ENOUGH_SEEDS and not differ(gaps, [0.0] * len(gaps))

    def in_noise_units(self, setting: Setting) -> float:
        """The cost on a scale where 1 is about the least difference that counts."""
        if not self.noise:
            return self.cost(setting) * 1e3
        size = abs(self.of(setting)) + self.floor / self.noise
        return self.sign * math.log(size or 1e-12) / math.log1p(self.noise)

    def leeway(self, one: Setting, other: Setting) -> int:
        """How many times the noise two settings must differ by. The luckiest of many like runs
        passes it once by chance. Runs are not alike if their small differences add up to it."""
        usual = 1.0
        for key, value in one.knobs.items():
            if (theirs := other.knobs.get(key, value)) != value:
                if not {(key, value), (key, theirs)} <= self.idle.keys():
                    return 1
                usual *= self.idle[key, value] / self.idle[key, theirs]
        return 2 if self.idle and max(usual, 1 / usual) <= 1 + (self.noise or 0) else 1


def measures_of(section: Section, objectives: Mapping[str, str], noise: Noise) -> list[Measure]:
    """The usual metrics and the sweep's own objectives, where some setting has them."""
    titles = {
        MEMORY: ("peak GPU memory" if section.on_gpu else "peak memory", "memory"),
        HOST: ("peak host memory", "host memory"),
        TIME: ("step time", "time"),
        GRADIENT_ERROR: ("gradient error", NUMERICAL_ERROR),
        ENTROPY_ERROR: ("entropy error", NUMERICAL_ERROR),
        REWARD: ("held-out reward", "reward"),
    }
    names = {name for setting in section.settings for name in setting.metrics}
    if not section.on_gpu:
        names.discard(HOST)
    if all(setting.spec.task.name == "synthetic" for setting in section.settings):
        names.discard(REWARD)  # that task's rewards are random numbers
    measures = []
    for name in (name for name in {**titles, **objectives} if name in names):
        row = metrics.describe(name)
        own = clean(name), NUMERICAL_ERROR if row.quantity is metrics.ERROR else clean(name)
        rises = row.better == "higher" if name in titles else objectives[name] != "minimize"
        limits = noise.of(row.quantity), row.quantity.floor
        measures.append(
            Measure(name, *titles.get(name, own), *limits, -1 if rises else 1, row.unit)
        )
    return measures
