"""For trackers that keep a folder of files for each run, and cannot take a step back.

Such a folder is written anew whenever its run is opened, so it holds each step exactly once.
"""

import shutil
from contextlib import ExitStack
from pathlib import Path

from grpo_frontier.lab.results.labels import RunLabel, slug
from grpo_frontier.records.files import lock

_MARK = "grpo-frontier.mirrored"


class RunFiles:
    """A run's folder in `root`. The tracker chooses its name, which must end with `-<key>`."""

    def __init__(self, root: Path, label: RunLabel, takes_text: bool) -> None:
        self.root, self.key, self.takes_text = root, slug(label.id)[:12], takes_text

    def start_anew(self, size: int | None, held: ExitStack) -> bool:
        """Remove the earlier copy. False if that is whole, or another process is writing it."""
        (locks := self.root / ".locks").mkdir(parents=True, exist_ok=True)
        if not lock(held.enter_context((locks / self.key).open("a")).fileno()):
            return False
        whole = {f"{size} with text", self._mark(size)}
        if any(file.read_text() in whole for file in self.root.glob(f"*-{self.key}/{_MARK}")):
            return False
        for folder in self.root.glob(f"*-{self.key}"):
            shutil.rmtree(folder)
        return True

    def mark_whole(self, size: int) -> None:
        (folder,) = self.root.glob(f"*-{self.key}")
        (folder / _MARK).write_text(self._mark(size))

    def _mark(self, size: int | None) -> str:
        return f"{size} {'with' if self.takes_text else 'without'} text"
