"""The answer in words, for the page and for the terminal."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from grpo_frontier.lab.console.terminal import clean, format_metric, say
from grpo_frontier.lab.report import commands, knobs
from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.measures import ERRORS, MEMORY, TIME, Measure, Verdict
from grpo_frontier.lab.report.settings import Setting
from grpo_frontier.lab.report.wording import capital, count, listed, signed, some
from grpo_frontier.lab.results.comparison import BASELINE, REWARD, Difference

NOT_MEASURED, OFFERED = "not measured", "Fits, but is lossy"
START = "reward/eval_before"
_MOST_IN_THE_TERMINAL = 8


@dataclass(frozen=True)
class Card:
    title: str
    setting: Setting
    facts: list[str]
    is_pick: bool


def cards(analysis: Analysis) -> list[Card]:
    """The settings on the frontier; or, where `fit` found no exact one, the lossy ones that fit."""
    picks = {setting for group in analysis.picks for setting in group}
    return [
        Card(role(analysis, s), s, list(_facts(analysis, s)), s in picks or s.is_offered)
        for s in analysis.named or analysis.section.offered
    ]


def role(analysis: Analysis, setting: Setting) -> str:
    """What the answer names a setting for, in the same words on its card and in the table."""
    group = next((group for group in analysis.picks if setting in group), [])
    if not group:
        return OFFERED if setting.is_offered else "Also on the frontier"
    peaks = [f"{s.metrics.get(MEMORY, 0):,.0f}" for s in group[group.index(setting) :][:2]]
    span = f"in {' to '.join(peaks)} MiB{'' if peaks[1:] else ' or more'}"
    said = f"Run this {span}" if group[1:] else "Run this"
    work = analysis.section.work_of(setting) if analysis.groups[1:] else ""
    return (said if analysis.section.trains else "The best score") + (work and f", for {work}")


def against_baseline(analysis: Analysis, measure: Measure | None, setting: Setting) -> list[str]:
    """Its difference, the verdict, and what else a reader should know of it."""
    if measure is None or len(measure.differences) < 2 or setting not in measure.differences:
        is_unmeasured = measure is analysis.reward and setting in unmeasured(analysis)
        return [NOT_MEASURED] if is_unmeasured else []
    if (found := measure.differences[setting]) is BASELINE:
        return ["baseline"]
    verdict, last = measure.verdict(setting), found.last
    said = [signed(last), verdict.value if last.margin < math.inf else "too few seeds to tell"]
    if verdict is not Verdict.UNKNOWN and not Difference(last).side(BASELINE):
        said[1] += " over the curve"
    if found.curve and (last.margin < math.inf or verdict is not Verdict.UNKNOWN):
        said.append(f"curve {signed(found.curve)}")
    if last.outliers:
        far = listed(f"{gap:+.2g}".replace("-", "−") for gap in last.outliers)
        said.append(f"without {count(len(last.outliers), 'outlying seed')}, at {far}")
    return said


def errors(analysis: Analysis, setting: Setting) -> list[str]:
    """Those beyond rounding. A probe that cannot see what a setting loses says nothing for it."""
    measures = (m for m in analysis.measures.values() if m.name in ERRORS)
    said = [f"{m.title} {m.show(setting)}" for m in measures if setting.exceeds(m.name, m.floor)]
    if (reward := analysis.reward) and (base := reward.baselines.get(setting)) and setting.lossy:
        mine, theirs = setting.metrics.get(START), base.metrics.get(START)
        if mine is not None and theirs is not None and reward.scores[base].prompt_error:
            is_apart = abs(mine - theirs) > reward.scores[base].prompt_error
            said += [f"starts at a reward of {mine:.3g}, against {theirs:.3g}"] * is_apart
    return said


def tuned(setting: Setting) -> list[str]:
    return [
        f"tuned {knobs.name({key: value})}" + " (at the edge)" * (key in setting.at_edge)
        for key, value in setting.tuned.items()
    ]


def unmeasured(analysis: Analysis) -> list[Setting]:
    """The lossy settings whose reward was compared with no exact one's, the leanest first."""
    section, baselines = analysis.section, analysis.reward.baselines if analysis.reward else {}
    compared = {base for s, base in baselines.items() if not s.lossy or s.lossy != base.lossy}
    settings = [*section.feasible, *section.offered] if section.trains else []
    found = [s for s in settings if s.lossy and baselines.get(s) not in compared]
    return sorted(found, key=lambda setting: setting.metrics.get(MEMORY, 0))


def warnings(analysis: Analysis) -> Iterator[str]:
    """What comes before any advice, or takes its place."""
    section, reward = analysis.section, analysis.reward
    if section.offered and not section.feasible:
        yield "No exact setting fits. A lossy one does, but it changes the update, so you choose."
    elif all(setting.trial.status == "oom" for setting in section.settings):
        yield "Nothing fits: every run ran out of memory."
    elif not section.finished:
        yield "No run finished, so there is nothing to recommend."
    elif not section.feasible:
        yield "No setting met the constraints."
    controls = (setting for setting in section.finished if setting.is_control)
    if reward and any(reward.verdict(setting) is not Verdict.UNKNOWN for setting in controls):
        yield "The control differs from the baseline, which it repeats. Distrust these intervals."


def sentences(analysis: Analysis) -> Iterator[str]:
    """What the answer rests on."""
    section = analysis.section
    if any(group[1:] for group in analysis.groups):
        if differing := [measure.title for measure in analysis.differing]:
            yield f"The settings differ in {listed(differing)}."
        if level := [m.title for m in analysis.aims if m not in analysis.differing]:
            yield f"No difference is known in {listed(level, 'or')}."
    if section.work_keys and analysis.groups[1:]:
        keys = listed(section.work_keys)
        yield f"Settings that differ in {keys} do unequal work, so each amount has its own answer."
    for measure in analysis.measures.values():
        for base in list(dict.fromkeys(measure.baselines.values()))[:2]:
            yield from _verdicts(analysis, measure, base)
    if lossy := unmeasured(analysis):
        yield f"The cost in reward of the lossy {_names(lossy)} was {NOT_MEASURED}."
    if edged := [setting for setting in section.finished if setting.at_edge]:
        keys = listed(clean(key) for setting in edged for key in setting.at_edge)
        yield f"The best {keys} of {_names(edged)} lies at the edge of what was tried."
    if section.feasible and (
        out := [s for s in section.settings if not (s.trial.feasible or s.is_offered)]
    ):
        reasons = {"oom": "did not fit", "ok": "fails a constraint"}
        each = [
            f"{s.briefly} ({reasons.get(s.trial.status) or clean(s.trial.status)})" for s in out
        ]
        yield f"Not ranked: {some(each)}."


def say_answer(analysis: Analysis, name_hardware: bool) -> None:
    if name_hardware:
        say(f"On {analysis.section.machine}:", "bold")
    for warning in warnings(analysis):
        say(warning, "bold red")
    for sentence in sentences(analysis):
        say(sentence)
    if unmeasured(analysis):
        say("The report gives the command that measures it.")
    found = cards(analysis)
    for card in found[:_MOST_IN_THE_TERMINAL]:
        say(f"\n{card.title}: {card.setting.name} ({card.setting.exactness})", "bold green")
        for line in (*card.facts, commands.for_this_shell(card.setting)):
            say(f"  {line}")
    if more := found[_MOST_IN_THE_TERMINAL:]:
        say(f"The report has {len(more):,} more on the frontier.")
    say()


def _facts(analysis: Analysis, setting: Setting) -> Iterator[str]:
    said = against_baseline(analysis, analysis.reward, setting)
    if said == ["baseline"]:
        yield "It is the baseline."
    elif said:
        more = f" ({'; '.join(said[2:])})" if said[2:] else ""
        yield f"Reward against the baseline: {', '.join(said[:2])}{more}."
    usual = [analysis.measures.get(name) for name in (MEMORY, TIME)] + analysis.aims
    shown = [m for m in dict.fromkeys(usual) if m and m.name in setting.metrics]
    left_out = [*ERRORS, *([REWARD] if said[1:] else [])]
    costs = [f"{m.title} {m.show(setting)}" for m in shown if m.name not in left_out]
    yield capital("; ".join([*costs, *errors(analysis, setting), *tuned(setting)])) + "."


def _verdicts(analysis: Analysis, measure: Measure, base: Setting) -> Iterator[str]:
    others = [s for s, own in measure.baselines.items() if own is base and s is not base]
    if not others:
        return
    last = {setting: measure.differences[setting].last for setting in others}
    others.sort(key=lambda setting: measure.sign * last[setting].gap)
    before = base.metrics.get(START) if measure is analysis.reward else None
    start = "" if before is None else f", from {format_metric(START, before)} before training"
    yield f"The baseline is {base.briefly}. Its {measure.title} is {measure.show(base)}{start}."
    for verdict in (Verdict.WORSE, Verdict.BETTER):
        if found := [setting for setting in others if measure.verdict(setting) is verdict]:
            sizes = [against_baseline(analysis, measure, setting) for setting in found]
            sized = [
                f"{s.briefly} ({said[2] if 'curve' in said[1] else said[0]})"
                for s, said in zip(found, sizes, strict=True)
            ]
            yield f"{capital(verdict.value)} than the baseline: {some(sized)}."
    level = [setting for setting in others if measure.verdict(setting) is Verdict.UNKNOWN]
    if lone := [setting for setting in level if last[setting].margin == math.inf]:
        more = "resolution=0.05" if measure is analysis.reward else "seeds"
        yield f"Too few seeds to tell {_names(lone)} from it. In a grid, add hydra.sweeper.{more}."
    losses = {s: last[s].margin - measure.sign * last[s].gap for s in level if s not in lone}
    if losses := {setting: loss for setting, loss in losses.items() if not setting.is_control}:
        worst = max(losses, key=lambda setting: losses[setting])
        which = f", with {worst.briefly}" if len(losses) > 1 else ""
        yield (
            f"Not known to differ from it: {_names(list(losses))}. "
            f"A loss of up to {losses[worst]:.2g} is possible{which}."
        )
    for control in (s for s in level if s.is_control and s not in lone):
        yield f"The control, the baseline on other seeds, finds nothing ({signed(last[control])})."
    wide = [s for s in others if last[s].margin > s.resolution and not s.is_control]
    if wide := [setting for setting in wide if measure.verdict(setting) is not Verdict.WORSE]:
        yield f"Not yet known to ± {wide[0].resolution:g}: {_names(wide)}."


def _names(settings: Sequence[Setting]) -> str:
    return some([setting.briefly for setting in settings])
