"""What a sweep learns from predictions: the trials of a fit, and the settings not worth running."""

from collections.abc import Callable
from dataclasses import replace

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.space import Point
from grpo_frontier.lab.predict import auto
from grpo_frontier.lab.predict.client import Predictor
from grpo_frontier.lab.predict.remedies import Remedies
from grpo_frontier.lab.results.sweep import PREDICTED, Trial
from grpo_frontier.lab.sweep.fit import strategy
from grpo_frontier.lab.sweep.fit.plan import FitPlan
from grpo_frontier.lab.sweep.plan import Plan, Settled
from grpo_frontier.spec.cards import CONTEXT_GIB
from grpo_frontier.spec.prediction import PEAK, CannotPredict


class TrialPredictions:
    def __init__(self, plan: Plan, is_here: bool, note: Callable[[str], None]) -> None:
        """Where runs go to other machines, only `budget.device_gib` says what GPU they get."""
        self._plan, self._note = plan, note
        values = plan.composer.values(plan.fixed)
        gib = None if is_here or values["device"] == "cpu" else values["budget.device_gib"]
        self.predictor = Predictor(f"{gib + CONTEXT_GIB:f}GiB" if gib else None)
        self.remedies: Remedies | None = None  # of a fit, once it has begun

    def next_of_fit(self, plan: FitPlan, settled: Settled) -> Point | None:
        if len(settled) >= strategy.MOST_TRIALS:
            return None
        with self.predictor:  # it ends here, so that the trial can have its memory
            try:
                given = self.predictor, plan.predicted_spec, plan.fixed, plan.pinned
                self.remedies = Remedies(*given, may_speed_up=True)
                reasoning = strategy.by_prediction(self.remedies)
            except CannotPredict as part:
                self._note(f"fit cannot model {part}. It tries your settings, then the leanest.")
                reasoning = strategy.without_prediction(plan.levers)
            return strategy.next_trial(reasoning, lambda point: settled.get(plan.key(point)))

    def before_running(
        self, trial: Trial, point: Point, earlier: Callable[[], list[Trial]]
    ) -> Trial:
        """The trial with its prediction, if it has one, and ended if it is to be skipped."""
        if self.remedies:
            with self.predictor:
                found = self.remedies.at(point)
            return replace(trial, predicted=found.prediction.summary) if found else trial
        factor, spec = self._plan.settings.skip_predicted, self._plan.spec(point)
        if spec.train.auto_memory and not spec.eval.only:
            return self._with_auto(trial, point, earlier)
        if not (factor and (spec.budget.device_gib or spec.budget.host_gib)):
            return trial
        try:
            prediction = self.predictor(spec)
        except CannotPredict as part:
            self._note(f"A setting is run unpredicted, as the predictor cannot model {part}.")
            return trial
        except BadInput:  # the run will say so, and leave a record of it
            return trial
        trial = replace(trial, predicted=prediction.summary)
        if prediction.load <= factor:
            return trial
        message = (
            f"It was not run. Its peak is predicted at {prediction.summary[PEAK]:,.0f} MiB, and "
            f"it would take {prediction.load:.2f} times its budget."
        )
        return replace(trial, status=PREDICTED, phase=prediction.phase, message=message)

    def _with_auto(self, trial: Trial, point: Point, earlier: Callable[[], list[Trial]]) -> Trial:
        """A setting that was begun before keeps what was chosen for it, so that its runs resume."""
        plan = self._plan
        if begun := [old for old in earlier() if old.key == trial.key and old.chosen is not None]:
            chosen, predicted = begun[-1].chosen or {}, begun[-1].predicted
        else:
            try:
                with self.predictor:
                    spec_of = lambda more: plan.spec(point | more)  # noqa: E731
                    found = auto.choose(self.predictor, spec_of, plan.command(point))
            except auto.NothingFits as error:
                return replace(trial, status=PREDICTED, message=str(error))
            except BadInput as error:
                return replace(trial, status="crashed", message=str(error))
            except CannotPredict as part:
                return replace(trial, status="crashed", message=auto.NO_PREDICTION.format(part))
            self._note(f"For {trial.name}, {auto.in_words(found)}")
            chosen, predicted = found.point, found.prediction.summary
        return replace(
            trial, chosen=chosen, predicted=predicted, overrides=plan.command(point | chosen)
        )
