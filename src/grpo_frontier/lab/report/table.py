"""What became of each setting and each failed run, and the table of settings as CSV."""

import csv
import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from grpo_frontier.lab.console.terminal import clean, format_metric
from grpo_frontier.lab.report import commands, knobs, summary
from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.measures import TIME, Measure
from grpo_frontier.lab.report.settings import Section, Setting
from grpo_frontier.lab.report.wording import capital, certainty, gap, listed
from grpo_frontier.lab.results.comparison import REWARD
from grpo_frontier.lab.runs.single import ending

_Cell = tuple[str, knobs.Value] | None
_ALSO_SHOWN = (
    *("reward/area", "eval/pass_at_k", "memory/state_bytes_per_parameter"),
    *("update/error", "update/kept", "update/cosine"),
)
_FORMULA_STARTS = tuple("=+-@＝＋－＠")
_UNFINISHED = {"running": "is still running.", "pruned": "was pruned, as its reward lagged."}


@dataclass(frozen=True)
class Column:
    title: str
    cells: list[tuple[str, knobs.Value]]  # for each setting, its text and what it sorts by
    kind: str = "number"


def columns(analysis: Analysis) -> list[Column]:
    """Those that follow a setting's number and name. One without any value is left out."""
    section, found = analysis.section, []

    def add(title: str, cell: Callable[[Setting], _Cell], kind: str = "number") -> None:
        cells = [cell(setting) or ("", None) for setting in section.settings]
        if any(text for text, _ in cells):
            found.append(Column(title, cells, kind))

    add("update", lambda s: (s.exactness, None), "word")
    for measure in analysis.measures.values():
        add(measure.title, partial(_measured, measure))
        if measure.name == TIME and section.batches_differ:
            add("time a completion", lambda s: _metric(TIME, s.seconds_a_completion))
        if measure.name != REWARD and len(measure.estimates) > 1:
            add(f"{measure.title} against the baseline", partial(_gap, measure))
    add("reward against the baseline", partial(_reward_cost, analysis))
    add("how sure", partial(_certainty, analysis.measures.get(REWARD)), "outcome")
    for key in dict.fromkeys(key for setting in section.settings for key in setting.tuned):
        add(f"{clean(key)} (tuned)", partial(_tuned, key))
    if any(setting.seeds[1:] for setting in section.settings):
        add("seeds", lambda s: (str(len(s.seeds)), len(s.seeds)) if s.finished else None)
    for name in (name for name in _ALSO_SHOWN if name not in analysis.measures):
        add(name, partial(_unranked, name))
    add("outcome", lambda s: (outcome(analysis, s), None), "outcome")
    for key in [] if section.has_names else section.keys:
        add(key, partial(_knob, key), "word")
    return found


def outcome(analysis: Analysis, setting: Setting) -> str:
    trial = setting.trial
    if trial.status == "oom":
        return clean(f"Did not fit ({trial.phase})") if trial.phase else "Did not fit"
    if not setting.finished:
        return clean(capital(trial.status))
    if setting.is_offered:
        return summary.OFFERED
    if trial.broken:
        return clean(f"Fails on {listed(trial.broken)}")
    if len(analysis.section.feasible) == 1:
        return "Finished"
    said, close = [summary.honours(analysis, setting)], analysis.within_noise_of(setting)
    if winner := analysis.beaten.get(setting):
        said.append(f"beaten by #{winner.number}{' within the noise' if close else ''}")
    elif close:
        said.append(f"ahead of #{close.number} only within the noise")
    return capital(", ".join(filter(None, said)))


def _metric(name: str, value: float | None) -> _Cell:
    return None if value is None else (format_metric(name, value), value)


def _measured(measure: Measure, setting: Setting) -> _Cell:
    return (measure.show(setting), measure.of(setting)) if measure.name in setting.metrics else None


def _gap(measure: Measure, setting: Setting) -> _Cell:
    estimate = measure.estimates.get(setting)
    return (gap(measure, setting), estimate.gap) if estimate else None


def _reward_cost(analysis: Analysis, setting: Setting) -> _Cell:
    reward = analysis.measures.get(REWARD)
    known = _gap(reward, setting) if reward else None
    return known or ((summary.NOT_MEASURED, None) if setting.lossy and setting.finished else None)


def _certainty(reward: Measure | None, setting: Setting) -> _Cell:
    return (certainty(reward, setting), None) if reward and setting in reward.estimates else None


def _unranked(name: str, setting: Setting) -> _Cell:
    return _metric(name, setting.metrics.get(name))


def _knob(key: str, setting: Setting) -> _Cell:
    return (knobs.text(setting.knobs[key]), setting.knobs[key]) if key in setting.knobs else None


def _tuned(key: str, setting: Setting) -> _Cell:
    if key not in setting.tuned:
        return None
    edge = " (at the edge)" if key in setting.at_edge else ""
    return knobs.text(setting.tuned[key]) + edge, setting.tuned[key]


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
            if section.has_names and run.trial:
                name = clean(f"{run.trial.name}{f' seed={run.spec.seed}' if seeded else ''}")
            yield name, clean(f"It {how}"), clean(run.path.resolve().name)


def as_csv(analyses: Sequence[Analysis]) -> str:
    """A row for each setting, with every metric of its summary, unrounded."""
    keys = [key for item in analyses for key in item.section.keys]
    tuned = [key for item in analyses for s in item.section.settings for key in s.tuned]
    keys = list(dict.fromkeys([*keys, *tuned]))
    measured = {name for item in analyses for s in item.section.settings for name in s.metrics}
    metrics = list(dict.fromkeys([*(n for a in analyses for n in a.measures), *sorted(measured)]))
    header = ["number", *keys, "status", "outcome", "seeds", *metrics]
    header += ["shared_device", "hardware", "command", "folders", "name", "update", "frontier"]
    header += ["at_edge", "reward_baseline", "reward_difference", "reward_margin"]
    rows: list[list[knobs.Value]] = [[*header]]
    for analysis in analyses:
        machine, reward = analysis.section.machine, analysis.measures.get(REWARD)
        for setting in analysis.section.settings:
            against: list[knobs.Value] = [None] * 3
            if reward and (estimate := reward.estimates.get(setting)):
                margin = estimate.gap_margin if estimate.can_tell else None
                against = [reward.baselines[setting].number, estimate.gap, margin or None]
            rows.append(
                [
                    setting.number,
                    *((setting.knobs | setting.tuned).get(key) for key in keys),
                    setting.trial.status,
                    outcome(analysis, setting),
                    len(setting.seeds),
                    *(setting.metrics.get(name) for name in metrics),
                    setting.trial.shared_device,
                    machine,
                    commands.again(setting),
                    " ".join(run.path.resolve().name for run in setting.runs),
                    setting.name,
                    setting.exactness,
                    analysis.state_of(setting) == "standing",
                    " ".join(setting.at_edge),
                    *against,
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
