"""`grpo-frontier sync`: rebuild the trackers from run folders, wherever they were made."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from grpo_frontier.errors import BadInput, brief
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.results.shareable import SHARE_TEXT, is_text_asked_for
from grpo_frontier.lab.tracking import trackers
from grpo_frontier.lab.tracking.folders import find_folders
from grpo_frontier.lab.tracking.live import ui_command
from grpo_frontier.lab.tracking.mirror import Busy
from grpo_frontier.records import RunFolder

_ADDED, _THERE, _BUSY = "added or updated", "already there", "left to a command that is still going"


def sync(paths: Sequence[Path], output_dir: Path, report_to: Sequence[str] = ()) -> int:
    """Mirror every run and sweep under `paths`. It only reads them."""
    trackers.require(report_to)
    is_text_asked_for()  # a bad value is refused once, and not by each tracker
    roots = paths or [output_dir]
    for root in roots:
        if not root.is_dir():
            raise BadInput(f"{root} is not a folder.")
    folders = find_folders(roots)
    if not folders:
        raise BadInput(f"There is no run folder under {', '.join(map(str, roots))}.")

    code = 0
    for name in trackers.TITLES:
        own = {f: live for f, live in folders.items() if _is_for(name, f, report_to)}
        try:
            if own and not _sync_one(name, own, output_dir):
                code = code or 1
        except BadInput as error:
            terminal.complain(str(error))
            code = 2
        except Exception as error:  # whatever a tracker, its database or the network raise
            terminal.complain(f"{trackers.cannot_write(name, output_dir)}: {brief(error)}")
            code = code or 1
    return code


def _is_for(name: str, path: Path, report_to: Sequence[str]) -> bool:
    """MLflow gets every folder, and names one that is damaged. The others get only runs."""
    with suppress(BadInput):
        return name == trackers.MLFLOW or name in (
            *RunFolder(path).read_spec().report_to,
            *report_to,
        )
    return False


def _sync_one(name: str, folders: dict[Path, bool], output_dir: Path) -> bool:
    """False if a folder was left out."""
    counts = Counter({_ADDED: 0, _THERE: 0})
    with closing(trackers.open_mirror(name, output_dir)) as mirror:
        folders = folders | dict.fromkeys(mirror.lost, False)
        for folder, live in folders.items():
            try:
                counts[_ADDED if mirror.update(folder, live) else _THERE] += 1
            except Busy:
                counts[_BUSY] += 1
            except BadInput as error:
                terminal.complain(f"{folder} is not mirrored in full. {error}")
    told = ", ".join(f"{count} {what}" for what, count in counts.items())
    terminal.say(f"{trackers.TITLES[name]}: {told}.")
    if not mirror.takes_text:
        terminal.say(f"Samples, logs and messages were not sent. {SHARE_TEXT}=1 sends them.")
    if name == trackers.MLFLOW:
        terminal.say(f"See them:  {ui_command(output_dir)}")
    else:
        trackers.say_next_step(name, output_dir)
    return counts.total() == len(folders)
