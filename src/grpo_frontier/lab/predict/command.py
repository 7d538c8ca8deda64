"""The answer of `predict` for one setting, and the same after a run has run out of memory."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.config.inputs import fingerprints
from grpo_frontier.lab.config.overrides import last_of_each
from grpo_frontier.lab.config.space import Point, as_overrides
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.console.outcome import Outcome
from grpo_frontier.lab.console.terminal import say
from grpo_frontier.lab.predict import auto, vllm, wording
from grpo_frontier.lab.predict.client import Predictor
from grpo_frontier.lab.predict.describe import basis, describe
from grpo_frontier.lab.predict.largest import Largest, Reach, Search
from grpo_frontier.lab.predict.remedies import Remedies, Remedy
from grpo_frontier.lab.predict.wording import mib
from grpo_frontier.spec import RunSpec
from grpo_frontier.spec.prediction import HOST_PEAK, PEAK, CannotPredict, Prediction


def predict(predictor: Predictor, overrides: Sequence[str], most_lossy: int | None) -> Outcome:
    """Lists up to `most_lossy` lossy changes, or with None all. It exits 0, fitting or not."""
    if (spec := spec_with(overrides, {})).sampler.name == "vllm":
        least = vllm.least_peaks(predictor, spec)
        say("There is no total, since vLLM's working memory cannot be traced.", "bold")
        say("\n".join(vllm.in_words(least)))
        part = "vLLM's working memory"
        return Outcome(1, no_total(part) | {"at_least": least.parts_by_phase})
    if spec.train.auto_memory:
        try:
            chosen = auto.choose(predictor, partial(spec_with, overrides), overrides)
            say(f"{auto.in_words(chosen)}\n")
            overrides = _with(overrides, chosen.point)
        except auto.NothingFits as refusal:
            say(str(refusal))
            return Outcome(0, document(predictor(spec), []) | {"fits": False})
    remedies = remedies_for(predictor, overrides)
    asked = remedies.asked
    describe(spec_with(overrides, {}), asked)
    found = [] if asked.fits else _offer_exact(remedies, overrides)
    if not asked.fits and most_lossy != 0:
        found += _offer_lossy(remedies, overrides, found, most_lossy)
        if most_lossy and any(remedy.lossy for remedy in found):
            say("Add --all for the other lossy choices.")
    return Outcome(0, document(asked, found))


def say_largest(found: Largest, overrides: Sequence[str], key: str) -> None:
    if found.remedy is None:
        say(f"No value of {key} is predicted to fit, with any exact change.", "bold red")
    else:
        prediction, point = found.remedy.prediction, {key: found.value} | found.remedy.point
        terminal.note(*prediction.notices)
        where = f"the {prediction.gpu}" if prediction.gpu else "this CPU"
        say(f"{key}={found.value} is the most that is predicted to fit {where}.", "bold green")
        say(f"What limits it is {found.bound}. It takes {wording.cost(prediction)}:\n")
        say(f"  {terminal.command('run', *_with(overrides, point))}\n")
        say(basis(prediction))


def say_reaches(reaches: Sequence[Reach], found: Largest, key: str) -> None:
    if reaches:
        say("\nWhat each lossy choice would reach, from one prediction each:")
        rows = [
            [
                " ".join(as_overrides(recipe)),
                ", ".join(f"{name}={value}" for name, value in changes.items()),
                "no more" if reach == found.value else f"about {reach} or more",
            ]
            for recipe, changes, reach in reaches
        ]
        terminal.table(["add", "which sets", key], rows, text_columns=2)


def largest_document(
    found: Largest, overrides: Sequence[str], key: str, reaches: Sequence[Reach] = ()
) -> dict[str, Any]:
    point = {key: found.value} | found.remedy.point if found.remedy else None
    most = {
        "key": key,
        "value": found.value,
        "overrides": _with(overrides, point) if point else None,
        "bound": found.bound,
        "lossy": [{"overrides": as_overrides(x), "value": reach} for x, _, reach in reaches],
    }
    rest = document(found.remedy.prediction, []) if found.remedy else {"fits": False, "summary": {}}
    return {"predicted": True, **rest, "max": most}


def search_for(predictor: Predictor, overrides: Sequence[str], key: str) -> Search:
    return Search(predictor, partial(spec_with, overrides), overrides, key)


def no_total(part: str) -> dict[str, Any]:
    return {"predicted": True, "summary": {}, "not_modelled": [part]}


def explain_out_of_memory(overrides: Sequence[str]) -> None:
    """Name the largest part of a run that did not fit, and the changes with which it would."""
    say("Predicting what would fit. Ctrl-C skips this.")
    with suppress(KeyboardInterrupt), Predictor() as predictor:
        try:
            remedies = remedies_for(predictor, overrides)
        except BadInput as error:
            say(f"There is no prediction: {error}")
            return
        except CannotPredict as part:
            say(f"There is no prediction, because it cannot model {part}.")
            return
        asked = remedies.asked
        if asked.gpu and asked.over == [HOST_PEAK]:
            host = mib(asked.summary[HOST_PEAK])
            say(f"At its longest, this run is predicted to take {host} on the host.")
        else:
            peak, size = mib(asked.summary[PEAK]), mib(asked.parts[asked.largest_part])
            say(
                f"At its longest, this run is predicted to take {peak}. The largest part is the "
                f"{asked.largest_part}, at {size}."
            )
        if asked.fits:
            say("That should have fitted, so another program or a reward may hold the rest.")
        elif not _offer_exact(remedies, overrides):
            _offer_lossy(remedies, overrides, [], 1)


def checked(composer: Composer, words: Sequence[str], gpu: str | None) -> list[str]:
    """The user's settings as overrides of the base config."""
    spec = composer.spec(words)
    if spec.resume:
        raise BadInput(
            "resume= continues a run. Give predict the overrides that the run began with."
        )
    if gpu and spec.device == "cpu":
        raise BadInput(f"--gpu {gpu} and device=cpu contradict each other. Remove one of them.")
    fingerprints(spec)
    if gpu:  # it gets a GPU's defaults, whatever this machine has
        words = last_of_each([*words, "device=cuda"])
    return composer.on_base(words)


def remedies_for(predictor: Predictor, overrides: Sequence[str]) -> Remedies:
    return Remedies(predictor, partial(spec_with, overrides), overrides)


def spec_with(overrides: Sequence[str], point: Point) -> RunSpec:
    return Composer.open().spec(_with(overrides, point))


def _with(overrides: Sequence[str], point: Point) -> list[str]:
    return last_of_each([*overrides, *as_overrides(point)])


def _offer_exact(remedies: Remedies, overrides: Sequence[str]) -> list[Remedy]:
    if found := remedies.exact():
        say("\nExact changes that are predicted to fit, the fastest first:")
    else:
        say("\nNo exact change is predicted to make it fit.")
    return [_said(remedy, remedies.asked, overrides) for remedy in found]


def _offer_lossy(
    remedies: Remedies, overrides: Sequence[str], exact: Sequence[Remedy], most: int | None
) -> list[Remedy]:
    """Each is said as soon as it is found. One that needs an exact remedy too gains nothing."""
    found: list[Remedy] = []
    useful = (
        remedy
        for remedy in remedies.lossy()
        if not any(other.point.items() <= remedy.point.items() for other in exact)
    )
    for remedy in itertools.islice(useful, most):
        if not found:
            say("\nPredicted to fit, but lossy, since it changes the update:")
        found.append(_said(remedy, remedies.asked, overrides))
    if not (found or exact):
        say(wording.NOTHING_LOSSY)
    return found


def _said(remedy: Remedy, asked: Prediction, overrides: Sequence[str]) -> Remedy:
    say(f"  {wording.remedy(remedy, asked)}")
    say(f"    {terminal.command('run', *_with(overrides, remedy.point))}")
    return remedy


def document(prediction: Prediction, remedies: Sequence[Remedy]) -> dict[str, Any]:
    """What `--json` prints: the fields of `Prediction`, and those that are added here.

    `--max` adds `max` (see `largest_document`). With a comma list, `table` holds one document for
    each `setting` and `card`. Where there is no total, `summary` is empty and `not_modelled` says
    why. Under vLLM, `at_least` then has each phase's least parts.
    """
    on_gpu = {"checked_on_a_gpu": False, "not_modelled": ["CUDA's libraries in host memory"]}
    return {
        "predicted": True,
        **asdict(prediction),
        "parts": prediction.parts,
        "fits": prediction.fits,
        **(on_gpu if prediction.gpu else {"not_modelled": []}),
        "changes": [
            {
                "overrides": as_overrides(remedy.point),
                "lossy": bool(remedy.lossy),
                "lossy_settings": remedy.lossy,
                "summary": remedy.prediction.summary,
            }
            for remedy in remedies
        ],
    }
