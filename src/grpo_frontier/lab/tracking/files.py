"""For trackers that keep files for each run, and cannot take a step back.

A run's files are written anew whenever it is opened, so they hold each step exactly once. A ledger
lists the files that were written, and no other file is ever removed.
"""

import json
import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from grpo_frontier.lab.results.labels import RunLabel, slug
from grpo_frontier.lab.tracking.mirror import Busy
from grpo_frontier.records.files import lock, replace_file
from grpo_frontier.records.json_files import read_json

_LEDGERS = ".grpo-frontier"


class RunFiles:
    """A run's files in `root`, which no other process may write until `held` is closed."""

    def __init__(self, root: Path, label: RunLabel, takes_text: bool, held: ExitStack) -> None:
        self.root, self.key, self.takes_text = root, slug(label.id)[:12], takes_text
        self._file = root / _LEDGERS / f"{self.key}.json"
        self._file.parent.mkdir(parents=True, exist_ok=True)
        if not lock(held.enter_context(self._file.with_suffix(".lock").open("a")).fileno()):
            raise Busy
        self.ledger: dict[str, Any] = read_json(self._file) if self._file.exists() else {}

    def is_whole(self, size: int | None) -> bool:
        """A copy that has text is not, unless text is still asked for."""
        if size is None or self.ledger.get("size") != size:
            return False
        exists = ((self.root / name).exists() for name in self.ledger["files"])
        return self.ledger["has_text"] == self.takes_text and all(exists)

    def start_anew(self, names: Iterable[Path]) -> None:
        """Remove the earlier copy, and make room for the files with these paths within `root`."""
        for name in self.ledger.get("files", ()):
            (self.root / name).unlink(missing_ok=True)
            with suppress(OSError):  # a folder that holds anything else stays
                os.removedirs((self.root / name).parent)
        self.note(files=list(map(str, names)), size=None, has_text=self.takes_text)
        for name in self.ledger["files"]:
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)

    def note(self, **entries: Any) -> None:
        self.ledger |= entries
        replace_file(self._file, json.dumps(self.ledger).encode())


def holds_text(root: Path) -> bool:
    ledgers = map(read_json, root.glob(f"{_LEDGERS}/*.json"))
    return any(
        (root / name).exists() for one in ledgers if one["has_text"] for name in one["files"]
    )
