"""`grpo-frontier predict`: one answer, or a table of several settings on several cards."""

import itertools
from collections.abc import Sequence
from typing import Any

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config import unused
from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.config.models import model_size
from grpo_frontier.lab.config.overrides import keys_of
from grpo_frontier.lab.config.space import Value, as_overrides, check_grid, split
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.console.outcome import Outcome
from grpo_frontier.lab.predict import command, largest, wording
from grpo_frontier.lab.predict.client import Predictor
from grpo_frontier.lab.predict.describe import basis
from grpo_frontier.spec.cards import find_card
from grpo_frontier.spec.prediction import HOST_PEAK, PEAK, CannotPredict, Prediction


def answer(
    composer: Composer, words: Sequence[str], gpu: str | None, key: str | None, lossy: int | None
) -> Outcome:
    """`key` is the one to make as large as fits. `lossy` is the most such changes to list."""
    cards: list[Any] = gpu.split(",") if gpu is not None else [None]
    for card in cards if gpu is not None else ():
        find_card(card)
    for text in words:
        composer.check(text)
    unused.check_overrides(composer, words, is_sweep=False)
    if composer.is_sweep(words):
        terminal.note(f"{composer.name} is a sweep. Only the settings that it fixes are predicted.")
    fixed, dimensions = split(words, composer.loader)
    check_grid(dimensions)
    lists = {dimension.key: dimension.values or () for dimension in dimensions}
    models = _by_size(composer, lists.pop(key, largest.MODELS)) if key == largest.MODEL else []
    if key in {*lists, *keys_of(fixed)}:
        raise BadInput(f"--max {key} chooses {key} itself. Leave that setting out.")
    rows = [
        as_overrides(dict(zip(lists, x, strict=True))) for x in itertools.product(*lists.values())
    ]
    settings = [command.checked(composer, [*fixed, *row], cards[0]) for row in rows]
    if models and any(text.startswith("model.name=") for text in settings[0]):
        raise BadInput("--max model chooses among the options of model=. Leave model.name out.")
    specs = [command.spec_with(overrides, {}) for overrides in settings]
    terminal.note(*unused.without_effect(settings[0], specs))
    is_table = len(rows) > 1 or len(cards) > 1
    if (is_table or key) and any(spec.train.auto_memory for spec in specs):
        raise BadInput("--max and a table choose the exact settings. Leave out preset=auto.")
    if is_table and lossy is None:
        raise BadInput("A table has only exact changes. Give --all one setting and one card.")
    if is_table:
        return _table(rows, settings, cards, key, models)
    with Predictor(cards[0]) as predictor:
        try:
            if key is None:
                return command.predict(predictor, settings[0], lossy)
            search = command.search_for(predictor, settings[0], key)
            command.say_largest(found := search.largest(models), settings[0], key)
            reaches = [] if lossy == 0 else list(search.lossy(found))
        except CannotPredict as part:
            terminal.complain(f"There is no prediction, because it cannot model {part}.")
            return Outcome(1, command.no_total(str(part)))
    command.say_reaches(reaches, found, key)
    return Outcome(0, command.largest_document(found, settings[0], key, reaches))


def _by_size(composer: Composer, models: Sequence[Value]) -> list[Value]:
    return sorted(
        models, key=lambda x: model_size(composer.draft([f"model={x}"]).model).parameters or 0
    )


def _table(
    rows: list[list[str]],
    settings: list[list[str]],
    cards: list[Any],
    key: str | None,
    models: Sequence[Value],
) -> Outcome:
    """It has only exact changes. A cell that cannot be predicted says so, and the others go on."""
    cells, documents, notes = [[" ".join(row)] for row in rows], [], dict[str, None]()
    for card in cards:
        with Predictor(card) as predictor:
            for row, overrides, line in zip(rows, settings, cells, strict=True):
                try:
                    text, document, prediction = _cell(predictor, overrides, key, models)
                except (BadInput, CannotPredict) as error:
                    text, document, prediction = "no answer", command.no_total(str(error)), None
                    notes[f"There is no answer for {' '.join(row) or card}: {error}"] = None
                if prediction:
                    notes |= dict.fromkeys([*prediction.notices, *basis(prediction).splitlines()])
                terminal.say(f"{' '.join([*row, card or ''])}: {text}", "dim")
                line.append(text)
                documents.append({"setting": row, "card": card} | document)
    terminal.say(
        f"\nPredicted: {f'the largest {key}' if key else 'the peak'}, and a step's time.", "bold"
    )
    terminal.table(["setting", *(card or "this machine" for card in cards)], cells, 1 + len(cards))
    terminal.say("\n".join(["", *notes]))
    code = int(any(line[1:].count("no answer") for line in cells))
    return Outcome(code, {"predicted": True, "table": documents})


def _cell(
    predictor: Predictor, overrides: list[str], key: str | None, models: Sequence[Value]
) -> tuple[str, dict[str, Any], Prediction | None]:
    if key:
        found = command.search_for(predictor, overrides, key).largest(models)
        document = command.largest_document(found, overrides, key)
        if found.remedy is None:
            return "nothing fits", document, None
        prediction = found.remedy.prediction
        return (
            f"{found.value}, {wording.duration(prediction)}{_host(prediction)}",
            document,
            prediction,
        )
    remedies = command.remedies_for(predictor, overrides)
    changes = [] if remedies.asked.fits else remedies.exact()
    shown = changes[0].prediction if changes else remedies.asked
    text = f"{wording.mib(shown.summary[PEAK])}, {wording.duration(shown)}{_host(shown)}"
    text += f" with {' '.join(as_overrides(changes[0].point))}" if changes else ""
    return text if shown.fits else "does not fit", command.document(remedies.asked, changes), shown


def _host(prediction: Prediction) -> str:
    """A named card's host has no limit, so offload may ask a great deal of it."""
    return f", host {prediction.summary[HOST_PEAK] / 1024:.0f} GiB" if prediction.gpu else ""
