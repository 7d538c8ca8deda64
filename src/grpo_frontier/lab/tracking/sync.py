"""`grpo-frontier sync`: rebuild MLflow from run folders, wherever they were made."""

from collections.abc import Sequence
from pathlib import Path

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.console.garbage import seldom_collected
from grpo_frontier.lab.results.shareable import SHARE_TEXT
from grpo_frontier.lab.tracking.folders import find_folders
from grpo_frontier.lab.tracking.live import brief, not_attached, ui_command
from grpo_frontier.lab.tracking.store import FilesNotAttached, open_store, tracking_uri


@seldom_collected()
def sync(paths: Sequence[Path], output_dir: Path) -> int:
    """Mirror every run and sweep under `paths`. It only reads them."""
    roots = paths or [output_dir]
    for root in roots:
        if not root.is_dir():
            raise BadInput(f"{root} is not a folder.")
    folders = find_folders(roots)
    if not folders:
        raise BadInput(f"There is no run folder under {', '.join(map(str, roots))}.")

    updated = skipped = 0
    without_files = None
    try:
        store = open_store(output_dir)
        from grpo_frontier.lab.tracking.mirror import Mirror

        mirror = Mirror(store)
        if store.was_reset:
            folders |= find_folders([output_dir])
        for folder, live in folders.items():
            try:
                updated += mirror.update(folder, live)
            except BadInput as error:
                terminal.complain(f"Skipped {folder}. {error}")
                skipped += 1
            except FilesNotAttached as error:
                updated, without_files = updated + 1, not_attached(error, output_dir)
    except BadInput:
        raise
    except Exception as error:  # whatever MLflow, its database or the network raise
        terminal.complain(f"Cannot write to MLflow at {tracking_uri(output_dir)}: {brief(error)}")
        return 1
    unchanged = len(folders) - updated - skipped
    terminal.say(f"MLflow: {updated} added or updated, {unchanged} already there.")
    if not store.takes_text:
        terminal.say(f"Samples, logs and messages were not sent. {SHARE_TEXT}=1 sends them.")
    terminal.say(f"See them:  {ui_command(output_dir)}")
    if without_files:
        terminal.complain(without_files)
    return 1 if skipped or without_files else 0
