"""A run's result as a notebook shows it: a table, and its reward curves."""

from collections.abc import Mapping
from html import escape

from grpo_frontier.records.metrics import describe

_FIGURES = ("reward/eval_before", "reward/eval_after", "memory/peak_mib", "time/step_s")
_CURVES = {"reward/mean": ("training", "#0072b2"), "eval/reward": ("held-out", "#d55e00")}
_LEFT, _RIGHT, _TOP, _BOTTOM = 68, 410, 28, 160  # of the plot, in pixels
_MOST_DOTS = 50


def as_html(
    facts: Mapping[str, object],
    summary: Mapping[str, float],
    curves: Mapping[str, Mapping[int, float]],
) -> str:
    rows = {name: value for name, value in facts.items() if value is not None}
    for name in _FIGURES:
        if (value := summary.get(name)) is not None:
            digits = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
            rows[name] = f"{digits} {describe(name).unit}"
    left = 'style="text-align:left;overflow-wrap:anywhere"'
    cells = (
        f'<tr><th style="text-align:left">{escape(name)}</th><td {left}>{escape(str(x))}</td></tr>'
        for name, x in rows.items()
    )
    drawn = {name: curves[name] for name in _CURVES if name in curves}
    return f"<table>{''.join(cells)}</table>{_plot(drawn) if drawn else ''}"


def _plot(curves: Mapping[str, Mapping[int, float]]) -> str:
    values = [value for curve in curves.values() for value in curve.values()]
    low, last = min(values), max(1, *map(max, curves.values()))
    high = max(values) if max(values) > low else low + 1

    def text(x: float, y: float, words: str, anchor: str, color: str = "currentColor") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{color}">{words}</text>'

    parts = [
        f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="gray"/>',
        text(_LEFT - 8, _TOP + 4, f"{high:.3g}", "end"),
        text(_LEFT - 8, _BOTTOM + 4, f"{low:.3g}", "end"),
        text(_LEFT, _BOTTOM + 18, "0", "middle"),
        text(_RIGHT, _BOTTOM + 18, f"step {last}", "end"),
    ]
    for place, (name, curve) in enumerate(curves.items()):
        label, color = _CURVES[name]
        xs = [_LEFT + (_RIGHT - _LEFT) * step / last for step in curve]
        ys = [_BOTTOM - (_BOTTOM - _TOP) * (y - low) / (high - low) for y in curve.values()]
        points = [f"{x:.1f} {y:.1f}" for x, y in zip(xs, ys, strict=True)]
        dots = "".join(f"M{point}h0" for point in points if len(points) <= _MOST_DOTS)
        stroke = f'fill="none" stroke="{color}" stroke-linecap="round"'
        parts += [
            f'<path d="M{"L".join(points)}" {stroke} stroke-width="1.5"/>',
            f'<path d="{dots}" {stroke} stroke-width="6"/>',
            text(_LEFT + 130 * place, 14, f"{label} reward", "start", color),
        ]
    size = 'viewBox="0 0 420 184" width="420" style="max-width:100%;font:12px sans-serif"'
    return f'<svg role="img" aria-label="Reward by step" {size}>{"".join(parts)}</svg>'
