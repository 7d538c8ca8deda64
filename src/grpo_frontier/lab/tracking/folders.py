"""Finding the folders to mirror."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from grpo_frontier.lab.results.sweep import is_sweep
from grpo_frontier.records import RunFolder


def find_folders(roots: Sequence[Path]) -> dict[Path, bool]:
    """Every run and sweep under `roots`, and whether it is still going."""
    folders = [folder for root in roots for folder in _folders(root.resolve())]
    live = {folder for folder in folders if RunFolder(folder).is_being_run()}
    live |= {folder.parent for folder in live}
    return {folder: folder in live for folder in folders}


def _folders(root: Path) -> Iterator[Path]:
    """Run folders, and each sweep's folder after its runs."""
    if (root / "spec.json").is_file():
        yield root
        return
    for entry in sorted(os.scandir(root), key=lambda entry: entry.name):
        # MLflow's artifact folders hold copies of spec.json.
        ours = entry.name in ("mlartifacts", "mlruns") or entry.name.startswith(".")
        if entry.is_dir(follow_symlinks=False) and not ours:
            yield from _folders(Path(entry.path))
    if is_sweep(root):
        yield root
