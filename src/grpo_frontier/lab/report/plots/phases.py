"""Each setting's peak in each phase, which says where saving memory would help."""

from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.plots.sheet import ALARM, COLOURS, INK, Sheet, inches
from grpo_frontier.lab.report.settings import Setting
from grpo_frontier.lab.results.frontier import tightest_phase
from grpo_frontier.records.metrics import PHASES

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
    budgets = [mib for mib in section.budgets_mib() if mib < 2 * highest][:1]
    scale = _FILL / max([highest, *budgets])

    caption = "The dark bar sets the run's peak: only a saving in that phase lowers it."
    caption += " The dashed line is the budget." if budgets else ""
    if any(not setting.finished for setting in settings):
        caption += " × marks where a run ran out of memory."
    sheet = Sheet(section, "Peak memory by phase (MiB)", caption)
    sheet.count(len(settings), len(known))
    (axes,) = sheet.rows([s.numbered for s in settings], 0.25, below=0.15)
    width = axes.get_position().width / len(phases)
    axes.set_xlim(0, len(phases))
    axes.set_axis_off()
    for column, phase in enumerate(phases):
        axes.text(column, -1.05, phase, va="center", weight="bold")
        for mib in budgets:
            axes.axvline(column + mib * scale, color=ALARM, ls="--", lw=1)
        for row, setting in enumerate(settings):
            if (mib := _peaks(setting).get(phase, 0)) == 0:
                continue
            tightest = phase == tightest_phase(setting.trial)
            stopped = tightest and not setting.finished
            colour = ALARM if stopped else COLOURS[0] if tightest else "#cfe2ee"
            axes.barh(row, mib * scale, 0.78, left=column, color=colour)
            text = f"{mib:,.0f} ×" if stopped else f"{mib:,.0f}"
            inside = inches(text, 8.5) + 0.08 < mib * scale * width
            start = column + 0.03 + (0 if inside else mib * scale)
            ink = "white" if tightest and inside else INK
            axes.text(start, row, text, va="center_baseline", size=8.5, color=ink)
    return sheet


def _peaks(setting: Setting) -> dict[str, float]:
    summary = setting.trial.summary
    return {name: summary[phase.peak] for name, phase in PHASES.items() if phase.peak in summary}
