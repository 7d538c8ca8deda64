"""The answer in words, for the page and for the terminal."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from grpo_frontier.lab.console.terminal import clean, format_metric, say
from grpo_frontier.lab.report import commands, hparams
from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.measures import MEMORY, QUANTISATION, TIME, Measure, Verdict
from grpo_frontier.lab.report.settings import Setting
from grpo_frontier.lab.report.wording import capital, count, listed, signed, some
from grpo_frontier.lab.results.comparison import AT_THE_END, BASELINE, REWARD, Difference
from grpo_frontier.records.metrics import ERRORS

NOT_MEASURED, OFFERED = "not measured", "Fits, but is lossy"
START = "reward/eval_before"
_LATER, _SOONER = "learns later", "learns sooner"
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
    if measure is None or setting not in measure.differences:
        is_unmeasured = measure is analysis.reward and setting in unmeasured(analysis)
        return [NOT_MEASURED] if is_unmeasured else []
    if (found := measure.differences[setting]) is BASELINE:
        return ["baseline"]
    typical = " on a typical seed" * ("typical" in _evidence(found))
    said = [signed(found.last), finding(measure, setting) + typical]
    if found.curve and measure.verdict(setting) is not Verdict.TOO_FEW:
        said.append(f"curve {signed(found.curve)}")
    return [*said, f"with {_outliers(found)}"] if found.outliers else said


def finding(measure: Measure, setting: Setting) -> str:
    """Its verdict against the baseline. A difference that only the curve shows is one of pace."""
    found = measure.differences[setting]
    if found.side(BASELINE) and not found.ending.side(BASELINE):
        return _LATER if found.side(BASELINE) < 0 else _SOONER
    return measure.verdict(setting).value


def errors(analysis: Analysis, setting: Setting) -> list[str]:
    """Those beyond rounding. A probe that cannot see what a setting loses says nothing for it."""
    measures = (m for m in analysis.measures.values() if m.name in ERRORS)
    said = [f"{m.title} {m.show(setting)}" for m in measures if setting.exceeds(m.name, m.floor)]
    base = analysis.reward.baselines.get(setting) if analysis.reward else None
    if base and QUANTISATION in setting.metrics.keys() - base.metrics.keys():
        mine, theirs = setting.metrics.get(START), base.metrics.get(START)
        if mine is not None and theirs is not None:
            said.append(f"starts at a reward of {mine:.3g}, against {theirs:.3g}")
    return said


def tuned(setting: Setting) -> list[str]:
    return [
        f"tuned {hparams.name({key: value})}" + " (at the edge)" * (key in setting.at_edge)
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
    if section.lacks_baseline:
        yield "No run of the sweep's baseline is here, so rewards are compared with no other."
    bases = set(reward.baselines.values()) if reward else set()
    for base in (s for s in section.settings if s in bases or s.is_named_baseline):
        if section.finished and not base.finished:
            seeds = count(len(base.finished_runs), "seed")
            then = f"on the {seeds} that it finished" if base in bases else "with no other"
            yield (
                f"The baseline {base.briefly} did not finish ({clean(base.trial.status)}), "
                f"so rewards are compared {then}."
            )
    if section.offered and not section.feasible:
        yield "No exact setting fits. A lossy one does, but it changes the update, so you choose."
    elif all(setting.trial.status == "oom" for setting in section.settings):
        yield "Nothing fits: every run ran out of memory."
    elif not section.finished:
        yield "No run finished, so there is nothing to recommend."
    elif not section.feasible:
        yield "No setting met the constraints."
    controls = (setting for setting in section.finished if setting.is_control)
    if reward and any(reward.verdict(setting).side for setting in controls):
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
    for measure in (m for m in analysis.measures.values() if m.noise is None):
        for base in list(dict.fromkeys(measure.baselines.values()))[:2]:
            yield from _verdicts(analysis, measure, base)
        pairs = ((group[0], setting) for group in analysis.groups for setting in group[1:])
        if measure.name in analysis.asked and any(
            measure.verdict(*pair) is Verdict.TOO_FEW for pair in pairs
        ):
            yield f"Without an interval, {measure.title} ranks as measured, which may be luck."
    if lossy := unmeasured(analysis):
        yield (
            f"The cost in reward of the lossy {_names(lossy)} was {NOT_MEASURED}. "
            "-cn accuracy shows how to measure it."
        )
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
    found = measure.differences
    others.sort(key=measure.merit)
    by_verdict = {v: [s for s in others if measure.verdict(s) is v] for v in Verdict}
    before = base.metrics.get(START) if measure is analysis.reward else None
    start = "" if before is None else f", from {format_metric(START, before)} before training"
    yield f"The baseline is {base.briefly}. Its {measure.title} is {measure.show(base)}{start}."
    for words in (Verdict.WORSE.value, _LATER, Verdict.BETTER.value, _SOONER):
        alike = (setting for setting in others if finding(measure, setting) == words)
        if sized := [f"{s.briefly} ({_size(found[s])})" for s in alike]:
            yield f"{capital(words)} than the baseline: {some(sized)}."
    if lone := by_verdict[Verdict.TOO_FEW]:
        more = "resolution=0.05" if measure is analysis.reward else "seeds"
        yield f"Too few seeds to tell {_names(lone)} from it. In a grid, add hydra.sweeper.{more}."
    level = {setting: found[setting].last for setting in by_verdict[Verdict.UNKNOWN]}
    if losses := {s: i.margin - measure.sign * i.gap for s, i in level.items() if not s.is_control}:
        worst = max(losses, key=lambda setting: losses[setting])
        which = f", with {worst.briefly}" if len(losses) > 1 else ""
        yield (
            f"Not known to differ from it: {_names(list(losses))}. "
            f"A loss of up to {losses[worst]:.2g} is possible{which}."
        )
    if far := [f"{s.briefly} has {_outliers(found[s])}" for s in others if found[s].outliers]:
        yield f"{some(far)}. Every seed counts in the mean."
    for control in (setting for setting in level if setting.is_control):
        yield f"The control, the baseline on other seeds, finds nothing ({signed(level[control])})."
    if wide := [s for s in others if not (s.is_control or found[s].is_settled(s.resolution))]:
        yield f"Not yet known to ± {wide[0].resolution:g}: {_names(wide)}."


def _evidence(found: Difference) -> str:
    """The name of the interval that shows a difference. Those of the last point come first."""
    names = (one.shortfall(BASELINE) or BASELINE.shortfall(one) for one in (found.ending, found))
    return next(filter(None, names), AT_THE_END)


def _size(found: Difference) -> str:
    """Always the mean at the last evaluation, which is what a user gets."""
    side, evidence = "lower" if found.side(BASELINE) < 0 else "higher", _evidence(found)
    return signed(found.last) + f" {AT_THE_END}, and {side} {evidence}" * (evidence != AT_THE_END)


def _outliers(found: Difference) -> str:
    far = listed(f"{gap:+.2g}".replace("-", "−") for gap in found.outliers)
    return f"{count(len(found.outliers), 'outlying seed')} of {len(found.by_seed)}, at {far}"


def _names(settings: Sequence[Setting]) -> str:
    return some([setting.briefly for setting in settings])
