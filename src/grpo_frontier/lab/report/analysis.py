"""Everything that is worked out from one section's runs, for the text, table and plots to share."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache, cached_property

from grpo_frontier.lab.report import picks
from grpo_frontier.lab.report.contrasts import Contrast, contrasts
from grpo_frontier.lab.report.importance import Importance, importances
from grpo_frontier.lab.report.measures import (
    HOST,
    MEMORY,
    TIME,
    Measure,
    Verdict,
    canonical,
    measures_of,
)
from grpo_frontier.lab.report.noise import Noise
from grpo_frontier.lab.report.settings import Section, Setting, sections
from grpo_frontier.lab.report.sources import Sources
from grpo_frontier.lab.results.comparison import REWARD

_TITLES = {MEMORY: "leanest", TIME: "fastest", REWARD: "highest reward"}


class Analysis:
    def __init__(self, section: Section, objectives: Mapping[str, str], noise: Noise) -> None:
        self.section = section
        self.measures = {item.name: item for item in measures_of(section, objectives, noise)}
        # The frontier's metrics: the sweep's objectives, or else all of them.
        asked = [name for name in map(canonical, objectives) if name in self.measures]
        self.aims = [self.measures[name] for name in dict.fromkeys(asked or self.measures)]
        self.beaten = picks.beaten(section.feasible, {item.name: item.aim for item in self.aims})
        self.frontier = [setting for setting in section.feasible if setting not in self.beaten]
        by_work = defaultdict(list)
        for setting in section.feasible:
            by_work[str(setting.trial.work)].append(setting)
        self.like_work = list(by_work.values())
        self.within_noise_of = cache(self._within_noise_of)

    @cached_property
    def leads(self) -> list[picks.Lead]:
        ranked = [item for item in self.measures.values() if item.name != HOST]
        found = (picks.lead(group, measure) for group in self.like_work for measure in ranked)
        return [lead for lead in found if lead]

    @cached_property
    def titles(self) -> dict[Setting, list[str]]:
        won = defaultdict(list)
        for lead in self.leads:
            if not lead.close:
                won[lead.best].append(title_of(lead.measure))
        return dict(won)

    @cached_property
    def ranges(self) -> list[list[Setting]]:
        """What to run as memory grows, for each group of settings that compare in reward."""
        if not (self.section.trains and {MEMORY, REWARD} <= self.measures.keys()):
            return []
        groups = defaultdict(list)
        for setting in self.section.having(MEMORY, REWARD):
            if setting.trial.feasible:
                groups[str(setting.trial.work), setting.scoring].append(setting)
        return [picks.by_memory(group, self.measures) for group in groups.values() if group[1:]]

    @cached_property
    def named(self) -> list[Setting]:
        """The settings that the answer gives a command for."""
        named = [*(s for group in self.ranges for s in group), *self.titles, *self.frontier]
        if all(setting.lossy for setting in named):
            exact = [s for s in self.section.having(MEMORY) if s.trial.feasible and not s.lossy]
            by_peak = sorted(picks.unbeaten(exact, self.measures), key=lambda s: s.metrics[MEMORY])
            named += by_peak[:1]
        return list(dict.fromkeys(named))

    @cached_property
    def contrasts(self) -> list[Contrast]:
        """Where settings have names, many keys change at once, and no pair says what one did."""
        return [] if self.section.has_names else contrasts(self.section, [*self.measures.values()])

    @cached_property
    def importances(self) -> dict[Measure, dict[str, Importance]]:
        measures = [] if self.section.has_names else self.measures.values()
        return {item: importances(self.section, item, self.contrasts) for item in measures}

    @cached_property
    def keys_by_importance(self) -> list[str]:
        """One order for the text and the plot: by each metric's largest change, summed."""
        weights = dict.fromkeys(self.section.keys, 0.0)
        for by_key in self.importances.values():
            largest = max((item.size or 0 for item in by_key.values()), default=0) or 1
            for key, item in by_key.items():
                weights[key] += (item.size or 0) / largest
        return sorted(weights, key=lambda key: -weights[key])

    def _within_noise_of(self, setting: Setting) -> Setting | None:
        """For a beaten setting, its winner if that is clearly ahead in nothing. For one on the
        frontier, another there that it is clearly ahead of in nothing."""

        def level(one: Setting, other: Setting) -> bool:
            return all(
                item.verdict(one, other) in (Verdict.SAME, Verdict.WORSE) for item in self.aims
            )

        if winner := self.beaten.get(setting):
            return winner if level(winner, setting) else None
        alternatives = (
            s for s in self.frontier if s is not setting and s.trial.work == setting.trial.work
        )
        return next(
            (alternative for alternative in alternatives if level(setting, alternative)), None
        )

    def state_of(self, setting: Setting) -> str:
        if not setting.trial.feasible:
            return "offered" if setting.is_offered else "infeasible"
        return "beaten" if setting in self.beaten else "standing"

    def foremost(self, settings: list[Setting], count: int) -> list[Setting]:
        """As many as a plot has room for: those that the answer names first."""
        places = {setting: place for place, setting in enumerate(self.named)}
        ranked = sorted(settings, key=lambda s: (places.get(s, len(places)), not s.trial.feasible))
        return sorted(ranked[:count], key=lambda setting: setting.number)


def analyses(sources: Sources, noise: Noise) -> list[Analysis]:
    return [Analysis(section, sources.objectives, noise) for section in sections(sources.runs)]


def title_of(measure: Measure) -> str:
    return _TITLES.get(
        measure.name, f"{'lowest' if measure.sign > 0 else 'highest'} {measure.title}"
    )
