"""What a sweep learns from predictions: the trials of a fit, and the settings not worth running."""

from collections.abc import Callable
from dataclasses import replace

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.space import Point
from grpo_frontier.lab.predict.client import Predictor
from grpo_frontier.lab.predict.remedies import Remedies
from grpo_frontier.lab.results.sweep import PREDICTED, Trial
from grpo_frontier.lab.sweep.fit import strategy
from grpo_frontier.lab.sweep.fit.trials import with_headroom
from grpo_frontier.lab.sweep.plan import Plan
from grpo_frontier.spec import RunSpec
from grpo_frontier.spec.cards import CONTEXT_GIB
from grpo_frontier.spec.levers import exact_levers
from grpo_frontier.spec.prediction import PEAK, CannotPredict, Prediction


class TrialPredictions:
    def __init__(self, plan: Plan, is_here: bool, note: Callable[[str], None]) -> None:
        """Where runs go to other machines, only `budget.device_gib` says what GPU they get."""
        self._plan, self._note = plan, note
        values = plan.composer.values(plan.fixed)
        gib = None if is_here or values["device"] == "cpu" else values["budget.device_gib"]
        self.predictor = Predictor(f"{gib + CONTEXT_GIB:f}GiB" if gib else None)
        self.remedies: Remedies | None = None  # of a fit, once it has begun

    def next_of_fit(self, settled: dict[str | None, Trial]) -> Point | None:
        plan = self._plan
        try:
            self.remedies = Remedies(self.predictor, self._for_fit, plan.fixed, plan.pinned)
            levers = exact_levers(self.remedies.levers, plan.pinned)
            reasoning = strategy.by_prediction(self.remedies, levers)
        except CannotPredict as part:
            self._note(f"fit cannot model {part}. It tries your settings, and then the leanest.")
            reasoning = strategy.without_prediction(plan.levers, plan.gpu_levers)
        try:
            return strategy.next_trial(reasoning, lambda point: settled.get(plan.key(point)))
        finally:
            self.predictor.close()

    def before_running(self, trial: Trial, point: Point) -> Trial:
        """The trial with its prediction, if it has one, and ended if it is to be skipped."""
        factor = self._plan.settings.skip_predicted
        if self.remedies and (prediction := self.remedies.at(point)):
            return replace(trial, predicted=prediction.summary)
        spec = self._plan.spec(point)
        if not (factor and (spec.budget.device_gib or spec.budget.host_gib)):
            return trial
        if (prediction := self._of(spec)) is None:
            return trial
        trial = replace(trial, predicted=prediction.summary)
        if prediction.load <= factor:
            return trial
        message = (
            f"It was not run. Its peak is predicted at {prediction.summary[PEAK]:,.0f} MiB, and "
            f"it would take {prediction.load:.2f} times its budget."
        )
        return replace(trial, status=PREDICTED, phase=prediction.phase, message=message)

    def _of(self, spec: RunSpec) -> Prediction | None:
        try:
            return self.predictor(spec)
        except CannotPredict as part:
            self._note(f"A setting is run unpredicted, as the predictor cannot model {part}.")
        except BadInput:  # the run will say so, and leave a record of it
            pass
        return None

    def _for_fit(self, point: Point) -> RunSpec:
        """On the real task, whose data and rewards take memory too."""
        spec = self._plan.composer.spec(self._plan.overrides(point))
        return spec.with_values(with_headroom(spec, self._plan.settings.headroom))
