"""The page's answer in the terminal."""

from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.console.terminal import say
from grpo_frontier.lab.report import commands, summary, wording
from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.results.comparison import REWARD

_MOST_CARDS, _MOST_TABLES = 8, 3


def say_answer(analysis: Analysis) -> None:
    """For `grpo-frontier report`."""
    for sentence in summary.sentences(analysis):
        say(sentence)
    for command in commands.measuring_reward(summary.unmeasured(analysis)):
        say(f"To measure it:  {command}")
    _ranges(analysis)
    cards = summary.cards(analysis)
    for card in cards[:_MOST_CARDS]:
        say(f"{card.title}: {card.setting.name} ({card.setting.exactness})", "bold green")
        say(f"  {', '.join(f'{name} {text}' for name, text in card.metrics.items())}")
    if more := cards[_MOST_CARDS:]:
        say(f"The report has {len(more):,} more on the frontier.")


def say_comparisons(analysis: Analysis, name_hardware: bool) -> None:
    """For the end of a sweep, which has printed its own table and frontier."""
    judged_by_seeds = [measure for measure in analysis.measures.values() if measure.estimates]
    said = [*summary.unequal_work(analysis)]
    said += [text for measure in judged_by_seeds for text in summary.against_baseline(measure)]
    said += summary.not_measured(analysis)
    if said and name_hardware:
        say(f"On {analysis.section.machine}:", "bold")
    for sentence in said:
        say(sentence)
    if summary.unmeasured(analysis):
        say("The report gives the command that measures it.")
    _ranges(analysis)


def _ranges(analysis: Analysis) -> None:
    for group in [group for group in analysis.ranges if group[1:]][:_MOST_TABLES]:
        reward, work = analysis.measures[REWARD], analysis.section.work_of(group[0])
        rows = [
            [
                summary.span(group, setting),
                f"{setting.numbered} ({setting.exactness})",
                wording.gap(reward, setting),
                wording.certainty(reward, setting),
            ]
            for setting in group
        ]
        say()
        run = f"with {work}, run" if work else "run"
        terminal.table(["memory", run, "reward against the baseline", "how sure"], rows, 4)
        say()
