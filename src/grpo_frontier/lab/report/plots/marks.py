"""How a setting is shown in a frontier plot: its mark, its number, and its row in the key."""

import textwrap
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from grpo_frontier.lab.report import knobs
from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.measures import MEMORY, Measure
from grpo_frontier.lab.report.plots.sheet import (
    COLOURS,
    GREY,
    INK,
    MARKERS,
    WIDTH,
    Sheet,
    printable,
)
from grpo_frontier.lab.report.settings import Setting
from grpo_frontier.lab.report.wording import listed

NOISE = "#e6ecf3"
_PLATE = {"facecolor": "white", "alpha": 0.7, "lw": 0, "pad": 0.3}  # hides a line under a number
_TITLES: dict[str, Any] = {"size": 9, "color": COLOURS[0]}
_LINE, _COLUMN = 0.19, 1.5  # inches, in the key


def point(setting: Setting, x: Measure, y: Measure) -> tuple[float, float]:
    return x.of(setting), max(y.of(setting), y.floor)


class Marks:
    """Each value of the key that moved memory most has its own colour and shape."""

    def __init__(self, analysis: Analysis) -> None:
        self.analysis, section = analysis, analysis.section
        self._key, self._values = "", list[knobs.Value]()
        moved = next((by_key for m, by_key in analysis.importances.items() if m.name == MEMORY), {})
        for key in sorted(moved, key=lambda key: -(moved[key].size or 0)):
            if all(key in setting.knobs for setting in section.finished):
                values = list(dict.fromkeys(setting.knobs[key] for setting in section.finished))
                if 1 < len(values) <= len(COLOURS):
                    default = knobs.defaults().get(key)
                    self._key, self._values = key, sorted(values, key=lambda v: v != default)
                    break

    def _kind(self, setting: Setting) -> tuple[str, int]:
        index = self._values.index(setting.knobs[self._key]) if self._key else 0
        return self.analysis.state_of(setting), index

    def _text_style(self, setting: Setting) -> dict[str, Any]:
        colour = INK if self.analysis.state_of(setting) == "standing" else GREY
        weight = "bold" if setting in self.analysis.titles else "normal"
        return {"size": 9, "color": colour, "weight": weight}

    def draw(self, axes: Axes, settings: list[Setting], x: Measure, y: Measure) -> None:
        groups = defaultdict(list)
        for setting in settings:
            groups[self._kind(setting)].append(point(setting, x, y))
        for (state, index), points in groups.items():
            style = _marker(state, index)
            style["ms"] *= 0.55 if len(settings) > 60 and state != "standing" else 1
            axes.plot(*zip(*points, strict=True), **style, zorder=4 if state == "standing" else 3)

    def legend(self, sheet: Sheet, settings: list[Setting]) -> None:
        """It explains the colours first, and then the other marks."""
        states = {self.analysis.state_of(setting) for setting in settings}
        goods = listed(measure.good for measure in self.analysis.aims)
        others: list[Artist] = []
        if "standing" in states:
            others += [Line2D([], [], color=GREY, lw=1.1, label="unbeaten in these two")]
            others += [Patch(color=NOISE, label="within the noise")]
        labels = {"standing": f"frontier of {goods}", "beaten": "off it"}
        labels |= {"offered": "fits, but is lossy", "infeasible": "fails a constraint"}
        for state, label in labels.items():
            if state in states:
                others += [Line2D([], [], label=label, **_marker(state, 0, GREY))]
        names = enumerate(knobs.name({self._key: value}) for value in self._values)
        if colours := [Line2D([], [], label=name, **_marker("standing", n)) for n, name in names]:
            sheet.legend(colours)
        sheet.legend(others)

    def number(
        self, axes: Axes, settings: list[Setting], x: Measure, y: Measure
    ) -> dict[Setting, str]:
        """Write each number to the left of its point, where a frontier has nothing.

        A point too close to an earlier one gets no number. Return the key's column for `x`, which
        says where to find such a point.
        """
        room = 0.12 + 0.1 * len(f"#{max(setting.number for setting in settings)}"), 0.13  # inches
        to_inches = axes.transData + axes.figure.dpi_scale_trans.inverted()
        placed: dict[Setting, Any] = {}
        column = {}
        for setting in (s for s in settings if x.name in s.metrics):
            here = to_inches.transform(at := point(setting, x, y))
            near = next((s for s in placed if all(abs(placed[s] - here) < room)), None)
            column[setting] = x.show(setting) + (f", by #{near.number}" if near else "")
            if not near:
                placed[setting] = here
                text = _starred(f"#{setting.number}", setting)
                label = axes.annotate(text, at, (-6, 0), "data", "offset points", bbox=_PLATE)
                label.set(ha="right", va="center_baseline", zorder=5, **self._text_style(setting))
        return column

    def key(
        self, sheet: Sheet, settings: list[Setting], columns: Mapping[str, Mapping[Setting, str]]
    ) -> None:
        """Each setting gets a row, with its name, the titles that it won and its metrics."""
        lefts = [WIDTH - _COLUMN * (len(columns) - index) for index in range(len(columns))]
        for left, title in zip(lefts, columns, strict=True):
            sheet.write(left, sheet.foot + _LINE / 2, title, size=9, color=GREY)
        sheet.foot += 1.6 * _LINE
        for setting in sorted(settings, key=lambda setting: setting.number):
            mark = _marker(*self._kind(setting))
            sheet.figure.add_artist(Line2D([0.3], [-sheet.foot], **mark))
            style = self._text_style(setting)
            for left, column in zip(lefts, columns.values(), strict=True):
                sheet.write(left, sheet.foot, column.get(setting, ""), size=9, color=style["color"])
            titles = ", ".join(self.analysis.titles.get(setting, []))
            titles += self.analysis.section.work_of(setting, " (with {})") if titles else ""
            name = printable(_starred(setting.numbered, setting))
            for text, look in ((name, style), (titles, _TITLES)):
                letters = int((lefts[0] - 0.5) * (12 if look.get("weight") == "bold" else 14))
                for line in textwrap.wrap(text, letters, max_lines=3, placeholder="…"):
                    sheet.write(0.45, sheet.foot, line, **look)
                    sheet.foot += _LINE
        sheet.foot += 0.05


def _starred(text: str, setting: Setting) -> str:
    return f"{text}*" if setting.time_doubt else text


def _marker(state: str, index: int, colour: str | None = None) -> dict[str, Any]:
    colour = colour or COLOURS[index]
    if state == "infeasible":
        return {"marker": "x", "ls": "", "ms": 7, "color": colour, "mew": 1.5}
    face, edge, size = (colour, "white", 10) if state == "standing" else ("white", colour, 7.5)
    return {"marker": MARKERS[index], "ls": "", "ms": size, "mfc": face, "mec": edge, "mew": 1.3}
