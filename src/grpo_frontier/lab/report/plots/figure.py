"""What all plots share: one style, and one width at which they are legible on a phone."""

import functools
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
from matplotlib import font_manager
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from grpo_frontier.lab.report.settings import Section

# Okabe and Ito's colours, which stay apart under colour blindness. Shapes say the same again.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#000000")
MARKERS = ("o", "s", "^", "D", "v", "P")
ALARM, INK, GREY, PALE = "#d55e00", "#1a1d21", "#5c6470", "#c9ced6"
NUMBERS = "{x:,.10g}"
WIDTH, DPI, _FONT = 5.0, 200, "DejaVu Sans"
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a user's $ is a dollar sign
    "text.hinting": "no_hinting",  # hinting is slow, and barely shows at this resolution
    "font.family": _FONT,
    "font.size": 9.5,
    "text.color": INK,
    "axes.edgecolor": PALE,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "grid.color": "#eceef1",
    "xtick.color": GREY,
    "ytick.color": GREY,
    "legend.frameon": False,
    "legend.handlelength": 1.2,
    "legend.columnspacing": 1.0,
    "legend.handletextpad": 0.4,
}


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    caption: str
    png: bytes
    place: str  # on the page: "answer" or "curves". Any other is only a file


class Sheet:
    """A figure whose heading lets it stand alone."""

    def __init__(self, section: Section, title: str, height: float) -> None:
        self.title, self.caption = title, ""
        self.figure = Figure((WIDTH, height + 0.5), DPI)
        self.figure.set_layout_engine("constrained", rect=(0, 0, 1, height / (height + 0.5)))
        FigureCanvasAgg(self.figure)
        self.axes = self.figure.subplots()
        where = f"{section.workload}, on {section.machine if section.on_gpu else 'a CPU'}"
        for text, top, style in (
            (cut(title, 47), 0.2, {"weight": "bold", "size": 11}),
            (cut(where, 66), 0.41, {"color": GREY}),
        ):
            self.figure.text(0.01, 1 - top / (height + 0.5), text, **style)

    def legend(self, title: str | None = None) -> None:
        """Under the plot, of what is labelled, in as many columns as fit."""
        handles, labels = self.axes.get_legend_handles_labels()
        labels = [cut(label, 55) for label in labels]
        widths = [len(label) + 6 for label in labels]
        columns = len(labels) if sum(widths) < 68 else 63 // max(widths)
        if labels:
            self.figure.legend(
                handles,
                labels,
                loc="outside lower left",
                ncols=columns,
                title=title,
                alignment="left",
            )

    def png(self) -> bytes:
        file = io.BytesIO()
        self.figure.savefig(file, format="png", pil_kwargs={"compress_level": 3})
        return file.getvalue()


@contextmanager
def house_style() -> Iterator[None]:
    """Ignore the user's matplotlibrc, which may for example send text through TeX."""
    with mpl.rc_context():
        mpl.rcdefaults()
        mpl.rcParams.update(_STYLE)
        yield


def cut(text: str, letters: int) -> str:
    """With the characters spelt out that the font lacks, which would be identical boxes."""
    text = "".join(c if ord(c) in _glyphs() else ascii(c)[1:-1] for c in text)
    return text if len(text) <= letters else text[: letters - 1] + "…"


@functools.cache
def _glyphs() -> frozenset[int]:
    return frozenset(font_manager.get_font(font_manager.findfont(_FONT)).get_charmap())
