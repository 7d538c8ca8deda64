"""`grpo-frontier sync`: rebuild the trackers from run folders, wherever they were made."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.results.shareable import SHARE_TEXT
from grpo_frontier.lab.tracking import trackers
from grpo_frontier.lab.tracking.folders import find_folders
from grpo_frontier.lab.tracking.live import brief, ui_command


def sync(paths: Sequence[Path], output_dir: Path) -> int:
    """Mirror every run and sweep under `paths`. It only reads them."""
    roots = paths or [output_dir]
    for root in roots:
        if not root.is_dir():
            raise BadInput(f"{root} is not a folder.")
    folders = find_folders(roots)
    if not folders:
        raise BadInput(f"There is no run folder under {', '.join(map(str, roots))}.")

    is_whole = True
    for name in trackers.TITLES:
        if own := {f: live for f, live in folders.items() if trackers.is_asked_for(name, f)}:
            try:
                is_whole &= _sync_one(name, own, output_dir)
            except Exception as error:  # whatever a tracker, its database or the network raise
                if isinstance(error, BadInput) and name == trackers.MLFLOW:
                    raise
                terminal.complain(f"{trackers.cannot_write(name, output_dir)}: {brief(error)}")
                is_whole = False
    return 0 if is_whole else 1


def _sync_one(name: str, folders: dict[Path, bool], output_dir: Path) -> bool:
    """False if a folder was left out."""
    updated: list[bool] = []
    with closing(trackers.open_mirror(name, output_dir)) as mirror:
        folders = folders | dict.fromkeys(mirror.lost, False)
        for folder, live in folders.items():
            try:
                updated.append(mirror.update(folder, live))
            except BadInput as error:
                terminal.complain(f"{folder} is not mirrored in full. {error}")
    counts = f"{sum(updated)} added or updated, {updated.count(False)} already there"
    terminal.say(f"{trackers.TITLES[name]}: {counts}.")
    if not mirror.takes_text:
        terminal.say(f"Samples, logs and messages were not sent. {SHARE_TEXT}=1 sends them.")
    if name == trackers.MLFLOW:
        terminal.say(f"See them:  {ui_command(output_dir)}")
    else:
        terminal.say(trackers.next_step(name, output_dir))
    return len(updated) == len(folders)
