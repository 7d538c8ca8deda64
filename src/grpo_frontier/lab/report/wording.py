"""The answer in words: a card for each setting worth running, and what each value bought."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from grpo_frontier.lab.console.terminal import clean
from grpo_frontier.lab.report import knobs
from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.contrasts import Contrast, Effect
from grpo_frontier.lab.report.measures import ERRORS, MEMORY, NUMERICAL_ERROR, TIME, Verdict
from grpo_frontier.lab.report.picks import Pick
from grpo_frontier.lab.report.settings import Setting

_VERBS = ("saved", "improved", "cost", "lowered", "raised")
_NOT_CHOSEN = {"ok": "failed a constraint", "oom": "did not fit"}


@dataclass(frozen=True)
class Card:
    title: str
    setting: Setting
    metrics: dict[str, str]
    remarks: list[str]


@dataclass(frozen=True)
class Finding:
    subject: str  # key=value
    verdict: str
    evidence: str
    gained: bool


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(words: Iterable[str], joint: str = "and") -> str:
    *first, last = dict.fromkeys(words)
    return f"{', '.join(first)} {joint} {last}" if first else last


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def cards(analysis: Analysis) -> list[Card]:
    """A setting that is best in several ways gets one card."""
    section = analysis.section
    if len(section.feasible) == 1:
        title = "The only setting that qualifies" if section.settings[1:] else "The only setting"
        return [_card(analysis, title, section.feasible[0], [])]
    if not section.feasible:
        near = section.having(MEMORY)
        if not near:
            return []
        leanest = min(near, key=lambda setting: setting.metrics[MEMORY])
        remark = clean(f"It fails on {listed(leanest.trial.broken)}.")
        return [_card(analysis, "The leanest that finished", leanest, [remark])]
    won = {pick.setting: analysis.won_by(pick.setting) for pick in analysis.picks}
    return [
        _card(analysis, capital(listed(pick.title for pick in picks)), setting, _remarks(picks))
        for setting, picks in won.items()
    ]


def absences(analysis: Analysis) -> list[str]:
    """Why a question has no answer."""
    section = analysis.section
    if not section.finished:
        if all(setting.trial.status == "oom" for setting in section.settings):
            return ["Nothing fits: every run ran out of memory."]
        return ["No run finished, so there is nothing to recommend."]
    if not section.feasible:
        return ["No setting met the constraints."]
    if len(section.feasible) == 1:
        return []
    answered = {measure.name for pick in analysis.picks for measure in pick.measures}
    missing = []
    if TIME not in answered:
        doubt = _time_doubts(section.feasible) if TIME in analysis.measures else None
        why = f"cannot be judged {doubt}" if doubt else "is not known, as it takes two steps"
        missing.append(f"No setting is named the fastest: step time {why}.")
    if answered.isdisjoint(ERRORS):
        missing.append("No setting is named for numerical error: none was probed (probe.every).")
    return missing


def left_out(analysis: Analysis) -> str | None:
    """The settings that the answer was not chosen from."""
    reasons = Counter(
        _NOT_CHOSEN.get(setting.trial.status, "did not finish")
        for setting in analysis.section.settings
        if not setting.trial.feasible
    )
    if not reasons or not analysis.section.feasible:
        return None
    how_many = listed(f"{number:,} {reason}" for reason, number in reasons.items())
    return f"Of {count(len(analysis.section.settings), 'setting')}, {how_many}."


def dominance(analysis: Analysis) -> str | None:
    total, beaten = len(analysis.section.feasible), len(analysis.beaten)
    if total < 2:
        return None
    if not beaten:
        return "No setting is dominated: none is clearly better than another at no cost."
    goods = listed((measure.good for measure in analysis.measures.values()), "or")
    among = (
        f"{total:,} settings" if total == len(analysis.section.settings) else f"the other {total:,}"
    )
    return (
        f"{beaten:,} of {among} {'is' if beaten == 1 else 'are'} dominated: another is "
        f"clearly better in {goods}, and no worse in the rest."
    )


def findings(analysis: Analysis) -> list[Finding]:
    return [_finding(analysis, contrast) for contrast in analysis.contrasts if contrast.effects]


def _card(analysis: Analysis, title: str, setting: Setting, remarks: list[str]) -> Card:
    known = [measure for measure in analysis.measures.values() if measure.name in setting.metrics]
    return Card(title, setting, {item.title: item.show(setting) for item in known}, remarks)


def _remarks(picks: list[Pick]) -> list[str]:
    remarks, ties = [], []
    for pick in picks:
        what = pick.measures[0].good
        if pick.equals:
            ties.append(f"{count(pick.equals, 'other')} in {what}")
        if pick.by_luck:
            remarks.append(f"It ran on one seed, so a lead in {what} may be luck.")
    return [f"Within the noise, it ties with {listed(ties)}.", *remarks] if ties else remarks


def _finding(analysis: Analysis, contrast: Contrast) -> Finding:
    effects = contrast.effects
    gains = [effect for effect in effects if effect.verdict is Verdict.BETTER]
    losses = [effect for effect in effects if effect.verdict is Verdict.WORSE]
    level = [e.measure.title for e in effects if e.verdict is Verdict.SAME and not e.scattered]
    scattered = [effect.measure.title for effect in effects if effect.scattered]
    open_ = [effect for effect in effects if effect.verdict is Verdict.UNKNOWN and effect.size]

    claims = _claims(gains)
    if not gains:
        costs = [effect for effect in effects if effect.measure.is_cost]
        if not any(effect in open_ for effect in costs):
            claims = ["saved nothing here"]
        elif even := [e.measure.good for e in costs if e not in (*open_, *losses)]:
            claims = [f"saved no {listed(even, 'or')} here"]
    verdict = " and ".join(claims)
    if losses:
        joint = f", {'but' if gains else 'and'} " if claims else ""
        verdict += joint + " and ".join(_claims(losses))
    verdict = verdict or "cannot be judged here"
    with_it = [
        s for s in analysis.section.feasible if s.knobs.get(contrast.key, ...) == contrast.value
    ]
    in_vain = bool(with_it) and all(setting in analysis.beaten for setting in with_it)
    verdict += ". Even so, every setting with it is dominated" if in_vain and gains else ""

    parts = [_evidence(effect) for effect in (*gains, *losses)]
    parts += [f"no consistent difference in {listed(scattered, 'or')}"] if scattered else []
    parts += [f"no difference in {listed(level, 'or')}"] if level else []
    for effect in open_:
        sides = (side for pair in contrast.pairs for side in pair)
        why = "on one seed" if effect.measure.noise is None else _time_doubts(sides)
        parts.append(f"{effect.measure.title} cannot be judged {why}")
    base = knobs.name({contrast.key: contrast.base})
    evidence = f"Against {base}, in {_pairs(contrast)}: {'; '.join(parts)}."
    subject = knobs.name({contrast.key: contrast.value})
    return Finding(subject, f"{verdict}.", evidence, bool(gains) and not in_vain)


def _pairs(contrast: Contrast) -> str:
    """Pairs with one run in common all show that run's luck."""
    pairs = contrast.pairs
    shared = any(len(set(side)) == len(side[0].runs) == 1 for side in zip(*pairs, strict=True))
    return count(len(pairs), "pair") + (" that share one run" if shared and len(pairs) > 1 else "")


def _time_doubts(settings: Iterable[Setting]) -> str | None:
    doubts = [setting.time_doubt for setting in settings if setting.time_doubt]
    return listed(doubts, "or") if doubts else None


def _claims(effects: Sequence[Effect]) -> list[str]:
    """One clause for each verb. A condition at the end of a list would seem to hold for all."""
    goods: dict[str, list[str]] = {verb: [] for verb in _VERBS}
    for effect in sorted(effects, key=lambda effect: not effect.only_with):
        measure, condition = effect.measure, ""
        if effect.only_with:
            key, values = effect.only_with
            condition = f" (only with {listed((knobs.name({key: v}) for v in values), 'or')})"
        if measure.good == NUMERICAL_ERROR:
            verb = "raised" if effect.usual > 0 else "lowered"
        elif effect.verdict is Verdict.BETTER:
            verb = "saved" if measure.is_cost else "improved"
        else:
            verb = "cost"
        goods[verb].append(measure.good + condition)
    return [f"{verb} {listed(words)}" for verb, words in goods.items() if words]


def _evidence(effect: Effect) -> str:
    measure, sizes = effect.measure, sorted(abs(change) for change in effect.changes)
    direction = "higher" if effect.changes[0] > 0 else "lower"
    some = f" in {len(sizes)} of them" if len(sizes) < effect.pairs else ""
    return f"{measure.title} {measure.show_changes(sizes[0], sizes[-1])} {direction}{some}"
