"""Runs as TensorBoard's event files, in a folder each."""

import json
import textwrap
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from tensorboard.compat.proto import event_pb2
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from grpo_frontier.lab.results.labels import RunLabel, slug
from grpo_frontier.lab.results.shareable import is_text_asked_for
from grpo_frontier.lab.tracking.files import RunFiles
from grpo_frontier.lab.tracking.mirror import Copy, Mirror
from grpo_frontier.lab.tracking.names import ending, settings_of, text_value
from grpo_frontier.lab.tracking.samples import read_table
from grpo_frontier.records import Event, RunFolder, RunResult
from grpo_frontier.spec import flatten
from grpo_frontier.spec.redact import redact


class TensorBoardMirror(Mirror):
    def __init__(self, root: Path) -> None:
        super().__init__()
        self._root, self.takes_text = root, is_text_asked_for()

    def open(
        self, folder: RunFolder, label: RunLabel, size: int | None, held: ExitStack
    ) -> Copy | None:
        files = RunFiles(self._root, label, self.takes_text, held)
        if files.is_whole(size):
            return None
        parts = [slug(redact(part)) for part in (label.sweep, folder.path.name) if part]
        # A TensorBoard that is running reads a new file only if its name sorts last.
        name = Path("-".join([*parts, files.key]), f"events.out.tfevents.{time.time_ns()}")
        files.start_anew([name])
        writer = RecordWriter((self._root / name).open("wb"))
        return _Copy(folder, files, held.enter_context(closing(writer)))


class _Copy:
    def __init__(self, folder: RunFolder, files: RunFiles, writer: RecordWriter) -> None:
        self._folder, self._files, self._writer = folder, files, writer
        self._time, self._setup = folder.spec_file.stat().st_mtime, dict[str, Any]()
        settings = flatten(settings_of(folder))
        shown = {k: v if isinstance(v, int | float) else text_value(v) for k, v in settings.items()}
        self._write(0, file_version="brain.Event:2")
        self._write(0, summary=hparams_pb(shown, files.key))
        # This tells a TensorBoard that is running to forget the copy that this one replaces.
        self._write(0, session_log={"status": event_pb2.SessionLog.START})

    def add(self, points: list[Event], setup: dict[str, Any]) -> None:
        self._setup |= setup
        for point in points:
            self._time = point.time
            self._scalars(point.step or 0, point.metrics)
        self._writer.flush()

    def end(self, result: RunResult, size: int) -> None:
        self._scalars(result.steps, {f"summary/{k}": v for k, v in result.summary.items()})
        self._text(result.steps, "result", [ending(result) | self._setup])
        if self._files.takes_text and self._folder.samples_file.is_file():
            table = read_table(self._folder)
            rows = [dict(zip(table.columns, row, strict=True)) for row in table.rows]
            for step in dict.fromkeys(row["step"] for row in rows):
                self._text(step, "samples", [row for row in rows if row["step"] == step])
        self._writer.flush()
        self._files.note(size=size)

    def _scalars(self, step: int, metrics: dict[str, float]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in metrics.items()]
        self._write(step, summary={"value": values})

    def _text(self, step: int, tag: str, documents: list[dict[str, Any]]) -> None:
        """TensorBoard reads text as Markdown, in which an indented block stays as it is."""
        text = "\n".join(json.dumps(one, indent=1, ensure_ascii=False) for one in documents)
        block = textwrap.indent(text.encode(errors="replace").decode(), "    ")
        self._write(step, summary=text_pb(tag, block))

    def _write(self, step: int, **content: Any) -> None:
        event = event_pb2.Event(wall_time=self._time, step=step, **content)
        self._writer.write(event.SerializeToString())
