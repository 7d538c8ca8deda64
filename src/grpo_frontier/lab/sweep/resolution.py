"""`hydra.sweeper.resolution`: one more seed for each setting whose price is still undecided."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.report import hparams
from grpo_frontier.lab.results.comparison import REWARD, Difference, Scores, design_of, difference
from grpo_frontier.lab.results.intervals import Design, Interval
from grpo_frontier.lab.results.sweep import Trial
from grpo_frontier.lab.results.work import work_of
from grpo_frontier.lab.sweep.plan import Plan, current

Key = str | None


@dataclass(frozen=True)
class Rule:
    """It depends on the scores alone, so a sweep that is continued decides as it did before."""

    resolution: float
    design: Design
    baseline: Key
    controls: Collection[Key] = ()

    def seeds(self, scores: Mapping[Key, Scores], in_the_end: bool = False) -> dict[Key, int]:
        """The seeds that each setting is to have next; or in the end, if its spread stays as it is.

        The baseline keeps up with the setting that has most, and a control never gets ahead of it.
        """
        seeds = {key: len(own.last) for key, own in scores.items()}
        if (base := scores.get(self.baseline)) is None:
            return seeds
        for key, own in scores.items():
            if key != self.baseline and seeds[key] <= len(base.last):
                found = difference(own, base, self.design)
                last = min(self.design.looks[-1], math.inf if in_the_end else seeds[key] + 1)
                while seeds[key] < last and not found.is_settled(self.resolution):
                    seeds[key] += 1
                    found = self._with_seeds(found, seeds[key])
        most = max(count for key, count in seeds.items() if key not in self.controls)
        return {key: most if key == self.baseline else min(n, most) for key, n in seeds.items()}

    def _with_seeds(self, found: Difference, seeds: int) -> Difference:
        def narrowed(interval: Interval) -> Interval:
            margin = self.design.critical(seeds) * interval.deviation / math.sqrt(seeds)
            return Interval(interval.gap, margin, interval.deviation)

        return Difference(narrowed(found.last), found.curve and narrowed(found.curve))


class Resolution:
    """The rule, applied to a sweep's trials."""

    def __init__(self, plan: Plan) -> None:
        self._plan, settings = plan, plan.settings
        self._specs = {key: plan.spec(point) for key, point in plan.grid.items()}
        looks = range(len(plan.seeds), settings.max_seeds + 1)
        design = design_of([*self._specs.values()], plan.planned, settings.objectives, looks)
        controls = [key for key, point in plan.grid.items() if plan.is_control(point)]
        self._rule = Rule(settings.resolution or 0, design, plan.baseline, controls)

    def wanted(self, trials: Sequence[Trial], in_the_end: bool = False) -> dict[Key, int]:
        scores: dict[Key, Scores] = {
            key: Scores.of(REWARD, self._specs[key], trial.summaries, trial.steps)
            for key, trial in finished(trials).items()
            if key in self._specs and REWARD in trial.by_seed
        }
        first: dict[Key, int] = dict.fromkeys(self._specs, len(self._plan.seeds))
        return first | self._rule.seeds(scores, in_the_end)

    def runs_left(self, trials: Sequence[Trial]) -> tuple[int, int]:
        """Those that are likely, and the most that the budget allows. Neither counts tuning."""
        over = {t.key for t in current(trials) if t.status not in ("ok", "running", "interrupted")}
        done, wanted = finished(trials), self.wanted(trials, self._plan.baseline not in over)
        had = {key: len(done[key].runs) if key in done else 0 for key in wanted}
        left = [key for key in wanted if key not in over and wanted[key] > had[key]]
        most = self._plan.settings.max_seeds
        # A setting that has not run yet is taken to need what the others need on average.
        known = [wanted[key] for key in wanted if had[key]]
        usual = round(sum(known) / len(known)) if known else len(self._plan.seeds)
        likely = sum(wanted[key] - had[key] if had[key] else usual for key in left)
        growing = {*left, self._plan.baseline} if left else ()
        return likely, sum(most - had[key] for key in growing)


def finished(trials: Sequence[Trial]) -> dict[Key, Trial]:
    """Each setting's latest trial in which all seeds finished."""
    return {trial.key: trial for trial in trials if trial.status == "ok"}


def check(plan: Plan) -> None:
    specs = [plan.spec(point) for point in plan.grid.values()]
    works = [work_of(spec.to_dict()) for spec in specs]
    unequal = sorted({k for work in works for k in work if any(w.get(k) != work[k] for w in works)})
    obstacles = {
        "there is only one setting": len(specs) < 2,
        "task.eval_size=0 holds no prompt out": any(spec.task.eval_size == 0 for spec in specs),
        "eval.only=true does not train": any(spec.eval.only for spec in specs),
        "the settings differ in their held-out prompts or in how those are scored": (
            len({hparams.scoring(hparams.values_of(spec)) for spec in specs}) > 1
        ),
        "no setting can learn with train.lr=0 or task=synthetic": not any(
            map(hparams.can_learn, specs)
        ),
        f"the settings differ in {', '.join(unequal)}, and so do unequal work": bool(unequal),
        f"it starts with more than hydra.sweeper.max_seeds={plan.settings.max_seeds}": (
            len(plan.seeds) > plan.settings.max_seeds
        ),
    }
    if obstacle := next((text for text, holds in obstacles.items() if holds), None):
        raise BadInput(
            "hydra.sweeper.resolution adds seeds until each setting's held-out reward is known "
            f"against the baseline's, but {obstacle}."
        )
