"""`grpo-frontier predict`, and the same answer after a run has run out of memory."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config import unused
from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.config.inputs import fingerprints
from grpo_frontier.lab.config.overrides import last_of_each, parse
from grpo_frontier.lab.config.space import Point, as_overrides
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.console.outcome import Outcome
from grpo_frontier.lab.console.terminal import say
from grpo_frontier.lab.predict.client import Predictor
from grpo_frontier.lab.predict.remedies import Remedies, Remedy
from grpo_frontier.records.metrics import PHASES
from grpo_frontier.spec import RunSpec, sizing
from grpo_frontier.spec.cards import CONTEXT_GIB, find_card
from grpo_frontier.spec.prediction import HOST_PEAK, PEAK, CannotPredict, Prediction

NOT_CHECKED = "It has not been checked on a GPU. `make gpu-check` does that on yours."
_NOT_MODELLED_ON_GPU = (
    "The host's figures leave out CUDA's own libraries, which take 1 to 3 GiB there."
)


def predict(
    composer: Composer, words: Sequence[str], gpu: str | None, most_lossy: int | None
) -> Outcome:
    """Lists up to `most_lossy` lossy changes, or with None all. It exits 0, fitting or not."""
    overrides = _checked(composer, words, gpu)
    with Predictor(gpu) as predictor:
        try:
            remedies = _remedies(predictor, overrides)
        except CannotPredict as part:
            terminal.complain(f"There is no prediction, because it cannot model {part}.")
            return Outcome(1, {"predicted": True, "summary": {}, "not_modelled": [str(part)]})
        asked = remedies.asked
        _describe(Composer.open().spec(overrides), asked)
        found = [] if asked.fits else _offer_exact(remedies, overrides)
        if not asked.fits and most_lossy != 0:
            found += _offer_lossy(remedies, overrides, found, most_lossy)
            if most_lossy and any(remedy.is_lossy for remedy in found):
                say("Add --all for the other lossy choices.")
    return Outcome(0, _document(asked, found))


def explain_out_of_memory(overrides: Sequence[str]) -> None:
    """Name the largest part of a run that did not fit, and the changes with which it would."""
    say("Predicting what would fit. Ctrl-C skips this.")
    with suppress(KeyboardInterrupt), Predictor() as predictor:
        try:
            remedies = _remedies(predictor, overrides)
        except BadInput as error:
            say(f"There is no prediction: {error}")
            return
        except CannotPredict as part:
            say(f"There is no prediction, because it cannot model {part}.")
            return
        asked = remedies.asked
        if asked.gpu and asked.over == [HOST_PEAK]:
            host = _mib(asked.summary[HOST_PEAK])
            say(f"At its longest, this run is predicted to take {host} on the host.")
        else:
            peak, size = _mib(asked.summary[PEAK]), _mib(asked.parts[asked.largest_part])
            say(
                f"At its longest, this run is predicted to take {peak}. The largest part is the "
                f"{asked.largest_part}, at {size}."
            )
        if asked.fits:
            say("That should have fitted, so another program or a reward may hold the rest.")
        elif not _offer_exact(remedies, overrides):
            _offer_lossy(remedies, overrides, [], 1)


def _checked(composer: Composer, words: Sequence[str], gpu: str | None) -> list[str]:
    """The user's settings as overrides of the base config."""
    if gpu is not None:
        find_card(gpu)
    if any(parse(text).is_sweep_override() for text in words):
        raise BadInput("predict takes one value of each key. Run it once for each setting.")
    unused.note_given_in_vain(composer, words, is_sweep=False)
    if composer.is_sweep(words):
        terminal.note(f"{composer.name} is a sweep. Only the settings that it fixes are predicted.")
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
    overrides = composer.on_base(words)
    terminal.note(*unused.without_effect(overrides, [composer.spec(words)]))
    return overrides


def _remedies(predictor: Predictor, overrides: Sequence[str]) -> Remedies:
    composer = Composer.open()
    return Remedies(predictor, lambda point: composer.spec(_with(overrides, point)), overrides)


def _with(overrides: Sequence[str], point: Point) -> list[str]:
    return last_of_each([*overrides, *as_overrides(point)])


def _describe(spec: RunSpec, prediction: Prediction) -> None:
    effective, gpu = prediction.effective, prediction.gpu
    terminal.note(*prediction.notices)
    each = f" in each of {spec.train.processes} processes" if spec.train.processes > 1 else ""
    say(
        f"Predicted memory of {spec.model.name} on {f'the {gpu}' if gpu else 'this CPU'}{each}. "
        "Nothing was measured.",
        "bold",
    )
    say(
        f"It takes {effective['model.dtype']} weights, and {spec.train.prompts} × "
        f"{spec.train.group_size} completions of {spec.rollout.max_new_tokens:,} tokens on prompts "
        f"of {effective['task.longest_prompt']:,}, in micro-batches of up to "
        f"{prediction.summary['update/largest_micro_batch']:,.0f} tokens.\n"
    )
    if mib := effective.get("offload.pass_mib"):
        rows = sizing.slots(spec.train, spec.rollout)
        say(
            f"It keeps {effective['offload.resident_layers']} layers on the device, and fetches "
            f"{_mib(mib)} in each pass. While all {rows} sequences run, that is "
            f"{_mib(mib / rows)} for each token sampled.\n"
        )
    phases = [phase for phase in PHASES.values() if phase.peak in prediction.summary]
    terminal.table(
        ["phase", "GPU, reserved", "host"] if gpu else ["phase", "resident"],
        [
            [
                phase.name,
                _mib(prediction.summary[phase.peak]),
                *([_mib(prediction.host_by_phase[phase.name])] if gpu else []),
            ]
            for phase in phases
        ],
    )
    say()
    peak = prediction.summary[PEAK]
    parts = [[name, _mib(mib), f"{mib / peak:.0%}"] for name, mib in prediction.parts.items()]
    terminal.table([f"the peak, in {prediction.phase}", "size", "share"], parts)
    say()
    if gpu:
        say(f"{NOT_CHECKED}\n{_NOT_MODELLED_ON_GPU}\n")
    verdict = "It is predicted to fit." if prediction.fits else "It is predicted not to fit."
    say(verdict, "bold green" if prediction.fits else "bold red")
    for line in _against_limits(spec, prediction):
        say(f"  {line}")


def _against_limits(spec: RunSpec, prediction: Prediction) -> Iterator[str]:
    budgets = {
        PEAK: ("device_gib", spec.budget.device_gib),
        HOST_PEAK: ("host_gib", spec.budget.host_gib),
    }
    for name, most in prediction.limits.items():
        key, gib = budgets[name]
        if gib and 1024 * gib == most:
            limit = f"budget.{key}={gib:g} allows"
        elif prediction.gpu and name == PEAK:
            limit = f"this card leaves beside the {CONTEXT_GIB:g} GiB that CUDA may take"
        else:
            limit = "this machine has" + (" for each" if spec.train.processes > 1 else "")
        where = " on the host" if prediction.gpu and name == HOST_PEAK else ""
        yield f"It needs {_mib(prediction.summary[name])}{where}, of the {_mib(most)} that {limit}."
    if spec.budget.device_gib and not prediction.gpu:
        yield "That budget was held against a CPU's memory. For a GPU's answer, add --gpu NAME."


def _offer_exact(remedies: Remedies, overrides: Sequence[str]) -> list[Remedy]:
    if (exact := remedies.exact()) is None:
        say("\nNo exact change is predicted to make it fit.")
        return []
    say("\nThe fewest exact changes that were found, and are predicted to fit:")
    return [_said(exact, overrides)]


def _offer_lossy(
    remedies: Remedies, overrides: Sequence[str], exact: Sequence[Remedy], most: int | None
) -> list[Remedy]:
    """Each is said as soon as it is found. One that needs the exact change too gains nothing."""
    found: list[Remedy] = []
    useful = (
        remedy
        for remedy in remedies.lossy()
        if not any(other.point.items() <= remedy.point.items() for other in exact)
    )
    for remedy in itertools.islice(useful, most):
        if not found:
            say("\nPredicted to fit, but lossy, since it changes the update:")
        found.append(_said(remedy, overrides))
    if not (found or exact):
        say(
            "Nor is any lossy one. What is left is a smaller model, fewer tokens "
            "(rollout.max_new_tokens, task.max_prompt_tokens), or more memory."
        )
    return found


def _said(remedy: Remedy, overrides: Sequence[str]) -> Remedy:
    summary = remedy.prediction.summary
    host = f", and {_mib(summary[HOST_PEAK])} on the host" if remedy.prediction.gpu else ""
    say(f"  {' '.join(as_overrides(remedy.point))}: {_mib(summary[PEAK])}{host}")
    say(f"    {terminal.command('run', *_with(overrides, remedy.point))}")
    return remedy


def _document(prediction: Prediction, remedies: Sequence[Remedy]) -> dict[str, Any]:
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
                "lossy": remedy.is_lossy,
                "summary": remedy.prediction.summary,
            }
            for remedy in remedies
        ],
    }


def _mib(value: float) -> str:
    return terminal.format_metric(PEAK, value)
