"""A single run under `preset=auto`: its first choice, and another whenever it runs out of memory.

A run that fails saves its last whole step, so repeating a step is only a resume with exact changes.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.config.inputs import fingerprints
from grpo_frontier.lab.config.overrides import keys_of, last_of_each
from grpo_frontier.lab.config.space import Point, as_overrides
from grpo_frontier.lab.console.outcome import Outcome
from grpo_frontier.lab.console.terminal import say
from grpo_frontier.lab.predict import auto
from grpo_frontier.lab.predict.client import Predictor
from grpo_frontier.lab.predict.command import spec_with
from grpo_frontier.lab.predict.remedies import Remedy
from grpo_frontier.lab.results.labels import RunLabel, name_from
from grpo_frontier.lab.runs.resume import Resumption, changes_of
from grpo_frontier.lab.runs.single import create, run_resumed, start
from grpo_frontier.records import RunFolder, RunResult
from grpo_frontier.spec import RunSpec
from grpo_frontier.spec.prediction import HOST_PEAK, CannotPredict


def start_as_chosen(overrides: Sequence[str]) -> Outcome:
    fingerprints(spec_with(overrides, {}))  # refuses a file that is missing
    say("Predicting the fastest exact settings that fit.")
    try:
        with Predictor() as predictor:
            chosen = auto.choose(predictor, partial(spec_with, overrides), overrides)
    except CannotPredict as part:
        raise BadInput(auto.NO_PREDICTION.format(part)) from None
    spec = spec_with(overrides, chosen.point)
    folder = create(spec, overrides, name_from(overrides))
    _record(folder, chosen)
    return start(folder, spec)


def until_it_fits(outcome: Outcome, overrides: Sequence[str]) -> Outcome:
    """`overrides` are those of this command, which may itself have been a resume."""
    while outcome.document.get("status") == "oom":
        result = RunResult.read(outcome.document["folder"])
        if not result.spec["train"]["auto_memory"] or result.spec["eval"]["only"]:
            break
        resumption = Resumption.check(Path(outcome.document["folder"]), Composer.open(), [])
        with resumption.claim:
            if (spec := _leaner(resumption, result, overrides)) is None:
                say("preset=auto has no exact change left that would help.", "bold red")
                break
            outcome = run_resumed(replace(resumption, spec=spec))
    return outcome


def _leaner(resumption: Resumption, result: RunResult, overrides: Sequence[str]) -> RunSpec | None:
    stored, given = resumption.spec, [*RunLabel.read(resumption.folder).overrides, *overrides]
    host_limit = 1024 * (stored.budget.host_gib or math.inf)
    if result.hardware.get("gpu") and result.summary.get(HOST_PEAK, 0) > host_limit:
        return None  # the levers would only move more there
    typed = keys_of(given)

    def spec_of(point: Point) -> RunSpec:
        changes = changes_of(stored, given, Composer.open(), as_overrides(point))
        return stored.with_values(
            {k: x for k, x in changes.items() if k in point or k not in typed}
        )

    say("\nPredicting leaner settings, with which to go on.")
    with Predictor() as predictor, suppress(CannotPredict):
        if chosen := auto.next_lever(predictor, spec_of, given, result.phase or ""):
            _record(resumption.folder, chosen)
            return spec_of(chosen.point)
    return None


def _record(folder: RunFolder, chosen: Remedy) -> None:
    """Each choice is a notice, and the effective settings have all that was changed so far."""
    say(message := auto.in_words(chosen), "bold")
    changes = [*folder.effective().get(auto.CHOSEN, "").split(), *as_overrides(chosen.point)]
    folder.emit("setup", effective={auto.CHOSEN: " ".join(last_of_each(changes))})
    folder.emit("notice", message=message)
