"""What follows from the verdicts: the frontier, and what to run in each range of memory."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property

from grpo_frontier.lab.report import hparams
from grpo_frontier.lab.report.measures import (
    ENTROPY_ERROR,
    GRADIENT_ERROR,
    HOST,
    MEMORY,
    QUANTISATION,
    TIME,
    Measure,
    Verdict,
    measures_of,
)
from grpo_frontier.lab.report.noise import Noise
from grpo_frontier.lab.report.settings import Section, Setting, sections
from grpo_frontier.lab.report.sources import Sources
from grpo_frontier.lab.results.comparison import REWARD, canonical, design_of
from grpo_frontier.lab.results.intervals import Design
from grpo_frontier.records.metrics import describe

_USUAL_AIMS = (REWARD, GRADIENT_ERROR, ENTROPY_ERROR, TIME, HOST, MEMORY)


class Analysis:
    def __init__(
        self, section: Section, objectives: Mapping[str, str], noise: Noise, design: Design
    ) -> None:
        self.section, self.design = section, design
        self.measures = measures_of(section, objectives, noise, design)
        self.reward = self.measures.get(REWARD)
        self.asked = [name for name in map(canonical, objectives) if name in self.measures]
        names = self.asked or (_USUAL_AIMS if section.trains else [REWARD])
        self.aims = [measure for measure in self.measures.values() if measure.name in names]
        self.groups = self._comparable()
        self.beaten: dict[Setting, Setting] = {}  # each with the setting that replaces it
        for group in self.groups:
            self.beaten |= self._beaten_in(group)
        self.frontier = [s for group in self.groups for s in group if s not in self.beaten]

    @cached_property
    def picks(self) -> list[list[Setting]]:
        """For each group, what to run as memory grows: each from its own peak to the next one's."""
        memory = self.measures.get(MEMORY)
        found = []
        for group in self.groups:
            rising: list[Setting] = []
            standing = (setting for setting in group if setting not in self.beaten)
            for setting in sorted(standing, key=lambda s: s.metrics.get(MEMORY, 0)):
                if rising and not self._is_preferred(setting, rising[-1]):
                    continue
                if rising and not (memory and memory.verdict(setting, rising[-1]) is Verdict.WORSE):
                    rising.pop()  # a range that is narrower than the noise is none
                rising.append(setting)
            found.append(rising if self.section.trains else rising[-1:])
        return found

    @cached_property
    def named(self) -> list[Setting]:
        """The frontier in the order of the answer: the best that memory can buy comes first."""
        return list(dict.fromkeys([*(s for g in self.picks for s in g[::-1]), *self.frontier]))

    @cached_property
    def differing(self) -> list[Measure]:
        """The measures in which some setting is known to differ from another of its group."""

        def differs(measure: Measure, group: list[Setting]) -> bool:
            known = sorted(filter(measure.can_compare, group), key=measure.of)
            if measure.name == QUANTISATION and 0 < len(known) < len(group):  # the rest have none
                return True
            pairs = [(s, None) for s in known] if measure.noise is None else []
            ends = [(known[0], known[-1])] if known else []
            return any(measure.verdict(*pair).side for pair in (*pairs, *ends))

        return [m for m in self.measures.values() if any(differs(m, g) for g in self.groups)]

    def gains(self, setting: Setting, other: Setting) -> list[Measure]:
        return [m for m in self.aims if m.verdict(setting, other) is Verdict.BETTER]

    def foremost(self, settings: list[Setting], count: int) -> list[Setting]:
        """As many as a plot has room for: the baseline, and those that the answer names first."""
        bases = list(self.reward.baselines.values())[:1] if self.reward else []
        places = {s: place for place, s in enumerate(dict.fromkeys([*bases, *self.named]))}
        ranked = sorted(settings, key=lambda s: (places.get(s, len(places)), not s.trial.feasible))
        return sorted(ranked[:count], key=lambda setting: setting.number)

    def _comparable(self) -> list[list[Setting]]:
        """The settings that may be recommended, by their work and by how they were scored.

        Within a group they are in the order that breaks ties: the more exact, then the best as
        measured in an aim that only seeds can judge, then the nearer to the defaults.
        """
        by_work = any(describe(measure.name).unit in ("MiB", "s") for measure in self.aims)
        groups = defaultdict(list)
        for setting in self.section.feasible:
            if not setting.is_control:
                scoring = self.reward in self.aims and setting.scoring
                groups[by_work and str(setting.trial.work), scoring].append(setting)

        def place(setting: Setting) -> tuple[int, list[float], int]:
            scores = [-measure.merit(setting) for measure in self.aims if measure.noise is None]
            return len(setting.lossy), scores, hparams.departures(setting.values)

        return [sorted(group, key=place) for group in groups.values()]

    def _beaten_in(self, group: list[Setting]) -> dict[Setting, Setting]:
        """Noise is not transitive, so only a setting that is on the frontier puts another off."""
        if len(fitted := [s for s in group if s.is_choice_of_fit]) == 1 and self.section.is_fit:
            return {setting: fitted[0] for setting in group if setting is not fitted[0]}
        places = {setting: place for place, setting in enumerate(group)}

        def replaces(one: Setting, other: Setting) -> bool:
            if any(self._lead(m, one, other) < 0 for m in reversed(self.aims)):
                return False
            if self._risks(one, other) or self._scored_lower(one, other):
                return False
            return places[one] < places[other] or bool(self.gains(one, other))

        beaten: dict[Setting, Setting] = {}
        while group:
            unbeaten = (s for s in group if not any(replaces(other, s) for other in group))
            winner = next(unbeaten, group[0])
            beaten |= {setting: winner for setting in group if replaces(winner, setting)}
            group = [s for s in group if s is not winner and s not in beaten]
        return beaten

    def _lead(self, measure: Measure, one: Setting, other: Setting) -> int:
        """By the verdict. Where seeds are too few for one, an objective goes by its measured value.
        A setting that lacks a metric trails those that have it."""
        if lead := (measure.name in one.metrics) - (measure.name in other.metrics):
            return lead
        verdict = measure.verdict(one, other)
        if verdict is Verdict.TOO_FEW and measure.name in self.asked:
            mine, theirs = measure.merit(one), measure.merit(other)
            return (mine > theirs) - (mine < theirs)
        return verdict.side

    def _risks(self, one: Setting, other: Setting) -> bool:
        """Whether to keep the other beside it, although no verdict between the two says so.

        Unless `one` is better in reward, that is so if it is lossy in all the other's ways and one
        more, if it alone is worse than the baseline, or if it is otherwise lossy and scored less.
        """
        if self.reward and self.reward.verdict(one, other) is Verdict.BETTER:
            return False
        mine, theirs = one.lossy.items(), other.lossy.items()
        # A lossier setting's higher score keeps it on the frontier, but does not make it the safer.
        if mine > theirs or (not mine < theirs and self._scored_lower(one, other)):
            return True
        return any(
            m.verdict(one) is Verdict.WORSE and m.verdict(other) is not Verdict.WORSE
            for m in self.aims
            if m.noise is None
        )

    def _scored_lower(self, one: Setting, other: Setting) -> bool:
        """As measured, and perhaps for a reason, since the two do not train alike."""
        is_lower = any(m.merit(one) < m.merit(other) for m in self.aims if m.noise is None)
        return is_lower and one.training != other.training

    def _is_preferred(self, one: Setting, other: Setting) -> bool:
        """Where both fit. The safer, or else the first of the aims in which they differ decides."""
        leads = filter(None, (self._lead(measure, one, other) for measure in self.aims))
        return not self._risks(one, other) and (self._risks(other, one) or next(leads, 0) > 0)


def analyses(sources: Sources, noise: Noise) -> list[Analysis]:
    """One for each kind of hardware. Their intervals hold together, and allow for the settings
    that a sweep has still to run and for each look that it may have taken."""
    found = sections(sources.runs)
    specs = [setting.spec for section in found for setting in section.settings]
    count = max([len(specs), *(record.planned for record in sources.sweeps)])
    stops = [seeds for record in sources.sweeps for seeds in record.looks]
    looks = range(min(stops, default=1), max(stops, default=0) + 1)
    design = design_of(specs, count, sources.objectives, looks)
    return [Analysis(section, sources.objectives, noise, design) for section in found]
