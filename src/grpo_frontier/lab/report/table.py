"""The page's table of settings, and the two CSV files."""

import csv
import io
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from grpo_frontier.lab.console.terminal import clean, format_metric
from grpo_frontier.lab.report import answer, commands, hparams
from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.measures import MEMORY, TIME, Measure
from grpo_frontier.lab.report.settings import Setting
from grpo_frontier.lab.report.wording import capital, count, listed
from grpo_frontier.lab.results.comparison import CURVE, REWARD
from grpo_frontier.lab.results.trials import tightest_phase
from grpo_frontier.records.metrics import ERRORS

Row = dict[str, hparams.Value]
_FORMULA_STARTS = tuple("=+-@＝＋－＠")


@dataclass(frozen=True)
class Cell:
    lines: Sequence[str] = ()  # the first is the value, and the others remark on it
    number: float | None = None  # what it sorts by


def columns(analysis: Analysis) -> dict[str, list[Cell]]:
    """Those that follow a setting's name and outcome. One without any value is left out."""
    makers: dict[str, Callable[[Setting], Cell]] = {}
    makers["reward against the baseline"] = partial(_gap, analysis, analysis.reward)
    for measure in analysis.measures.values():
        if measure.name not in ERRORS:
            makers[measure.title] = partial(_measured, analysis, measure)
        if measure is not analysis.reward and measure.differences:
            makers[f"{measure.title} against the baseline"] = partial(_gap, analysis, measure)
    makers["error that it causes"] = partial(_errors, analysis)
    found = {title: [*map(make, analysis.section.settings)] for title, make in makers.items()}
    return {title: cells for title, cells in found.items() if any(cell.lines for cell in cells)}


def outcome(analysis: Analysis, setting: Setting) -> str:
    trial = setting.trial
    if trial.status == "oom":
        return clean(f"Did not fit ({trial.phase})") if trial.phase else "Did not fit"
    if not setting.finished:
        return clean(capital(trial.status))
    if trial.broken and not setting.is_offered:
        return clean(f"Fails on {listed(trial.broken)}")
    if setting.is_control:
        return "The baseline on other seeds"
    if not (winner := analysis.beaten.get(setting)):
        return answer.role(analysis, setting)
    if gains := analysis.gains(winner, setting):
        return f"Beaten by #{winner.number} in {listed(measure.title for measure in gains)}"
    return f"Not known to be better than #{winner.number}"


def _gap(analysis: Analysis, measure: Measure | None, setting: Setting) -> Cell:
    found = measure.differences.get(setting) if measure else None
    gap = found.last.gap if found else None
    return Cell(answer.against_baseline(analysis, measure, setting), gap)


def _errors(analysis: Analysis, setting: Setting) -> Cell:
    lines = ["; ".join(answer.errors(analysis, setting))]
    if setting.lossy and setting.finished:
        lines = [lines[0] or "only reward can show it", f"lossy by {hparams.name(setting.lossy)}"]
    return Cell(lines if lines[0] else [])


def _measured(analysis: Analysis, measure: Measure, setting: Setting) -> Cell:
    if measure.name not in setting.metrics:
        return Cell()
    lines, train = [measure.show(setting)], setting.spec.train
    if measure.name == MEMORY:
        lines.append(f"in {tightest_phase(setting.trial)}")
    elif measure.name == REWARD:
        lines.append(count(len(setting.seeds), "seed"))
        theirs = measure.scores[measure.baselines.get(setting, setting)].last
        if set(setting.seeds) < theirs.keys():  # its mean is not to be held against the baseline's
            same = statistics.fmean(theirs[seed] for seed in setting.seeds)
            lines.append(f"baseline on these: {format_metric(REWARD, same)}")
    elif measure.name == TIME and analysis.section.batches_differ:
        each = format_metric(TIME, measure.of(setting) / (train.prompts * train.group_size))
        lines.append(f"{each}{'*' * bool(setting.time_doubt)} a completion")
    return Cell(lines, measure.of(setting))


def settings_csv(analyses: Sequence[Analysis]) -> bytes:
    """A row for each setting, with every metric of its summary, unrounded."""
    settings = [(item, setting) for item in analyses for setting in item.section.settings]
    keys = [key for item, s in settings for key in (*item.section.keys, *s.tuned)]
    names = [name for item in analyses for name in item.measures]
    names += sorted({name for _, setting in settings for name in setting.metrics})
    keys, names = list(dict.fromkeys(keys)), list(dict.fromkeys(names))
    return _csv(
        {
            "number": setting.number,
            **{key: (setting.values | setting.tuned).get(key) for key in keys},
            "status": setting.trial.status,
            "outcome": outcome(analysis, setting),
            "seeds": len(setting.seeds),
            **{name: setting.metrics.get(name) for name in names},
            "shared_device": setting.trial.shared_device,
            "hardware": analysis.section.machine,
            "command": commands.again(setting),
            "folders": " ".join(run.path.resolve().name for run in setting.runs),
            "name": setting.name,
            "update": setting.exactness,
            "frontier": setting in analysis.frontier,
            "at_edge": " ".join(setting.at_edge),
            **_reward_columns(analysis.reward, setting),
        }
        for analysis, setting in settings
    )


def runs_csv(analyses: Sequence[Analysis]) -> bytes:
    """A row for each run, with all that its setting's intervals rest on."""
    names = (MEMORY, TIME, answer.START, REWARD, CURVE, "eval/reward_se", "eval/prompts")
    return _csv(
        {
            "number": setting.number,
            "name": setting.name,
            "seed": run.spec.seed,
            "status": run.result.status,
            **{name: run.result.summary.get(name) for name in names},
        }
        for analysis in analyses
        for setting in analysis.section.settings
        for run in setting.runs
    )


def _reward_columns(reward: Measure | None, setting: Setting) -> Row:
    row: Row = dict.fromkeys(["reward_baseline", "reward_difference", "reward_margin"])
    row |= dict.fromkeys(["curve_difference", "curve_margin", "reward_verdict", "reward_outliers"])
    if reward and (found := reward.differences.get(setting)):
        row["reward_baseline"] = (base := reward.baselines[setting]).number
        row["reward_verdict"] = None if setting is base else answer.finding(reward, setting)
        row["reward_outliers"] = len(found.outliers)
        for name, interval in ("reward", found.last), ("curve", found.curve):
            if interval:
                row[f"{name}_difference"] = interval.gap
                row[f"{name}_margin"] = interval.margin if 0 < interval.margin < math.inf else None
    return row


def _csv(rows: Iterable[Row]) -> bytes:
    text, rows = io.StringIO(), list(rows)
    # Text is always quoted, so that a spreadsheet that splits at semicolons cannot split it.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(_inert, cells) for cells in (rows[0], *(row.values() for row in rows)))
    return text.getvalue().encode("utf-8-sig")  # without the mark, Excel guesses a code page


def _inert(value: hparams.Value) -> hparams.Value:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str | bool):
        return value
    text = hparams.text(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
