"""`grpo-frontier sync`: rebuild MLflow from run folders, wherever they were made."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.console.garbage import seldom_collected
from grpo_frontier.lab.results.sweep import SWEEP_FILE
from grpo_frontier.lab.tracking.live import brief, not_attached, ui_command
from grpo_frontier.lab.tracking.store import FilesNotAttached, open_store, tracking_uri
from grpo_frontier.records import RunFolder


@seldom_collected()
def sync(paths: Sequence[Path], output_dir: Path) -> int:
    """Mirror every run and sweep under `paths`. It only reads them."""
    roots = paths or [output_dir]
    for root in roots:
        if not root.is_dir():
            raise BadInput(f"{root} is not a folder.")
    folders = list(dict.fromkeys(folder for root in roots for folder in _folders(root.resolve())))
    if not folders:
        raise BadInput(f"There is no run folder under {', '.join(map(str, roots))}.")
    live = {folder for folder in folders if RunFolder(folder).is_being_run()}
    live |= {folder.parent for folder in live}

    updated = skipped = 0
    without_files = None
    try:
        store = open_store(output_dir)
        from grpo_frontier.lab.tracking.mirror import Mirror

        mirror = Mirror(store)
        for folder in folders:
            try:
                updated += mirror.update(folder, live=folder in live)
            except BadInput as error:
                terminal.complain(f"Skipped {folder}. {error}")
                skipped += 1
            except FilesNotAttached as error:
                updated, without_files = updated + 1, not_attached(error, output_dir)
    except Exception as error:  # whatever MLflow, its database or the network raise
        terminal.complain(f"Cannot write to MLflow at {tracking_uri(output_dir)}: {brief(error)}")
        return 1
    unchanged = len(folders) - updated - skipped
    terminal.say(f"MLflow: {updated} added or updated, {unchanged} already there.")
    terminal.say(f"See them:  {ui_command(output_dir)}")
    if without_files:
        terminal.complain(without_files)
    return 1 if skipped or without_files else 0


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
    if (root / SWEEP_FILE).is_file():
        yield root
