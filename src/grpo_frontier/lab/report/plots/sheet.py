"""A figure's sheet: one style, a heading that lets it stand alone, and panels placed in inches."""

import functools
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from grpo_frontier.lab.report.settings import Section, Setting

# Okabe and Ito's colours, which stay apart under colour blindness. Shapes say the same again.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#000000")
MARKERS = ("o", "s", "^", "D", "v", "P")
ALARM, INK, GREY, PALE = "#d55e00", "#1a1d21", "#5c6470", "#c9ced6"
WIDTH, MARGIN, HEADING = 10.0, 0.2, 0.85  # inches
ROW = 0.27
NUMBERS = FuncFormatter(lambda value, _: f"{value:,.10g}")

_DPI, _FONT = 150, "DejaVu Sans"
_WIDEST_ROW_NAME = 4.7
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a user's $ is a dollar sign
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
}


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    caption: str
    png: bytes


@contextmanager
def house_style() -> Iterator[None]:
    """Whatever the user's matplotlibrc says, such as to send text through TeX."""
    with mpl.rc_context():
        mpl.rcdefaults()
        mpl.rcParams.update(_STYLE)
        yield


def printable(text: str) -> str:
    """With the characters that the font lacks spelt out, and not drawn as identical boxes."""
    return "".join(c if c == "\n" or ord(c) in _glyphs() else ascii(c)[1:-1] for c in text)


@functools.cache
def _glyphs() -> frozenset[int]:
    return frozenset(font_manager.get_font(font_manager.findfont(_FONT)).get_charmap())


class Sheet:
    def __init__(self, section: Section, title: str, height: float, caption: str) -> None:
        self.title, self.caption, self.height = title, caption, height + HEADING
        self.figure = Figure((WIDTH, self.height), dpi=_DPI)
        self._renderer = FigureCanvasAgg(self.figure).get_renderer()
        self.write(MARGIN, 0.27, title, size=13.5, weight="bold")
        where = f"{section.workload}; {section.machine}"
        self.write(MARGIN, 0.55, self.fitted(where, WIDTH - 2 * MARGIN), color=GREY)

    def write(self, left: float, top: float, text: str, **style: Any) -> None:
        x, y = left / WIDTH, 1 - top / self.height
        self.figure.text(x, y, printable(text), va="center", **style)

    def panel(self, left: float, top: float, width: float, height: float) -> Axes:
        """`top` counts from the foot of the heading."""
        bottom = self.height - HEADING - top - height
        box = (left / WIDTH, bottom / self.height, width / WIDTH, height / self.height)
        return self.figure.add_axes(box)

    def row_names(self, names: Sequence[str], top: float) -> float:
        """Write one name to each `ROW`, and return where the panels may begin."""
        size = 10 if max(self.inches(printable(name)) for name in names) < 3.4 else 8
        names = [self.fitted(name, _WIDEST_ROW_NAME, size) for name in names]
        for index, name in enumerate(names):
            self.write(MARGIN, HEADING + top + ROW * (index + 0.5), name, size=size)
        return MARGIN + max(self.inches(name, size) for name in names) + 0.25

    def row_panel(self, left: float, top: float, width: float, rows: int) -> Axes:
        """A panel whose y is the row's index."""
        axes = self.panel(left, top, width, ROW * rows)
        axes.set(ylim=(rows - 0.5, -0.5), yticks=[])
        return axes

    def inches(self, line: str, size: float = 10) -> float:
        font = font_manager.FontProperties(family=_FONT, size=size)
        return self._renderer.get_text_width_height_descent(line, font, False)[0] / _DPI

    def fitted(self, text: str, inches: float, size: float = 10) -> str:
        text = printable(text)
        while (width := self.inches(text, size)) > inches and len(text) > 2:
            text = text[: min(len(text) - 2, int(len(text) * inches / width))] + "…"
        return text

    def finish(self, name: str) -> Plot:
        png = io.BytesIO()
        self.figure.savefig(png, format="png", dpi=_DPI)
        return Plot(name, self.title, self.caption, png.getvalue())


def numbered(setting: Setting) -> str:
    return f"#{setting.number} {setting.label}"


def of_so_many(shown: int, total: int) -> str:
    """For the end of a caption."""
    return f" It shows {shown} of {total:,} settings, the best first." if shown < total else ""
