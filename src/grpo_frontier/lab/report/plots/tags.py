"""Labels beside their points, each put where it covers the least."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from grpo_frontier.lab.report.plots.sheet import COLOURS, GREY, Sheet, printable

Points = NDArray[np.float64]  # [..., (x, y)], or for boxes [..., (x0, y0, x1, y1)]
_SIZE, _LEADING = 9, 11  # all lengths here are in typographic points
_CLEARANCE = 5.5  # around a marker
_REACHES = (8, 17, 28, 42, 58, 78, 102, 130)
_ANGLES = np.linspace(0, 2 * math.pi, 24, endpoint=False)
_ALONG = np.linspace(0.05, 1, 16)  # where a leader is tested for what it crosses
_ROUNDS = 3  # after the first, each label moves in the light of all the others
_CROWD = 40  # with more markers than this, leaders may cross them


@dataclass(frozen=True)
class Tag:
    x: float
    y: float
    text: str
    colour: str
    bold: bool = False
    note: str = ""  # under the text, in plain type

    @property
    def rows(self) -> list[tuple[str, bool, str]]:
        rows = [(row, self.bold, self.colour) for row in printable(self.text).splitlines()]
        return rows + [(row, False, COLOURS[0]) for row in printable(self.note).splitlines()]


@dataclass(frozen=True)
class _Places:
    """Where one label could go."""

    origin: Points
    reaches: Points  # [places]
    leaders: Points  # [places, along, 2], from the point to the box
    boxes: Points  # [places, 4]
    costs: Points  # [places], from all but the other labels


def place(
    sheet: Sheet,
    axes: Axes,
    tags: Sequence[Tag],
    markers: Sequence[tuple[float, float]],
    lines: Sequence[Sequence[tuple[float, float]]] = (),
) -> None:
    """The axes' limits must be final."""
    scale = 72 / sheet.figure.dpi

    def on_sheet(points: Sequence[tuple[float, float]]) -> Points:
        return axes.transData.transform(np.reshape(points, (-1, 2))) * scale

    frame, dots = np.array(axes.bbox.extents) * scale, on_sheet(markers)
    written = [np.array(text.get_window_extent().extents) * scale for text in axes.texts]
    fixed = np.vstack([np.hstack([dots - _CLEARANCE, dots + _CLEARANCE]), *written])
    strokes = np.vstack([np.empty((0, 2)), *(_traced(on_sheet(line)) for line in lines)])
    options = [
        _places(on_sheet([(tag.x, tag.y)])[0], _half_size(sheet, tag), frame, fixed, strokes)
        for tag in tags
    ]
    for tag, places, chosen in zip(tags, options, _settle(options), strict=True):
        box, end, reach = places.boxes[chosen], places.leaders[chosen, -1], places.reaches[chosen]
        _write(axes, tag, box - np.tile(places.origin, 2), end - places.origin)
        distances = np.hypot(*(dots - np.clip(dots, box[:2], box[2:])).T)
        is_ambiguous = np.sum(distances < reach + _CLEARANCE / 2) > 1
        if reach > _REACHES[0] or is_ambiguous:
            ends = axes.transData.inverted().transform(np.array([places.origin, end]) / scale)
            axes.plot(*ends.T, color=GREY, lw=0.5, zorder=1.5, scalex=False, scaley=False)


def _half_size(sheet: Sheet, tag: Tag) -> Points:
    inches = max(sheet.inches(row, _SIZE) * (1.15 if bold else 1) for row, bold, _ in tag.rows)
    return np.array([72 * inches / 2 + 2, _LEADING * len(tag.rows) / 2 + 0.5])


def _places(origin: Points, half: Points, frame: Points, fixed: Points, strokes: Points) -> _Places:
    reaches = np.repeat(_REACHES, len(_ANGLES)).astype(float)
    ways = np.tile(np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1), (len(_REACHES), 1))
    leaders = origin + _ALONG[:, None] * (reaches[:, None] * ways)[:, None]
    centres = leaders[:, -1] + half * np.clip(ways * (4, 1.5), -1, 1)
    boxes = np.hstack([centres - half, centres + half])

    outside = np.clip(np.hstack([frame[:2] - boxes[:, :2], boxes[:, 2:] - frame[2:]]), 0, None)
    costs = reaches + 4 * np.abs(ways[:, 1]) - ways[:, 0]  # near, level, and to the right
    costs += 500 * outside.sum(axis=1) + 5 * _overlap(boxes, fixed)
    costs += 25 * _inside(strokes, boxes[:, None]).sum(axis=1)
    if len(fixed) <= _CROWD:
        costs += 30 * _crossings(leaders, fixed[~_inside(origin, fixed)])
    return _Places(origin, reaches, leaders, boxes, costs)


def _settle(options: list[_Places]) -> list[int]:
    chosen: dict[int, int] = {}
    for index, places in [*enumerate(options)] * _ROUNDS:
        costs = places.costs
        if others := [(options[other], at) for other, at in chosen.items() if other != index]:
            boxes = np.array([other.boxes[at] for other, at in others])
            leaders = np.concatenate([other.leaders[at] for other, at in others])
            struck = _inside(leaders, places.boxes[:, None]).any(axis=1)
            crossed = _crossings(places.leaders, boxes)
            costs = costs + 5 * _overlap(places.boxes, boxes) + 200 * (struck + crossed)
        chosen[index] = int(np.argmin(costs))
    return list(chosen.values())


def _write(axes: Axes, tag: Tag, box: Points, end: Points) -> None:
    """The text hugs the side that faces its point. `box` and `end` count from the point."""
    middle, half = (box[0] + box[2]) / 2, (box[2] - box[0]) / 2
    side = round((middle - end[0]) / half)
    for index, (row, bold, colour) in enumerate(tag.rows):
        axes.annotate(
            row,
            (tag.x, tag.y),
            (middle - side * (half - 2), box[3] - _LEADING * (index + 0.85)),
            textcoords="offset points",
            ha=("center", "left", "right")[side],
            size=_SIZE,
            color=colour,
            weight="bold" if bold else "normal",
        )


def _overlap(boxes: Points, others: Points) -> Points:
    """For each of `boxes`, the area that it shares with `others`."""
    low = np.maximum(boxes[:, None, :2], others[:, :2])
    high = np.minimum(boxes[:, None, 2:], others[:, 2:])
    return np.asarray(np.clip(high - low, 0, None).prod(axis=2).sum(axis=1))


def _crossings(leaders: Points, boxes: Points) -> Points:
    return np.asarray(_inside(leaders[:, :, None], boxes).any(axis=1).sum(axis=1))


def _inside(points: Points, boxes: Points) -> NDArray[np.bool_]:
    x, y = points[..., 0], points[..., 1]
    return (x >= boxes[..., 0]) & (y >= boxes[..., 1]) & (x <= boxes[..., 2]) & (y <= boxes[..., 3])


def _traced(corners: Points) -> Points:
    """Points about 4 apart along a line."""
    along = np.concatenate([[0], np.cumsum(np.hypot(*np.diff(corners, axis=0).T))])
    steps = np.linspace(0, along[-1], min(400, 2 + int(along[-1] / 4)))
    return np.stack([np.interp(steps, along, corners[:, axis]) for axis in (0, 1)], axis=1)
