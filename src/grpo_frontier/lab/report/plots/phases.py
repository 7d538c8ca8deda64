"""Each setting's peak in each phase, which says where saving memory would help."""

from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.measures import MEMORY
from grpo_frontier.lab.report.plots.sheet import (
    ALARM,
    COLOURS,
    HEADING,
    INK,
    MARGIN,
    ROW,
    WIDTH,
    Sheet,
    numbered,
    of_so_many,
)
from grpo_frontier.lab.report.settings import Setting
from grpo_frontier.lab.results.frontier import tightest_phase
from grpo_frontier.metrics import PHASES

_MOST_ROWS = 20
_FILL = 0.92  # of a column, for the longest bar


def peaks_by_phase(analysis: Analysis) -> Sheet | None:
    section = analysis.section
    known = [s for s in section.settings if s.trial.status in ("ok", "oom") and _peaks(s)]
    settings = analysis.foremost(known, _MOST_ROWS)
    if not settings:
        return None
    phases = [phase for phase in PHASES if any(phase in _peaks(s) for s in settings)]
    highest = max(max(_peaks(setting).values()) for setting in settings)
    budgets = [mib for mib in section.budgets_mib(MEMORY) if mib < 2 * highest][:1]
    scale = _FILL / max([highest, *budgets])

    caption = "The dark bar sets the run's peak: only a saving in that phase lowers it."
    caption += " The dashed line is the budget." * bool(budgets)
    if any(not setting.finished for setting in settings):
        caption += " × marks where a run ran out of memory."
    caption += of_so_many(len(settings), len(known))
    sheet = Sheet(section, "Peak memory by phase (MiB)", 0.4 + ROW * len(settings), caption)
    left = sheet.row_names([numbered(setting) for setting in settings], 0.25)
    width = WIDTH - left - MARGIN
    axes = sheet.row_panel(left, 0.25, width, len(settings))
    axes.set_xlim(0, len(phases))
    axes.set_axis_off()
    for column, phase in enumerate(phases):
        sheet.write(left + width * column / len(phases), HEADING + 0.1, phase, weight="bold")
        for mib in budgets:
            axes.axvline(column + mib * scale, color=ALARM, ls="--", lw=1)
        for row, setting in enumerate(settings):
            if (mib := _peaks(setting).get(phase, 0)) == 0:
                continue
            tightest = phase == tightest_phase(setting.trial)
            stopped = tightest and not setting.finished
            colour = ALARM if stopped else COLOURS[0] if tightest else "#cfe2ee"
            axes.barh(row, mib * scale, 0.78, left=column, color=colour)
            text = f"{mib:,.0f}{' ×' * stopped}"
            inside = sheet.inches(text, 8.5) + 0.08 < mib * scale * width / len(phases)
            start = column + 0.03 + (0 if inside else mib * scale)
            ink = "white" if tightest and inside else INK
            axes.text(start, row, text, va="center_baseline", size=8.5, color=ink)
    return sheet


def _peaks(setting: Setting) -> dict[str, float]:
    summary = setting.trial.summary
    return {name: summary[phase.peak] for name, phase in PHASES.items() if phase.peak in summary}
