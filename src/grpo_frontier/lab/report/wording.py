"""The answer in words: a card for each setting worth running, and what each value bought."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from grpo_frontier.lab.console.terminal import clean
from grpo_frontier.lab.report import knobs
from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.contrasts import Contrast, Effect
from grpo_frontier.lab.report.measures import ENTROPY_ERROR, GRADIENT_ERROR, MEMORY, TIME, Verdict
from grpo_frontier.lab.report.picks import Pick
from grpo_frontier.lab.report.settings import Setting

_NOT_CHOSEN = {"ok": "failed a constraint", "oom": "did not fit"}


@dataclass(frozen=True)
class Card:
    title: str
    setting: Setting
    figures: dict[str, str]
    remarks: list[str]


@dataclass(frozen=True)
class Finding:
    subject: str  # key=value
    verdict: str
    evidence: str
    gained: bool


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def listed(words: Iterable[str], joint: str = "and") -> str:
    *first, last = dict.fromkeys(words)
    return f"{', '.join(first)} {joint} {last}" if first else last


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def cards(analysis: Analysis) -> list[Card]:
    """A setting that is best in several ways gets one card."""
    section = analysis.section
    if len(section.feasible) == 1:
        title = "The only setting" + " that qualifies" * (len(section.settings) > 1)
        return [_card(analysis, title, section.feasible[0], [])]
    if not section.feasible:
        near = [setting for setting in section.finished if MEMORY in setting.figures]
        return [
            _card(analysis, "The leanest that finished", s, [f"It fails on {_broken(s)}."])
            for s in sorted(near, key=lambda setting: setting.figures[MEMORY])[:1]
        ]
    won: dict[Setting, list[Pick]] = {}
    for pick in analysis.picks:
        won.setdefault(pick.setting, []).append(pick)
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
    if not answered & {ENTROPY_ERROR, GRADIENT_ERROR}:
        missing.append("No setting is named the most accurate: no error was probed (probe.every).")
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
    figures = {}
    for measure in analysis.measures.values():
        if measure.name in setting.figures:
            spread = measure.spread(setting) if measure.noise is None else None
            margin = "" if spread is None else f" ± {spread:.2g}"
            figures[measure.title] = measure.show(measure.of(setting)) + margin
    return Card(title, setting, figures, remarks)


def _remarks(picks: list[Pick]) -> list[str]:
    remarks, ties = [], []
    for pick in picks:
        what = pick.measures[0].good
        if pick.equals:
            ties.append(f"{count(pick.equals, 'other')} in {what}")
        if pick.by_luck:
            remarks.append(f"It ran on one seed, so a lead in {what} may be luck.")
    return [f"Within the noise, it ties with {listed(ties)}.", *remarks] if ties else remarks


def _broken(setting: Setting) -> str:
    return clean(listed(setting.trial.broken))


def _finding(analysis: Analysis, contrast: Contrast) -> Finding:
    effects = contrast.effects
    gains = [effect for effect in effects if effect.verdict is Verdict.BETTER]
    losses = [effect for effect in effects if effect.verdict is Verdict.WORSE]
    level = [e.measure.title for e in effects if e.verdict is Verdict.SAME and not e.scattered]
    scattered = [effect.measure.title for effect in effects if effect.scattered]
    open_ = [effect for effect in effects if effect.verdict is Verdict.UNKNOWN and effect.size]

    saved = [effect for effect in gains if effect.measure.is_cost]
    improved = [effect for effect in gains if not effect.measure.is_cost]
    claims = [f"saved {_goods(saved)}"] if saved else []
    claims += [f"improved {_goods(improved)}"] if improved else []
    if not gains:
        costs = [effect for effect in effects if effect.measure.is_cost]
        if not any(effect in open_ for effect in costs):
            claims = ["saved nothing here"]
        elif even := [e.measure.good for e in costs if e not in (*open_, *losses)]:
            claims = [f"saved no {listed(even, 'or')} here"]
    verdict = " and ".join(claims)
    if losses:
        joint = f", {'but' if gains else 'and'} " if claims else ""
        verdict += f"{joint}cost {_goods(losses)}"
    verdict = verdict or "cannot be judged here"
    with_it = [
        s for s in analysis.section.feasible if s.knobs.get(contrast.key, ...) == contrast.value
    ]
    in_vain = bool(with_it) and all(setting in analysis.beaten for setting in with_it)
    verdict += ". Even so, every setting with it is dominated" * (in_vain and bool(gains))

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
    return count(len(pairs), "pair") + " that share one run" * (shared and len(pairs) > 1)


def _time_doubts(settings: Iterable[Setting]) -> str | None:
    doubts = [setting.time_doubt for setting in settings if setting.time_doubt]
    return listed(doubts, "or") if doubts else None


def _goods(effects: Sequence[Effect]) -> str:
    """A condition at the end of the list would seem to hold for all of it."""
    ordered = sorted(effects, key=lambda effect: not effect.only_with)
    return listed(effect.measure.good + _condition(effect, " (only with {})") for effect in ordered)


def _condition(effect: Effect, form: str) -> str:
    if not effect.only_with:
        return ""
    key, values = effect.only_with
    return form.format(listed((knobs.name({key: value}) for value in values), "or"))


def _evidence(effect: Effect) -> str:
    measure, sizes = effect.measure, sorted(abs(change) for change in effect.changes)
    ends = [f"{size:.0%}" if measure.is_cost else f"{size:.2g}" for size in (sizes[0], sizes[-1])]
    amount = listed(ends, "to") + " nats" * (measure.unit == "nats")
    direction = "higher" if effect.changes[0] > 0 else "lower"
    some = f" in {len(sizes)} of them" if len(sizes) < effect.pairs else ""
    return f"{measure.title} {amount} {direction}{some}"
