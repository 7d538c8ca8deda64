"""`hydra.sweeper.tune`: finding a setting's best values, in runs that are never reported."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config import unused
from grpo_frontier.lab.config.overrides import KEYS, written
from grpo_frontier.lab.config.space import Point, as_overrides
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.results.labels import RunLabel
from grpo_frontier.lab.results.sweep import SweepRecord, Trial
from grpo_frontier.lab.sweep import ladder
from grpo_frontier.lab.sweep.ladder import Outcome
from grpo_frontier.lab.sweep.plan import Plan
from grpo_frontier.records import RunFolder, RunResult
from grpo_frontier.spec import RunSpec, flatten

SCORE = "reward/area"
_FIRST_SEED = 10_000  # apart from the usual ones, so that adding a seed repeats no tuning run
_NOT_NEEDED = {
    "task.eval_size": 0,
    "probe.every": 0,
    "train.save_model": False,
    "train.checkpoint_every": 0,
    "train.keep_checkpoint": False,
}


class Tuning:
    """One setting's walk along each tuned key's ladder in turn.

    Each step follows from the results before it. So a sweep that is continued takes the same steps
    again, and finds their runs finished.
    """

    def __init__(self, plan: Plan, point: Point) -> None:
        self._plan, self._point = plan, point
        self._spec = plan.spec(point)
        self._chosen: Point = {}
        self._at_edge: list[str] = []
        self._tried: list[dict[str, Any]] = []
        self._outcomes: list[Outcome] = []
        self._walk = self._values_to_run()
        self.values = next(self._walk, None)  # of the run to make now; None once all is chosen

    def overrides(self) -> list[str]:
        """Of the run to make now."""
        assert self.values is not None
        changes = _training_only(self._spec) | {"seed": _seed(self._plan)}
        return self._plan.overrides(self._point | self.values | changes)

    def started(self, trial: Trial, folder: RunFolder) -> Trial:
        self._tried = [entry for entry in self._tried if entry["status"] != "running"]
        self._tried.append(_entry(self.values, "running", [folder.path.name]))
        return self._noted_in(trial)

    def ended(self, trial: Trial, folder: RunFolder, result: RunResult, counts: bool) -> Trial:
        score = result.summary.get(SCORE) if result.status == "ok" else None
        self._tried[-1] |= {"status": result.status, "score": score}
        if counts:
            outcome = result.status if score is None else f"{SCORE} {score:.3f}"
            terminal.say(f"  {RunLabel.read(folder).name}: {outcome}")
            curve = [m["reward/mean"] for m in folder.curves().values() if "reward/mean" in m]
            self._outcomes.append(Outcome(result.status, score, ladder.standard_error(curve)))
            self.values = next(self._walk, None)
        return self._noted_in(trial)

    def _noted_in(self, trial: Trial) -> Trial:
        trial = replace(trial, tuning=[dict(entry) for entry in self._tried])
        if self.values is not None:
            return trial
        command = self._plan.command(self._point | self._chosen)
        return replace(trial, tuned=self._chosen, at_edge=self._at_edge, overrides=command)

    def _values_to_run(self) -> Iterator[Point]:
        """Each is resumed once its run's outcome is known."""
        keys = [key for key in self._plan.settings.tune if not _obstacle(key, self._spec)]
        flat = flatten(self._spec.to_dict())
        values = {key: flat[key] for key in keys}
        tried: dict[int, Outcome] = {}
        for key in keys:
            start = values[key]
            tried = {0: tried[ladder.best(tried)]} if tried else {}  # the last key's best run
            most = len(self._outcomes) + self._plan.settings.tune_runs
            while len(self._outcomes) < most and (rung := ladder.next_rung(tried)) is not None:
                candidate = values | {key: ladder.value_at(start, rung)}
                if candidate[key] > 0 and self._plan.key_if_valid(self._point | candidate):
                    yield candidate
                    tried[rung] = self._outcomes[-1]
                else:
                    tried[rung] = Outcome("invalid")
                    self._tried.append(_entry(candidate, "invalid", []))
            top = ladder.best(tried)
            values[key] = self._chosen[key] = ladder.value_at(start, top)
            if top in (min(tried), max(tried)):
                self._at_edge.append(key)


def check(plan: Plan) -> None:
    """Refuse a key that can be tuned in none of the settings, or that one of them starts at 0."""
    specs = plan.examples() if plan.settings.tune else []
    if any(spec.eval.only for spec in specs):
        raise BadInput(
            "hydra.sweeper.tune chooses by training reward, and eval.only=true does not train. "
            "Sweep the key instead."
        )
    for key in plan.settings.tune:
        refusal = f"hydra.sweeper.tune names {key}"
        if key not in KEYS:
            raise BadInput(f"{refusal}, which is not a key. {plan.composer.key_hint(key)}")
        if any(dimension.key == key for dimension in plan.dimensions):
            raise BadInput(f"{refusal}, which is also swept. Either sweep it or tune it.")
        if key == "seed" or key.startswith(("budget.", "probe.", "eval.")) or key in _NOT_NEEDED:
            raise BadInput(f"{refusal}, which is no setting of the training. Leave it out.")
        used = [spec for spec in specs if not unused.without_effect([f"{key}=1"], [spec])]
        for spec in used or specs[:1]:
            if obstacle := _obstacle(key, spec):
                raise BadInput(f"{refusal}, but {obstacle}")


def introduce(plan: Plan) -> None:
    if keys := plan.settings.tune:
        terminal.say(
            f"Each setting is first tuned for {SCORE}, on seed {_seed(plan)}, in at most "
            f"{plan.settings.tune_runs} runs for {' and as many for '.join(keys)}."
        )


def show(record: SweepRecord) -> None:
    """The values that the settings stand at, and which of them may not be the best."""
    trials = [trial for trial in record.trials if trial.tuned]
    if not trials:
        return
    terminal.say()
    rows = [
        [trial.name, *(_shown(trial.tuned.get(key)) for key in record.tune), _runs(trial)]
        for trial in trials
    ]
    terminal.table(["setting", *record.tune, "tuning runs"], rows, text_columns=1)
    for trial in trials:
        for caveat in _caveats(trial):
            terminal.note(caveat)


def _caveats(trial: Trial) -> list[str]:
    if all(entry["score"] is None for entry in trial.tuning):
        given = " ".join(as_overrides(trial.tuned))
        return [f"{trial.name}: no tuning run gave a {SCORE}, so it stays at {given}."]
    return [
        f"{trial.name}: the best {key}, {_shown(trial.tuned[key])}, is at the edge of what was "
        "tried, so a better one may lie beyond. Raise hydra.sweeper.tune_runs."
        for key in trial.at_edge
    ]


def _entry(values: Point | None, status: str, runs: list[str]) -> dict[str, Any]:
    return {"values": values, "status": status, "score": None, "runs": runs}


def _training_only(spec: RunSpec) -> dict[str, Any]:
    """The changes that spare a tuning run all but its training."""
    usual = {k: v for k, v in flatten(RunSpec().to_dict()).items() if k.startswith("eval.")}
    changes = usual | _NOT_NEEDED
    if not spec.task.reserves_held_out:  # it would train on them, and so choose by them
        del changes["task.eval_size"]
    flat = flatten(spec.to_dict())
    return {key: value for key, value in changes.items() if flat[key] != value}


def _seed(plan: Plan) -> int:
    """One that the sweep does not report."""
    swept = next((item.values or () for item in plan.dimensions if item.key == "seed"), ())
    taken = {*plan.seeds, plan.composer.values(plan.fixed)["seed"]}
    return next(n for n in itertools.count(_FIRST_SEED) if n not in taken and n not in swept)


def _obstacle(key: str, spec: RunSpec) -> str | None:
    """Why this run's value of the key cannot be tuned."""
    value = flatten(spec.to_dict())[key]
    if idle := unused.without_effect([written(key, value)], [spec]):
        return idle[0]
    if type(value) not in (int, float) or value <= 0:
        return (
            f"{written(key, value)} is not a positive number. Tuning multiplies and divides the "
            "value that a setting has, so give it one to start from, or sweep the key instead."
        )
    return None


def _runs(trial: Trial) -> str:
    return str(sum(len(entry["runs"]) for entry in trial.tuning))


def _shown(value: float | None) -> str:
    return "-" if value is None else f"{value:g}"
