"""The answer in words: the sentences that open the page, and a card for each setting named."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from grpo_frontier.lab.console.terminal import clean, format_metric
from grpo_frontier.lab.report import knobs, wording
from grpo_frontier.lab.report.analysis import Analysis, title_of
from grpo_frontier.lab.report.measures import MEMORY, NUMERICAL_ERROR, TIME, Measure, Verdict
from grpo_frontier.lab.report.settings import Section, Setting
from grpo_frontier.lab.report.wording import capital, count, listed, names, some
from grpo_frontier.lab.results.comparison import REWARD

NOT_MEASURED = "not measured"
OFFERED = "Fits, but is lossy"
_MOST_LEADS = 6


@dataclass(frozen=True)
class Card:
    title: str
    setting: Setting
    metrics: dict[str, str]
    remarks: list[str]


def sentences(analysis: Analysis) -> list[str]:
    """Where a table says what to run for each budget, the titles follow it, in `leads`."""
    section = analysis.section
    return [
        *_left_out(section),
        *unequal_work(analysis),
        *([] if analysis.ranges else leads(analysis)),
        *(against_baseline(analysis.measures[REWARD]) if REWARD in analysis.measures else []),
        *not_measured(analysis),
        *_at_edge(section),
    ]


def leads(analysis: Analysis) -> list[str]:
    """Who is ahead in each metric, or why no setting is. A tie in numerical error is no news."""
    said = []
    for lead in analysis.leads:
        measure, best, title = lead.measure, lead.best, title_of(lead.measure)
        work = analysis.section.work_of(best, "with {}, ")
        tied, value = [best, *lead.close], measure.show(best)
        if not lead.close:
            sentence = f"{title}: {best.numbered}, at {value}."
        elif measure.good == NUMERICAL_ERROR or measure.name == REWARD:
            continue
        elif doubts := [s.time_doubt or "" for s in tied if measure.is_timed_unfairly(s)]:
            sentence = f"no setting is the {title}: times cannot be judged {listed(doubts, 'or')}."
        else:
            numbers = some([f"#{setting.number}" for setting in tied])
            noise = f"within {measure.noise:.0%} of" if measure.noise else "level with"
            sentence = f"no setting is clearly the {title}: {numbers} are {noise} {value}."
        said.append(capital(work + sentence))
    return said[:_MOST_LEADS]


def against_baseline(measure: Measure) -> Iterator[str]:
    for base in list(dict.fromkeys(measure.baselines.values()))[:2]:
        others = [s for s, own in measure.baselines.items() if own is base and s is not base]
        if not others:
            continue
        before = base.metrics.get("reward/eval_before") if measure.name == REWARD else None
        start = "" if before is None else f", from {before:.2g} before training"
        yield (
            f"The baseline is {base.numbered}, which is {base.exactness}. "
            f"Its {measure.title} is {measure.show(base)}{start}."
        )
        others.sort(key=measure.cost, reverse=True)
        for verdict, words in ((Verdict.WORSE, "Worse"), (Verdict.BETTER, "Better")):
            if found := [s for s in others if measure.against_baseline(s) is verdict]:
                sizes = some([f"{s.numbered} ({wording.gap(measure, s)})" for s in found])
                yield f"{words} than the baseline beyond the noise: {sizes}."
        if level := [setting for setting in others if not measure.estimates[setting].differs]:
            yield _cannot_tell(measure, level, len(level) < len(others))


def _at_edge(section: Section) -> Iterator[str]:
    if edged := [setting for setting in section.finished if setting.at_edge]:
        keys = listed(clean(key) for setting in edged for key in setting.at_edge)
        yield (
            f"The best {keys} of {names(edged)} lies at the edge of what was tried, "
            "so a value further out may do better."
        )


def cards(analysis: Analysis) -> list[Card]:
    section = analysis.section
    if len(section.feasible) == 1:
        title = "The only setting that qualifies" if section.settings[1:] else "The only setting"
        return [_card(analysis, title, section.feasible[0])]
    if not section.feasible:
        over = [setting for setting in section.having(MEMORY) if not setting.is_offered]
        near = sorted(over, key=lambda setting: setting.metrics[MEMORY])[:1]
        title = "The leanest that does not fit" if section.offered else "The leanest that finished"
        offers = [_card(analysis, OFFERED, setting) for setting in section.offered]
        return offers + [_card(analysis, title, setting) for setting in near]
    return [_card(analysis, capital(honours(analysis, s)), s) for s in analysis.named]


def honours(analysis: Analysis, setting: Setting) -> str:
    """What the answer names a setting for, in the same words on its card and in the table."""
    if setting not in analysis.named:
        return ""
    said = [f"for {span(group, setting)}" for group in analysis.ranges if setting in group]
    said += analysis.titles.get(setting, [])
    said += [] if setting in analysis.beaten else ["on the frontier"]
    work = analysis.section.work_of(setting, " (with {})")
    return ", ".join(said or ["the leanest that is exact"]) + work


def span(group: list[Setting], setting: Setting, unit: str = "MiB") -> str:
    """The budgets in which it is the one to run."""
    peaks = [item.metrics[MEMORY] for item in group[group.index(setting) :][:2]]
    # GiB are rounded up, so that a budget copied from here holds the peak.
    low, *high = (
        f"{mib:,.0f}" if unit == "MiB" else f"{math.ceil(100 * mib / 1024) / 100:.2f}"
        for mib in peaks
    )
    return f"{low} to {high[0]} {unit}" if high else f"{low} {unit} or more"


def particulars(analysis: Analysis, setting: Setting) -> list[str]:
    """Its time and its tuned values, for the table of what to run."""
    said = []
    if TIME in setting.metrics:
        said.append(f"{analysis.measures[TIME].show(setting)} a step")
    for key, value in setting.tuned.items():
        said.append(knobs.name({key: value}) + (" (at the edge)" if key in setting.at_edge else ""))
    return said


def unmeasured(analysis: Analysis) -> list[Setting]:
    """The lossy settings whose reward was not compared with an exact one's, the leanest first."""
    reward = analysis.measures.get(REWARD)
    baselines = reward.baselines if reward else {}
    with_exact = {base for setting, base in baselines.items() if not setting.lossy}
    section = analysis.section
    settings = [*section.feasible, *section.offered] if section.trains else []
    found = [s for s in settings if s.lossy and baselines.get(s) not in with_exact]
    return sorted(found, key=lambda setting: setting.metrics.get(MEMORY, 0))


def _card(analysis: Analysis, title: str, setting: Setting) -> Card:
    shown = {
        m.title: m.show(setting) for m in analysis.measures.values() if m.name in setting.metrics
    }
    remarks = [
        clean(f"It fails on {text}.") for text in setting.trial.broken if not setting.is_offered
    ]
    reward = analysis.measures.get(REWARD)
    if reward and reward.baselines.get(setting, setting) is not setting:
        shown["reward against the baseline"] = wording.gap(reward, setting)
        remarks.append(f"In reward: {wording.certainty(reward, setting)}.")
    elif setting.lossy and not (reward and setting in reward.baselines):
        shown["cost in reward"] = NOT_MEASURED
    if setting.time_doubt and TIME in setting.metrics:
        remarks.append(f"* Its time was taken {setting.time_doubt}.")
    if setting.lossy:
        remarks.append(f"It is lossy through {knobs.name(setting.lossy)}.")
    if setting in analysis.frontier and (alternative := analysis.within_noise_of(setting)):
        remarks.append(f"What it gains over #{alternative.number} is within the noise.")
    return Card(title, setting, shown, remarks)


def _cannot_tell(measure: Measure, level: list[Setting], are_the_rest: bool) -> str:
    worst = max(level, key=lambda setting: wording.possible_loss(measure, setting))
    estimate, size = measure.estimates[worst], wording.gap(measure, worst)
    seeds = wording.seeds(max(measure.estimates[setting].seeds for setting in level))
    seeds = "These prompts" if worst.spec.eval.only else seeds
    loss = wording.rounded(wording.possible_loss(measure, worst), estimate)
    who, which = f"{worst.numbered} ({size})", ""
    if level[1:]:
        who, which = (
            f"the {'remaining' if are_the_rest else 'other'} {len(level):,}",
            f", with {who}",
        )
    start = f"{seeds} cannot tell {who} from the baseline."
    if not estimate.can_tell:
        return f"{start} Add hydra.sweeper.seeds=[0,1,2]."
    return f"{start} No difference was found, but a loss of up to {loss} is possible{which}."


def _left_out(section: Section) -> Iterator[str]:
    """The settings that the answer was not chosen from."""
    stopped = [setting for setting in section.settings if setting.trial.status == "oom"]
    if section.offered and not section.feasible:
        yield (
            "No exact setting fits. A lossy one does, but it changes the update, "
            "so the choice is yours."
        )
    elif stopped == section.settings:
        yield "Nothing fits: every run ran out of memory."
    elif not section.finished:
        yield "No run finished, so there is nothing to recommend."
    elif stopped:
        budgets = [format_metric(MEMORY, mib) for mib in section.budgets_mib()]
        where = f" in {budgets[0]}" if len(budgets) == 1 else ""
        yield f"{names(stopped)} did not fit{where}.{_cause(stopped, section)}"
    if section.finished and not (section.feasible or section.offered):
        yield "No setting met the constraints."
    elif broken := [s for s in section.finished if s.trial.broken and not s.is_offered]:
        failed = clean(listed((text for s in broken for text in s.trial.broken), "or"))
        yield f"{names(broken)} failed on {failed}."
    failed_runs = [s for s in section.settings if not s.finished and s not in stopped]
    if failed_runs and section.finished:
        reasons = [f"{s.numbered} ({clean(s.trial.status)})" for s in failed_runs]
        yield f"Not compared, as a run did not finish: {some(reasons)}."


def _cause(stopped: list[Setting], section: Section) -> str:
    """The one value that all of them have and no finished setting has."""
    causes = [
        knobs.name({key: value})
        for key, value in stopped[0].knobs.items()
        if all(setting.knobs.get(key, ...) == value for setting in stopped)
        and all(setting.knobs.get(key, ...) != value for setting in section.finished)
    ]
    if len(causes) != 1 or section.has_names:
        return ""
    return f" {'Each' if stopped[1:] else 'It'} has {causes[0]}, and no setting that fit does."


def unequal_work(analysis: Analysis) -> Iterator[str]:
    section = analysis.section
    if len(analysis.like_work) < 2:
        return
    yield (
        f"These settings differ in {listed(section.work_keys)}, so they do unequal work. "
        "Memory and time are ranked only among those that do the same."
    )
    timed = [s for s in section.feasible if TIME in s.metrics and not s.time_doubt]
    if section.batches_differ and timed:
        each = [
            f"{format_metric(TIME, setting.seconds_a_completion)} with {setting.numbered}"
            for setting in sorted(timed, key=lambda setting: setting.seconds_a_completion or 0)
        ]
        yield f"A completion takes {some(each)}."


def not_measured(analysis: Analysis) -> Iterator[str]:
    if lossy := unmeasured(analysis):
        who = f"{names(lossy)} {'are' if lossy[1:] else 'is'}"
        if len(lossy) == len(analysis.section.feasible) > 1:
            who = f"All {count(len(lossy), 'setting')} are"
        yield f"{who} lossy. The cost in held-out reward, against an exact run, was {NOT_MEASURED}."
