"""Everything that is worked out from one section's runs, for the text, table and plots to share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from grpo_frontier.lab.report.contrasts import Contrast, contrasts, knowing_what_is_idle
from grpo_frontier.lab.report.importance import Importance, importances
from grpo_frontier.lab.report.measures import Measure, measures_of
from grpo_frontier.lab.report.noise import Noise
from grpo_frontier.lab.report.picks import Pick, dominated, picks
from grpo_frontier.lab.report.settings import Section, Setting


@dataclass(frozen=True)
class Analysis:
    section: Section
    measures: dict[str, Measure]
    picks: list[Pick]
    beaten: dict[Setting, Setting]
    contrasts: list[Contrast]
    importances: dict[Measure, dict[str, Importance]]

    @classmethod
    def of(cls, section: Section, objectives: Mapping[str, str], noise: Noise) -> Self:
        measures = measures_of(section, objectives, noise)
        compared = contrasts(section, measures)
        measures = [knowing_what_is_idle(measure, compared) for measure in measures]
        beaten = dominated(section.feasible, measures)
        return cls(
            section,
            {measure.name: measure for measure in measures},
            picks(section, measures, beaten),
            beaten,
            compared,
            {measure: importances(section, measure, compared) for measure in measures},
        )

    def state_of(self, setting: Setting) -> str:
        if not setting.trial.feasible:
            return "infeasible"
        return "beaten" if setting in self.beaten else "standing"

    def won_by(self, setting: Setting) -> list[Pick]:
        return [pick for pick in self.picks if pick.setting is setting]

    def foremost(self, settings: list[Setting], count: int) -> list[Setting]:
        """As many as a plot has room for: the picks, then the undominated, in the table's order."""
        ranked = sorted(
            settings, key=lambda s: (not self.won_by(s), not s.trial.feasible, s in self.beaten)
        )
        return sorted(ranked[:count], key=lambda setting: setting.number)
