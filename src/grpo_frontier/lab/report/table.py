"""The table of settings, for the page and as CSV, and the runs that failed."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass

from grpo_frontier.lab.console.terminal import clean
from grpo_frontier.lab.report import knobs
from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.measures import Measure
from grpo_frontier.lab.report.settings import Section, Setting
from grpo_frontier.lab.report.wording import capital, listed
from grpo_frontier.lab.runs.single import ending

_FORMULA_STARTS = tuple("=+-@＝＋－＠")
_UNFINISHED = {"running": "is still running.", "pruned": "was pruned, as its reward lagged."}


@dataclass(frozen=True)
class Cell:
    text: str
    number: float | None = None  # to sort by


@dataclass(frozen=True)
class Row:
    setting: Setting
    kind: str  # picked, standing or out
    knobs: list[Cell]
    figures: list[Cell]
    outcome: str


@dataclass(frozen=True)
class Table:
    keys: list[str]
    figure_titles: list[str]
    rows: list[Row]


@dataclass(frozen=True)
class Failure:
    name: str
    reason: str
    folder: str


def table(analysis: Analysis) -> Table:
    section, measures = analysis.section, analysis.measures.values()
    seeded = any(len(setting.seeds) > 1 for setting in section.settings)
    picked = {pick.setting for pick in analysis.picks}
    rows = []
    for setting in section.settings:
        out = setting in analysis.beaten or not setting.trial.feasible
        values = [_knob(setting, key) for key in section.keys]
        figures = [Cell(str(len(setting.seeds)), len(setting.seeds))] * seeded
        figures += [_figure(setting, measure) for measure in measures]
        kind = "picked" if setting in picked else "out" if out else "standing"
        rows.append(Row(setting, kind, values, figures, _outcome(analysis, setting)))
    titles = [*["seeds"] * seeded, *(measure.title for measure in measures)]
    return Table(section.keys, titles, rows)


def failures(section: Section) -> list[Failure]:
    seeded = len({run.spec.seed for run in section.runs}) > 1
    found = []
    for run in section.runs:
        if (result := run.result).status != "ok":
            values = knobs.values_of(run.spec)
            naming = {key: values[key] for key in section.keys if key in values}
            naming |= {"seed": run.spec.seed} if seeded else {}
            how = _UNFINISHED.get(result.status) or ending(
                result.status, result.phase, result.message
            )
            name = knobs.name(naming) if naming else section.settings[0].name
            found.append(Failure(name, clean(f"It {how}"), clean(run.path.resolve().name)))
    return found


def as_csv(analyses: Sequence[Analysis]) -> str:
    """A row for each setting, with every figure of its summary, unrounded."""
    keys = list(dict.fromkeys(key for item in analyses for key in item.section.keys))
    measured = {name for item in analyses for s in item.section.settings for name in s.figures}
    figures = list(dict.fromkeys([*(n for a in analyses for n in a.measures), *sorted(measured)]))
    header = ["number", *keys, "status", "outcome", "seeds", *figures]
    rows: list[list[knobs.Value]] = [[*header, "shared_device", "hardware", "command", "folders"]]
    for analysis in analyses:
        machine = analysis.section.machine
        for setting in analysis.section.settings:
            rows.append(
                [
                    setting.number,
                    *(setting.knobs.get(key) for key in keys),
                    setting.trial.status,
                    _outcome(analysis, setting),
                    len(setting.seeds),
                    *(setting.figures.get(name) for name in figures),
                    setting.trial.shared_device,
                    machine,
                    setting.command,
                    " ".join(run.path.resolve().name for run in setting.runs),
                ]
            )
    text = io.StringIO()
    # Text is always quoted, so that a spreadsheet that splits at semicolons cannot split it.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_inert, row) for row in rows)
    return text.getvalue()


def _inert(value: knobs.Value) -> knobs.Value:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str | bool):
        return value
    text = knobs.text(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def _outcome(analysis: Analysis, setting: Setting) -> str:
    trial = setting.trial
    if trial.status == "oom":
        return clean("Did not fit" + f" ({trial.phase})" * bool(trial.phase))
    if not setting.finished:
        return clean(capital(trial.status))
    if trial.broken:
        return clean(f"Fails on {listed(trial.broken)}")
    if len(analysis.section.feasible) == 1:
        return "Finished"
    said = [pick.title for pick in analysis.picks if pick.setting is setting]
    if setting in analysis.beaten:
        said.append(f"dominated by #{analysis.beaten[setting].number}")
    return capital(", ".join(said) or "not dominated")


def _knob(setting: Setting, key: str) -> Cell:
    if key not in setting.knobs:
        return Cell("")
    value = setting.knobs[key]
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return Cell(knobs.text(value), float(value or 0) if is_number else None)


def _figure(setting: Setting, measure: Measure) -> Cell:
    if measure.name not in setting.figures:
        return Cell("")
    text = measure.show(measure.of(setting)) + "*" * measure.is_timed_unfairly(setting)
    if measure.noise is None and (spread := measure.spread(setting)) is not None:
        text += f" ± {spread:.2g}"
    return Cell(text, measure.of(setting))
