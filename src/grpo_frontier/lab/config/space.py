"""Hydra's sweep grammar as Optuna distributions."""

import json
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, cast

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.overrides import (
    KEYS,
    as_typed,
    in_grammar,
    last_of_each,
    parse,
    setting_of,
)
from grpo_frontier.spec import RECORD_KEYS, limits
from grpo_frontier.spec.redact import redact, with_references

Value = int | float | bool | str | None  # a str is an override's right-hand side, quotes and all
Point = dict[str, Value]
Distribution = CategoricalDistribution | IntDistribution | FloatDistribution


@dataclass(frozen=True)
class Dimension:
    key: str
    text: str  # as the user wrote it
    distribution: Distribution
    values: Sequence[Value] | None  # in the user's order; None for an interval of reals

    @property
    def is_group(self) -> bool:
        return setting_of(self.key) not in KEYS

    def landmarks(self) -> Sequence[Value]:
        """Every choice, or the two ends of a range."""
        if isinstance(self.distribution, CategoricalDistribution):
            return self.distribution.choices
        return [self.distribution.low, self.distribution.high]

    def draw(self, rng: random.Random) -> Value:
        if isinstance(self.distribution, CategoricalDistribution) or not self.distribution.log:
            if self.values is not None:
                return rng.choice(self.values)
            return rng.uniform(*cast(list[float], self.landmarks()))
        low, high = self.distribution.low, self.distribution.high
        value = min(max(math.exp(rng.uniform(math.log(low), math.log(high))), low), high)
        return round(value) if isinstance(self.distribution, IntDistribution) else value


def as_overrides(point: Point) -> list[str]:
    return [f"{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in point.items()]


def choice(key: str, values: Sequence[Value], text: str | None = None) -> Dimension:
    distinct = list(dict.fromkeys(values))
    written = text or ",".join(str(value) for value in distinct)
    return Dimension(key, written, CategoricalDistribution(distinct), distinct)


def split(overrides: Sequence[str], loader: ConfigLoader) -> tuple[list[str], list[Dimension]]:
    """The fixed overrides and the swept ones. Of two for the same key, the later holds."""
    last = last_of_each(overrides)
    fixed = [text for text in last if not parse(text).is_sweep_override()]
    swept = [in_grammar(with_references(text)) for text in last if text not in fixed]
    for text in swept:
        if redact(text) != text:  # Optuna stores every swept value as it is
            raise BadInput(
                f"{text} sweeps what looks like a token or a password. Put that in an environment "
                "variable, and write ${oc.env:NAME} in its place."
            )
    parsed = OverridesParser.create(config_loader=loader).parse_overrides(swept)
    return fixed, [_dimension(override) for override in parsed]


def grid_size(dimensions: Sequence[Dimension]) -> float:
    """How many combinations there are; infinite with an interval of reals."""
    sizes = [len(item.values) for item in dimensions if item.values]
    return math.prod(sizes) if len(sizes) == len(dimensions) else math.inf


def check_grid(dimensions: Sequence[Dimension]) -> None:
    for dimension in dimensions:
        if dimension.values is None:
            raise BadInput(
                f"A grid cannot cover {dimension.key}={dimension.text}. List the values, or "
                "search it with hydra.sweeper.sampler=tpe or random."
            )
    if (size := grid_size(dimensions)) > limits.GRID:
        raise BadInput(
            f"This grid has {size:,} combinations, and the limit is {limits.GRID:,}. "
            "Make it smaller, or search it with hydra.sweeper.sampler=tpe or random."
        )


def _dimension(override: Override) -> Dimension:
    key, text, sweep = override.key_or_group, override.get_value_string(), override.value()
    if key in RECORD_KEYS:
        raise BadInput(f"{key} cannot be swept.")
    try:
        if isinstance(sweep, IntervalSweep):
            return _interval(key, text, sweep)
        if isinstance(sweep, RangeSweep):
            return _range(key, text, sweep)
        return choice(key, list(override.sweep_iterator(_primitive)), text)  # type: ignore[arg-type]
    except (ValueError, ArithmeticError) as error:
        raise BadInput(f"{key}={text} is not a usable sweep: {str(error).rstrip('.')}.") from None


def _primitive(value: Any) -> Value:
    return value if value is None or isinstance(value, int | float) else as_typed(value)


def _interval(key: str, text: str, sweep: IntervalSweep) -> Dimension:
    assert sweep.start is not None
    assert sweep.end is not None
    log = "log" in sweep.tags
    if isinstance(sweep.start, int) or KEYS.get(key) is int:
        low, high = math.ceil(sweep.start), math.floor(sweep.end)
        return _whole_numbers(key, text, range(low, high + 1), log)
    return Dimension(key, text, FloatDistribution(sweep.start, sweep.end, log), None)


def _range(key: str, text: str, sweep: RangeSweep) -> Dimension:
    """As in Python, the end is left out."""
    steps = sweep.range()
    if isinstance(steps, range):
        return _whole_numbers(key, text, steps, "log" in sweep.tags)
    # In decimal, so that range(0, 0.4, 0.1) holds 0.3 and not 0.30000000000000004.
    start, stop, step = (Decimal(str(number)) for number in (sweep.start, sweep.stop, sweep.step))
    count = math.ceil((stop - start) / step)
    if count <= 0:
        raise ValueError("it holds no value")
    limits.check("the number of its values", count, limits.GRID, "Search an interval() instead.")
    return choice(key, [float(start + index * step) for index in range(count)], text)


def _whole_numbers(key: str, text: str, steps: range, log: bool) -> Dimension:
    if not steps:
        raise ValueError("it holds no value")
    low, high = sorted((steps[0], steps[-1]))
    limits.check("the size of its furthest value", max(high, -low), limits.WHOLE_NUMBER)
    return Dimension(key, text, IntDistribution(low, high, log, abs(steps.step)), steps)
