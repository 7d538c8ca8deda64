"""The budget line of a frontier figure, and the settings that did not fit under it."""

from matplotlib.axes import Axes

from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.measures import (
    MEMORY,
    Measure,
)
from grpo_frontier.lab.report.plots.marks import LEFT, LEGEND
from grpo_frontier.lab.report.plots.sheet import (
    ALARM,
    MARGIN,
    WIDTH,
    Sheet,
)
from grpo_frontier.lab.report.settings import Setting

MOST_STOPPED = 6
_MOST_BUDGETS = 3


def budgets_near(analysis: Analysis, measure: Measure, values: list[float]) -> list[float]:
    """Not one so far above every run that it would squeeze them into a corner."""
    limits = analysis.section.budgets_mib(measure.name) if measure.unit == "MiB" else []
    return [limit for limit in limits if limit < 3 * max(values)][:_MOST_BUDGETS]


def budget_line(axes: Axes, mib: float, upright: bool) -> list[tuple[float, float]]:
    (left, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    ends = [(mib, bottom), (mib, top)] if upright else [(left, mib), (right, mib)]
    axes.plot(*zip(*ends, strict=True), color=ALARM, ls="--", lw=1.2, zorder=2)
    axes.annotate(
        f"budget {mib / 1024:g} GiB",
        ends[1],
        (4, -4) if upright else (-4, 4),
        textcoords="offset points",
        rotation=90 * upright,
        ha="left" if upright else "right",
        va="top" if upright else "bottom",
        color=ALARM,
        size=9,
    )
    return ends


def did_not_fit(sheet: Sheet, below: Axes, stopped: list[Setting], budgets: list[float]) -> None:
    """They have no time to be drawn at, so each gets a row above the plot."""
    shown = stopped if len(stopped) <= MOST_STOPPED else stopped[: MOST_STOPPED - 1]
    width, rows = WIDTH - LEFT - MARGIN, min(len(stopped), MOST_STOPPED)
    axes = sheet.row_panel(LEFT, LEGEND, width, rows)
    low, high = below.get_xlim()
    axes.set(xlim=(low, high), xticks=[], facecolor="#fdf1e9")
    axes.spines[:].set_visible(False)
    axes.set_ylabel("did\nnot fit", rotation=0, ha="right", va="center", color=ALARM, size=9)
    for row in range(rows):
        if row < len(shown):
            trial = shown[row].trial
            mib = trial.summary.get(MEMORY, min([*budgets, high]))
            text = shown[row].label + f" (in {trial.phase})" * bool(trial.phase)
        else:
            text = f"and {len(stopped) - len(shown):,} more"
        share = (mib - low) / (high - low)
        side = -1 if share > 0.5 else 1
        axes.plot(mib, row, marker="X", ms=8, color=ALARM, mew=0, clip_on=False)
        axes.annotate(
            sheet.fitted(text, width * max(share, 1 - share) - 0.2, 9),
            (mib, row),
            (9 * side, 0),
            textcoords="offset points",
            ha="right" if side < 0 else "left",
            va="center",
            size=9,
        )
