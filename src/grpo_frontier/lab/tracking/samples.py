"""A run's samples.jsonl as tables that MLflow shows, small enough for a browser to open.

MLflow's own table sorts, and loads into pandas, but shows one short line of each cell. The page
shows the same rows whole.
"""

import html
import json
import math
import re
from dataclasses import dataclass
from typing import Any

from grpo_frontier.lab.results.samples import Sample, at_steps, read_samples, steps_by_split
from grpo_frontier.records import RunFolder
from grpo_frontier.spec import limits

TABLE_FILE, PAGE_FILE = "samples_table.json", "samples.html"
_COLUMNS = ("step", "split", "prompt", "completion", "reward", "truncated")
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff]")
_HEAD = """<!doctype html>
<meta charset="utf-8">
<title>Samples</title>
<style>
body { font: 13px/1.4 system-ui, sans-serif; margin: 0 8px; color: #111; background: #fff }
table { border-collapse: collapse }
th { position: sticky; top: 0; background: #eee }
th, td { padding: 4px 6px; border-bottom: 1px solid #ddd; text-align: start; vertical-align: top }
td { white-space: pre-wrap; unicode-bidi: plaintext }
td:nth-child(3), td:nth-child(4) { min-width: 15em; overflow-wrap: anywhere }
</style>
"""


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: list[list[Any]]
    samples: int  # in the file

    def to_json(self) -> str:
        """As `mlflow.log_table` writes it. That call itself appends, and so cannot be repeated."""
        return json.dumps({"columns": self.columns, "data": self.rows}, ensure_ascii=False)

    def to_html(self) -> str:
        def line(tag: str, cells: list[Any]) -> str:
            texts = ("" if cell is None else html.escape(_plain(cell), False) for cell in cells)
            return "<tr>" + "".join(f"<{tag}>{text}</{tag}>" for text in texts) + "</tr>\n"

        lines = [line("th", self.columns), *(line("td", row) for row in self.rows)]
        note = f"{len(self.rows):,} of the {self.samples:,} samples in samples.jsonl."
        return f"{_HEAD}<p>{note}</p>\n<table>\n{''.join(lines)}</table>\n"


def read_table(folder: RunFolder) -> Table:
    """Of a long run, evenly spaced steps of each split, with the first and the last."""
    samples = []
    for split, steps in steps_by_split(folder).items():
        chosen = _spread(steps, limits.TABLE_STEPS)
        for of_a_step in at_steps(folder, split, chosen):
            samples += of_a_step[: limits.TABLE_ROWS // len(chosen)]
    samples.sort(key=lambda sample: (sample.step, sample.split != "train"))

    extras = list(dict.fromkeys(name for sample in samples for name in sample.extra))
    extras = extras[: limits.TABLE_EXTRA_COLUMNS]
    rows = [_row(sample, extras) for sample in samples]
    return Table(_headings(extras), rows, sum(1 for _ in read_samples(folder)))


def _spread(steps: list[int], most: int) -> list[int]:
    return sorted({steps[round(n * (len(steps) - 1) / (most - 1))] for n in range(most)})


def _headings(extras: list[str]) -> list[str]:
    """MLflow reads a dot in a heading as a path into the row, and needs headings that differ."""
    headings = list(_COLUMNS)
    for name in extras:
        heading = _text(name, limits.TABLE_EXTRA_CELL).replace(".", "_")
        while not heading or heading in headings:
            heading += "_"
        headings.append(heading)
    return headings


def _row(sample: Sample, extras: list[str]) -> list[Any]:
    texts = (_text(text, limits.TABLE_TEXT_CELL) for text in (sample.prompt, sample.completion))
    others = (sample.reward, sample.truncated, *map(sample.extra.get, extras))
    return [sample.step, sample.split, *texts, *map(_cell, others)]


def _cell(value: Any) -> Any:
    """A number or text, and never an object, which MLflow may take for an image to fetch."""
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    if value is None or isinstance(value, int):
        return value
    return _text(_plain(value), limits.TABLE_EXTRA_CELL)


def _plain(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _text(text: str, longest: int) -> str:
    """A long one loses its middle, because a prompt's question and an answer are at the end."""
    if len(text) > longest:
        half = longest // 2
        text = f"{text[:half]}\n[… {len(text) - 2 * half:,} characters …]\n{text[-half:]}"
    return _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", text)
