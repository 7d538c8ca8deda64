"""Runs that differ only in their seed as one setting, and settings by the hardware they ran on."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from grpo_frontier.lab.console.terminal import clean
from grpo_frontier.lab.report import hparams
from grpo_frontier.lab.report.hparams import HParams, Value
from grpo_frontier.lab.report.sources import Run
from grpo_frontier.lab.results.sweep import MEASURED, NOT_EXACT, Trial
from grpo_frontier.lab.results.trials import by_hardware, judged
from grpo_frontier.lab.results.work import NEWER_KEYS, WORK_KEYS
from grpo_frontier.spec import RunSpec, levers

SHARED, UNCAPTURED = "on a shared device", "without a captured graph"
_DATA = "task.data_hash"
_LONGEST_BRIEF = 40
_ONLY_MEASURING = ("probe.", "budget.", "eval.", "train.checkpoint_", "train.save_model")


@dataclass(frozen=True, eq=False)
class Setting:
    values: HParams  # of every key that has an effect
    varied: HParams  # of those that vary
    name: str
    label: str
    runs: list[Run]  # those that count: all that finished, and then the one that failed, if any
    trial: Trial  # their outcome, judged as a sweep judges it

    @property
    def number(self) -> int:
        return self.trial.number

    @property
    def numbered(self) -> str:
        return f"#{self.number} {self.label}"

    @property
    def briefly(self) -> str:
        """For a sentence or a point. The table has a name that is too long for those."""
        return self.numbered if len(self.label) <= _LONGEST_BRIEF else f"#{self.number}"

    @property
    def spec(self) -> RunSpec:
        return self.runs[0].spec

    @property
    def finished(self) -> bool:
        return self.trial.status == "ok"

    @property
    def is_offered(self) -> bool:
        """It fits, but it is lossy, and `fit` chooses no such setting."""
        return self.finished and self.trial.broken == [NOT_EXACT]

    @cached_property
    def metrics(self) -> dict[str, float]:
        """Means over its runs. A run that stopped early gives none, as they would mislead."""
        return self.trial.summary if self.finished else {}

    @cached_property
    def seeds(self) -> list[int]:
        return sorted({run.spec.seed for run in self.runs})

    @cached_property
    def time_doubt(self) -> str | None:
        """Why its times do not compare with the others'. Where graph settings vary, a run that
        captured nothing has their padding and none of their gain, so any lead of its is noise."""
        if self.trial.shared_device:
            return SHARED
        varies = any(key.partition(".")[0] == "cuda_graph" for key in self.varied)
        planned, captured = (self.metrics.get(f"cuda_graph/{n}") for n in ("planned", "captured"))
        return UNCAPTURED if varies and planned and not captured else None

    @cached_property
    def lossy(self) -> dict[str, Any]:
        return self.spec.lossy()

    @cached_property
    def training(self) -> dict[str, Any]:
        """The values that can change what it learns. Where these agree, only luck differs."""
        entropy = () if self.spec.algo.trains_on_entropy else ("entropy",)
        idle = (*levers.exact_keys(self.spec), *_ONLY_MEASURING, *entropy)
        values = (self.values | self.tuned).items()
        return {k: v for k, v in values if k == "head.k" or not k.startswith(idle)} | self.lossy

    @property
    def exactness(self) -> str:
        return "lossy" if self.lossy else "exact"

    @property
    def can_learn(self) -> bool:
        return hparams.can_learn(self.spec)

    @cached_property
    def finished_runs(self) -> list[Run]:
        return [run for run in self.runs if run.result.status == "ok"]

    @cached_property
    def scoring(self) -> tuple[Value, ...]:
        return hparams.scoring(self.values)

    @property
    def tuned(self) -> HParams:
        return _tuned(self.runs[0])

    @property
    def at_edge(self) -> list[str]:
        return self.runs[0].trial.at_edge if self.runs[0].trial else []

    @property
    def is_control(self) -> bool:
        return self.runs[0].is_control

    @property
    def is_choice_of_fit(self) -> bool:
        return any(run.is_fit and run.trial and run.trial.frontier for run in self.runs)

    @property
    def resolution(self) -> float:
        """The margin that its sweep set out to reach."""
        asked = (run.sweep.resolution for run in self.runs if run.sweep)
        return min(filter(None, asked), default=math.inf)

    @property
    def is_named_baseline(self) -> bool:
        return any(run.is_named_baseline for run in self.runs)

    @property
    def as_baseline(self) -> tuple[int, ...]:
        is_first = any(run.is_listed_first for run in self.runs)
        rank = hparams.as_baseline(self.spec, is_first)
        return not self.is_named_baseline, self.is_control, *rank

    def exceeds(self, metric: str, value: float) -> bool:
        return self.metrics.get(metric, value) > value


@dataclass(frozen=True)
class Section:
    """Settings that ran on like hardware, and so can be compared."""

    hardware: dict[str, Any]
    keys: list[str]  # those that vary
    settings: list[Setting]
    runs: list[Run]  # with those that count for no setting
    is_fit: bool  # all its runs are the trials of one `fit`

    @property
    def on_gpu(self) -> bool:
        return str(self.hardware.get("device")).startswith("cuda")

    @property
    def trains(self) -> bool:
        """A report holds either training runs or evaluations."""
        return not self.runs[0].spec.eval.only

    @cached_property
    def lacks_baseline(self) -> bool:
        """Whether a sweep has named one, of which no run is here."""
        is_named = any(run.sweep and run.sweep.baseline for run in self.runs)
        return is_named and not any(run.is_named_baseline for run in self.runs)

    @cached_property
    def finished(self) -> list[Setting]:
        return [setting for setting in self.settings if setting.finished]

    @cached_property
    def feasible(self) -> list[Setting]:
        return [setting for setting in self.settings if setting.trial.feasible]

    @cached_property
    def offered(self) -> list[Setting]:
        return [setting for setting in self.settings if setting.is_offered]

    @property
    def machine(self) -> str:
        if not self.hardware:
            return "unrecorded hardware"
        if self.on_gpu:
            return clean(str(self.hardware.get("gpu") or "a GPU"))
        cores = self.hardware.get("cores")
        counted = f", {cores} {'core' if cores == 1 else 'cores'}" if cores else ""
        return clean(f"{self.hardware.get('cpu') or 'a CPU'}{counted}, no GPU")

    @property
    def workload(self) -> str:
        """The model and the task, where all settings share them."""
        specs = [setting.spec for setting in self.settings]
        models = {(hparams.model(spec.model.name), spec.model.init) for spec in specs}
        tasks = {spec.task.name for spec in specs}
        model, init = min(models)
        model += " (random weights)" if init == "random" else ""
        task = f"the {min(tasks)} task" if len(tasks) == 1 else f"{len(tasks)} tasks"
        return clean(f"{model if len(models) == 1 else f'{len(models)} models'} on {task}")

    @property
    def versions(self) -> dict[str, list[str]]:
        seen = defaultdict(set)
        for run in self.runs:
            for name, version in run.result.versions.items():
                seen[clean(name)].add(clean(version))
        return {name: sorted(values) for name, values in seen.items()}

    @cached_property
    def work_keys(self) -> list[str]:
        """The keys in which the settings do unequal work."""
        return [k for k in WORK_KEYS if len({s.trial.work.get(k) for s in self.feasible}) > 1]

    @property
    def batches_differ(self) -> bool:
        return not {"train.prompts", "train.group_size"}.isdisjoint(self.work_keys)

    def work_of(self, setting: Setting) -> str:
        """What sets its work apart; nothing where all do the same."""
        work = {key: setting.trial.work.get(key, NEWER_KEYS.get(key)) for key in self.work_keys}
        return hparams.name(work) if work else ""

    def having(self, *metrics: str) -> list[Setting]:
        return [s for s in self.settings if all(name in s.metrics for name in metrics)]

    def budgets_mib(self) -> list[float]:
        """The limits on a peak. On a CPU, the host is the device, and the lower budget holds."""
        budgets = {run.budget for run in self.runs}
        given = ([x.device_gib] if self.on_gpu else [x.device_gib, x.host_gib] for x in budgets)
        return sorted({1024 * min(filter(None, gibs)) for gibs in given if any(gibs)})


def sections(runs: Sequence[Run]) -> list[Section]:
    """The settings of one sweep have the numbers of their folders. Others are counted from 1."""
    kinds = [
        (hardware, alike, _alike_but_for_the_seed(alike))
        for hardware, alike in by_hardware(runs, lambda run: run.result.hardware)
    ]
    firsts = [members[0].path for _, _, groups in kinds for _, members in groups]
    own = [int(found[1]) for path in firsts if (found := re.match(r"(\d{3,5})-", path.name))]
    is_one_sweep = len({path.parent for path in firsts}) == 1 and len(set(own)) == len(firsts)
    numbers = iter(own) if is_one_sweep else itertools.count(1)
    return [_section(*kind, numbers) for kind in kinds]


def _section(
    hardware: dict[str, Any],
    runs: list[Run],
    groups: list[tuple[HParams, list[Run]]],
    numbers: Iterator[int],
) -> Section:
    typed = {word.partition("=")[0].lstrip("+") for run in runs for word in run.overrides}
    # A tuned value follows from the setting, and is no part of it.
    chosen = [
        {k: v for k, v in values.items() if k not in _tuned(own[0])} for values, own in groups
    ]
    keys = hparams.varying(chosen, typed | {_DATA})
    given = [_given_name(members[0]) for _, members in groups]
    has_names = all(given) and len(set(given)) == len(given)
    is_one_fit = all(run.is_fit and run.path.parent == runs[0].path.parent for run in runs)
    settings = []
    for values, (_, members), name in zip(chosen, groups, given, strict=True):
        counted = _counted(members)
        constraints = list(dict.fromkeys(item for run in counted for item in run.constraints))
        stored, sweep = counted[0].trial, counted[0].sweep
        results, aims = [run.result for run in counted], sweep.objectives if sweep else {}
        trial = judged(Trial(next(numbers)), results, aims, constraints)
        if trial.feasible and stored and NOT_EXACT in stored.broken:
            trial = replace(trial, broken=[NOT_EXACT])
        shown = {key: values[key] for key in keys if key in values}
        lossy = (key.removesuffix(".name") for key in counted[0].spec.lossy())
        naming = shown or {
            k: values[k] for k in (*lossy, "head", "entropy", "offload") if k in values
        }
        if is_one_fit and stored:  # as the fit named it: a preset alone varies many keys
            naming = stored.point
        names = (name, name) if has_names else (hparams.name(naming), hparams.label(naming))
        settings.append(Setting(values, shown, *names, counted, trial))
    return Section(hardware, keys, settings, runs, is_one_fit)


def _tuned(run: Run) -> HParams:
    return run.trial.tuned if run.trial else {}


def _given_name(run: Run) -> str:
    is_named = run.trial and run.trial.setting
    return clean(re.sub(r" seed=\d+", "", str(run.trial.name))) if run.trial and is_named else ""


def _alike_but_for_the_seed(runs: list[Run]) -> list[tuple[HParams, list[Run]]]:
    by_values = defaultdict(list)
    for run in runs:
        by_values[tuple(hparams.values_of(run.spec).items()), run.is_control].append(run)
    groups = []
    for (values, _), members in by_values.items():
        data = [str(run.result.effective.get(_DATA, "")) for run in members]
        if len(set(filter(None, data))) < 2:
            groups.append((dict(values), members))
            continue
        for digest in dict.fromkeys(data):  # the data was edited between the runs
            same = [run for run, own in zip(members, data, strict=True) if own == digest]
            groups.append(({**dict(values), _DATA: digest}, same))
    return groups


def _counted(runs: list[Run]) -> list[Run]:
    """A seed that failed counts against its setting, unless it only crashed and has since finished.
    A single run that is under way, or was stopped, has not failed."""
    # A sweep copies the runs that it takes over from another, and those count once.
    finished = (run for run in runs if run.result.status == "ok")
    once = {(r.spec.seed, str(r.result.summary)) if r.trial else r.path: r for r in finished}
    seeds = {run.spec.seed for run in once.values()}
    failed = [run for run in runs if run.result.status != "ok"]
    stopped = [run for run in failed if run.result.status in MEASURED]
    unmade = [run for run in failed if run.spec.seed not in seeds]
    lost = [run for run in unmade if run.trial or run.result.status == "crashed" or not once]
    return [*once.values(), *(stopped or lost)[-1:]]
