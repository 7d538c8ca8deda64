"""What became of each setting and each failed run, and the table of settings as CSV."""

import csv
import io
from collections.abc import Iterator, Sequence

from grpo_frontier.lab.console.terminal import clean
from grpo_frontier.lab.report import knobs
from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.settings import Section, Setting
from grpo_frontier.lab.report.wording import capital, listed
from grpo_frontier.lab.runs.single import ending

_FORMULA_STARTS = tuple("=+-@＝＋－＠")
_UNFINISHED = {"running": "is still running.", "pruned": "was pruned, as its reward lagged."}


def outcome(analysis: Analysis, setting: Setting) -> str:
    trial = setting.trial
    if trial.status == "oom":
        return clean(f"Did not fit ({trial.phase})") if trial.phase else "Did not fit"
    if not setting.finished:
        return clean(capital(trial.status))
    if trial.broken:
        return clean(f"Fails on {listed(trial.broken)}")
    if len(analysis.section.feasible) == 1:
        return "Finished"
    said = [pick.title for pick in analysis.won_by(setting)]
    if setting in analysis.beaten:
        said.append(f"dominated by #{analysis.beaten[setting].number}")
    return capital(", ".join(said) or "not dominated")


def failures(section: Section) -> Iterator[tuple[str, str, str]]:
    """The name, the reason and the folder of each run that did not finish."""
    seeded = len({run.spec.seed for run in section.runs}) > 1
    for run in section.runs:
        if (end := run.result).status != "ok":
            values = knobs.values_of(run.spec)
            naming = {key: values[key] for key in section.keys if key in values}
            naming |= {"seed": run.spec.seed} if seeded else {}
            how = _UNFINISHED.get(end.status) or ending(end.status, end.phase, end.message)
            name = knobs.name(naming) if naming else section.settings[0].name
            yield name, clean(f"It {how}"), clean(run.path.resolve().name)


def as_csv(analyses: Sequence[Analysis]) -> str:
    """A row for each setting, with every metric of its summary, unrounded."""
    keys = list(dict.fromkeys(key for item in analyses for key in item.section.keys))
    measured = {name for item in analyses for s in item.section.settings for name in s.metrics}
    metrics = list(dict.fromkeys([*(n for a in analyses for n in a.measures), *sorted(measured)]))
    header = ["number", *keys, "status", "outcome", "seeds", *metrics]
    rows: list[list[knobs.Value]] = [[*header, "shared_device", "hardware", "command", "folders"]]
    for analysis in analyses:
        machine = analysis.section.machine
        for setting in analysis.section.settings:
            rows.append(
                [
                    setting.number,
                    *(setting.knobs.get(key) for key in keys),
                    setting.trial.status,
                    outcome(analysis, setting),
                    len(setting.seeds),
                    *(setting.metrics.get(name) for name in metrics),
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
