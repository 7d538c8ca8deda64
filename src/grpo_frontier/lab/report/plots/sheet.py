"""A plot's sheet: one style, a heading that lets it stand alone, and parts that stack downwards."""

import functools
import io
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter
from matplotlib.transforms import Bbox

from grpo_frontier.lab.report.settings import Section

# Okabe and Ito's colours, which stay apart under colour blindness. Shapes say the same again.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#000000")
MARKERS = ("o", "s", "^", "D", "v", "P")
ALARM, INK, GREY, PALE, LIGHT = "#d55e00", "#1a1d21", "#5c6470", "#c9ced6", "#9fc5dd"
WIDTH, MARGIN, LEFT, ROW = 10.0, 0.2, 1.05, 0.27  # inches, like every length here
NUMBERS = FuncFormatter(lambda value, _: f"{value:,.10g}")

_DPI, _FONT = 150, "DejaVu Sans"
_WIDEST_ROW_NAME = 4.7
_ENTRY = 0.42  # of a legend's entry, beside its text
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a user's $ is a dollar sign
    "text.hinting": "no_hinting",  # hinting is slow, and barely shows at this resolution
    "font.family": _FONT,
    "font.size": 10,
    "text.color": INK,
    "axes.edgecolor": PALE,
    "axes.labelcolor": INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.titley": 1.0,
    "grid.color": "#eceef1",
    "xtick.color": PALE,
    "ytick.color": PALE,
    "xtick.labelcolor": GREY,
    "ytick.labelcolor": GREY,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "legend.handlelength": 1.3,
    "legend.handletextpad": 0.5,
    "legend.columnspacing": 1.4,
}


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    caption: str
    png: bytes
    narrow: bytes = b""  # the same for a phone


@contextmanager
def house_style() -> Iterator[None]:
    """Ignore the user's matplotlibrc, which may for example send text through TeX."""
    with mpl.rc_context():
        mpl.rcdefaults()
        mpl.rcParams.update(_STYLE)
        yield


def printable(text: str) -> str:
    """Spell out the characters that the font lacks, which would be drawn as identical boxes."""
    return "".join(c if c == "\n" or ord(c) in _glyphs() else ascii(c)[1:-1] for c in text)


@functools.cache
def _glyphs() -> frozenset[int]:
    return frozenset(font_manager.get_font(font_manager.findfont(_FONT)).get_charmap())


@functools.lru_cache(1024)
def inches(line: str, size: float = 10) -> float:
    font = font_manager.FontProperties(family=_FONT, size=size)
    return RendererAgg(1, 1, _DPI).get_text_width_height_descent(line, font, False)[0] / _DPI


def fitted(text: str, room: float, size: float = 10) -> str:
    text = printable(text)
    while (width := inches(text, size)) > room and len(text) > 2:
        text = text[: min(len(text) - 2, int(len(text) * room / width))] + "…"
    return text


class Sheet:
    """Each part goes under the last, at `foot`. A layout engine would draw everything twice."""

    def __init__(self, section: Section, title: str, caption: str, width: float = WIDTH) -> None:
        self.title, self.caption, self.width, self.foot = title, caption, width, 0.85
        self.figure = Figure((1, 1), dpi=_DPI)  # so that its coordinates are inches
        self.write(MARGIN, 0.27, title, size=min(13.5, 2.4 * width), weight="bold")
        where = f"{section.workload}; {section.machine}"
        self.write(MARGIN, 0.55, fitted(where, width - 2 * MARGIN), color=GREY)

    def write(self, left: float, top: float, text: str, **style: Any) -> None:
        self.figure.text(left, -top, printable(text), va="center", **style)

    def panels(
        self,
        height: float,
        widths: Sequence[float | None] = (None,),
        left: float = LEFT,
        right: float = MARGIN,
        gap: float = 0.15,
        below: float = 0.6,
    ) -> list[Axes]:
        """Those without a width share what is left. `below` is room for ticks and labels."""
        spare = self.width - left - right - gap * (len(widths) - 1) - sum(filter(None, widths))
        bottom, panels = self.foot + height, []
        for width in (given or spare / widths.count(None) for given in widths):
            panels.append(self.figure.add_axes((left, -bottom, width, height)))
            left += width + gap
        self.foot = bottom + below
        return panels

    def rows(self, names: Sequence[str], above: float, **layout: Any) -> list[Axes]:
        """Panels whose y is the index of a name. The names are written at their left."""
        size = 10 if max(inches(printable(name)) for name in names) < 3.4 else 8
        names = [fitted(name, _WIDEST_ROW_NAME, size) for name in names]
        self.foot += above
        for row, name in enumerate(names):
            self.write(MARGIN, self.foot + ROW * (row + 0.5), name, size=size)
        left = MARGIN + max(inches(name, size) for name in names) + 0.25
        panels = self.panels(ROW * len(names), left=left, **layout)
        for axes in panels:
            axes.set(ylim=(len(names) - 0.5, -0.5), yticks=[])
        return panels

    def legend(self, handles: Sequence[Artist], left: float = LEFT) -> None:
        """It takes one line if that is enough, and otherwise as many columns as fit."""
        room = self.width - left
        labels = [fitted(str(handle.get_label()), room - _ENTRY, 9) for handle in handles]
        widths = [inches(label, 9) + _ENTRY for label in labels]
        columns = len(labels) if sum(widths) < room else int(room / max(widths)) or 1
        corner = (left - 0.15, 0.15 - self.foot)
        self.figure.legend(handles, labels, loc="upper left", bbox_to_anchor=corner, ncols=columns)
        self.foot += 0.05 + 0.19 * math.ceil(len(labels) / columns)

    def count(self, shown: int, total: int) -> None:
        """Say in the caption if some settings are left out."""
        if shown < total:
            self.caption += f" It shows {shown} of {total:,} settings, the best first."

    def finish(self, name: str) -> Plot:
        for axes in self.figure.axes:
            for label in axes.get_xticklabels():
                if label.get_window_extent().x1 > self.width * _DPI:  # the edge would cut it
                    label.set_visible(False)
        png, box = io.BytesIO(), Bbox.from_extents(0, -self.foot, self.width, 0)
        self.figure.savefig(png, format="png", bbox_inches=box, pil_kwargs={"compress_level": 2})
        return Plot(name, self.title, self.caption, png.getvalue())


def entry(label: str, index: int, **style: Any) -> Line2D:
    """A legend's entry for the series of that index."""
    return Line2D([], [], color=COLOURS[index], marker=MARKERS[index], label=label, **style)


def bars(
    axes: Axes, title: str, values: Sequence[float], texts: Sequence[str], **style: Any
) -> None:
    """A column of bars in a panel of `Sheet.rows`, each followed by its text."""
    drawn = axes.barh(range(len(values)), values, 0.7, **style)
    axes.bar_label(drawn, list(texts), padding=3, size=9)
    axes.set(xticks=[], title=title)
    axes.spines["bottom"].set_visible(False)
