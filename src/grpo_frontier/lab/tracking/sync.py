"""`grpo-frontier sync`: rebuild MLflow from run folders, wherever they were made."""

from collections.abc import Sequence
from pathlib import Path

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.results.shareable import SHARE_TEXT
from grpo_frontier.lab.tracking.folders import find_folders
from grpo_frontier.lab.tracking.live import brief, ui_command
from grpo_frontier.lab.tracking.store import open_store, tracking_uri


def sync(paths: Sequence[Path], output_dir: Path) -> int:
    """Mirror every run and sweep under `paths`. It only reads them."""
    roots = paths or [output_dir]
    for root in roots:
        if not root.is_dir():
            raise BadInput(f"{root} is not a folder.")
    folders = find_folders(roots)
    if not folders:
        raise BadInput(f"There is no run folder under {', '.join(map(str, roots))}.")

    updated: list[bool] = []
    has_failed = False
    try:
        store = open_store(output_dir)
        from grpo_frontier.lab.tracking.mirror import Mirror

        mirror = Mirror(store)
        for folder, live in (folders | dict.fromkeys(store.lost, False)).items():
            try:
                updated.append(mirror.update(folder, live))
            except BadInput as error:
                terminal.complain(f"{folder} is not mirrored in full. {error}")
                has_failed = True
    except BadInput:
        raise
    except Exception as error:  # whatever MLflow, its database or the network raise
        terminal.complain(f"Cannot write to MLflow at {tracking_uri(output_dir)}: {brief(error)}")
        return 1
    terminal.say(f"MLflow: {sum(updated)} added or updated, {updated.count(False)} already there.")
    if not store.takes_text:
        terminal.say(f"Samples, logs and messages were not sent. {SHARE_TEXT}=1 sends them.")
    terminal.say(f"See them:  {ui_command(output_dir)}")
    return 1 if has_failed else 0
