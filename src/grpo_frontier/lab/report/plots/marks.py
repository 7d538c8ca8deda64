"""How a setting is drawn in a frontier figure, and the legend that says so."""

from dataclasses import dataclass
from typing import Any

from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from grpo_frontier.lab.report import knobs
from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.measures import (
    MEMORY,
)
from grpo_frontier.lab.report.plots.sheet import (
    COLOURS,
    GREY,
    HEADING,
    MARKERS,
    WIDTH,
    Sheet,
    printable,
)
from grpo_frontier.lab.report.settings import Setting
from grpo_frontier.lab.report.wording import listed

LEFT, LEGEND = 1.05, 0.5  # inches beside and above the panels
_ENTRY = 0.42  # inches of a legend's entry that are not text
NOISE = "#e6ecf3"


@dataclass(frozen=True)
class Palette:
    """A colour and a shape for each value of the key that moved memory most."""

    key: str | None
    values: list[knobs.Value]

    def index(self, setting: Setting) -> int:
        return self.values.index(setting.knobs[self.key]) if self.key else 0


def palette_of(analysis: Analysis) -> Palette:
    settings = analysis.section.finished
    moved = {i.key: i.size or 0 for i in analysis.importances if i.measure.name == MEMORY}
    for key in sorted(analysis.section.keys, key=lambda key: -moved.get(key, 0)):
        if all(key in setting.knobs for setting in settings):
            values = list(dict.fromkeys(setting.knobs[key] for setting in settings))
            if 1 < len(values) <= len(COLOURS):
                default = knobs.defaults().get(key)
                return Palette(key, sorted(values, key=lambda value: value != default))
    return Palette(None, [])


def state_of(analysis: Analysis, setting: Setting) -> str:
    if not setting.trial.feasible:
        return "infeasible"
    return "beaten" if setting in analysis.beaten else "standing"


def marker(index: int, state: str, colour: str | None = None) -> dict[str, Any]:
    colour = colour or COLOURS[index]
    if state == "infeasible":
        return {"marker": "x", "ls": "", "ms": 7, "color": colour, "mew": 1.5}
    face, edge = (colour, "white") if state == "standing" else ("white", colour)
    size = 10 if state == "standing" else 7.5
    return {"marker": MARKERS[index], "ls": "", "ms": size, "mfc": face, "mec": edge, "mew": 1.3}


def legend(sheet: Sheet, analysis: Analysis, settings: list[Setting]) -> None:
    """What the colours say on one line, and what the other marks say on the next."""
    palette, states = palette_of(analysis), {state_of(analysis, setting) for setting in settings}
    colours = _colour_entries(sheet, palette)
    marks: list[Any] = []
    if "standing" in states:
        marks += [Line2D([], [], color=GREY, lw=1.1, label="frontier (lower left is better)")]
        marks += [Patch(color=NOISE, label="no different, within noise")]
    if "beaten" in states:
        goods = listed(measure.good for measure in analysis.measures.values())
        label = sheet.fitted(f"dominated, given {goods}", 2.6 + 1.4 * (len(states) < 3), 9)
        label = "dominated" if label.endswith("…") else label
        marks += [Line2D([], [], label=label, **marker(0, "beaten", GREY))]
    if "infeasible" in states:
        marks += [Line2D([], [], label="fails a constraint", **marker(0, "infeasible", GREY))]
    for row, handles in enumerate(filter(None, (colours, marks))):
        corner = ((LEFT - 0.1) / WIDTH, 1 - (HEADING + 0.02 + 0.24 * row) / sheet.height)
        sheet.figure.legend(
            handles=handles,
            loc="center left",
            bbox_to_anchor=corner,
            ncols=len(handles),
            fontsize=9,
            handlelength=1.3,
            handletextpad=0.5,
            columnspacing=1.4,
        )


def _colour_entries(sheet: Sheet, palette: Palette) -> list[Any]:
    """As `key=value`; or, where those are too long for a line, the key once and then its values."""
    key, handles = str(palette.key), []
    labels = [printable(knobs.name({key: value})) for value in palette.values]
    if sum(sheet.inches(label, 9) + _ENTRY for label in labels) > WIDTH - LEFT:
        handles = [Line2D([], [], ls="", label=f"{key}:")]
        room = (WIDTH - LEFT - sheet.inches(key, 9) - _ENTRY) / len(labels) - _ENTRY
        labels = [sheet.fitted(label.removeprefix(f"{key}="), room, 9) for label in labels]
    marked = enumerate(labels)
    return handles + [Line2D([], [], label=text, **marker(n, "standing")) for n, text in marked]
