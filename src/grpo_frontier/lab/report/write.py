"""`grpo-frontier report`, and the report that ends a sweep: the page, its table and its plots."""

import re
from collections.abc import Sequence
from pathlib import Path

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.inputs import short_hash
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.report import caveats, page, plots, sources, table
from grpo_frontier.lab.report.analysis import Analysis, analyses
from grpo_frontier.lab.report.answer import say_answer
from grpo_frontier.lab.report.noise import Noise
from grpo_frontier.lab.results.labels import slug
from grpo_frontier.lab.results.sweep import SWEEP_FILE
from grpo_frontier.records.files import replace_file

PAGE_FILE = "report.html"
# A report removes the plots that it no longer draws.
_OUR_PLOT = re.compile(rf"report-({'|'.join(plots.NAMES)})(-\d+)?\.png")
_MOST_NAMED = 5  # unreadable folders, in the terminal


def report(
    paths: Sequence[Path], to: Path | None, output_dir: Path, noise: Noise, share_text: bool = False
) -> int:
    """The command: write the report, and print its answer."""
    if to and to.exists() and not to.is_dir():
        raise BadInput(f"--to {to} must be a folder. The page is written there as {PAGE_FILE}.")
    folders = list(paths) or [sources.latest(output_dir)]
    if not paths and folders != [output_dir]:
        terminal.say(f"The latest sweep is {folders[0]}. For other runs, name their folders.")
    found = sources.read(folders) if share_text else sources.read(folders).shareable()
    target = to or _place(folders, output_dir)
    parts = _write(found, target, noise)

    for _, reason in found.unreadable[:_MOST_NAMED]:
        terminal.note(f"Left out: {reason}")
    if more := found.unreadable[_MOST_NAMED:]:
        terminal.note(f"The report names {len(more)} more that were left out.")
    for caveat in caveats.of_sources(found):
        terminal.note(caveat)
    for analysis in parts:
        say_answer(analysis, len(parts) > 1)
    terminal.say(f"Read the report:  {target / PAGE_FILE}")
    return 0


def report_sweep(folder: Path) -> Path:
    """Write a sweep's report into its folder, and return the page."""
    _write(sources.read([folder]).shareable(), folder, Noise())
    return folder / PAGE_FILE


def _write(found: sources.Sources, folder: Path, noise: Noise) -> list[Analysis]:
    """All files lie directly in `folder`, so those of a sweep become its artifacts in MLflow."""
    analysed = analyses(found, noise)
    parts = [(analysis, plots.draw(analysis)) for analysis in analysed]
    csv = table.settings_csv(analysed)
    files = {"report.csv": csv, "report-runs.csv": table.runs_csv(analysed)}
    for number, (_, drawn) in enumerate(parts, 1):
        suffix = f"-{number}" if len(parts) > 1 else ""
        files |= {f"report-{plot.name}{suffix}.png": plot.png for plot in drawn}
    files[PAGE_FILE] = page.render(found, parts, csv, noise).encode()

    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        replace_file(folder / name, data)
    for file in folder.iterdir():
        if _OUR_PLOT.fullmatch(file.name) and file.name not in files:
            file.unlink(missing_ok=True)
    return analysed


def _place(folders: Sequence[Path], output_dir: Path) -> Path:
    """One sweep or run keeps its report. Others get a folder that the same command finds again."""
    first, resolved = folders[0], sorted({folder.resolve() for folder in folders})
    if len(resolved) == 1 and any((first / name).exists() for name in (SWEEP_FILE, "spec.json")):
        return first
    if resolved == [output_dir.resolve()]:
        return output_dir / "reports" / "all"
    name = f"{slug(resolved[0].name)}-{short_hash(list(map(str, resolved)))[:8]}"
    return output_dir / "reports" / name
