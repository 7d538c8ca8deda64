"""A sweep's folder: its runs, and what it can take over from the sweep that it replaces."""

import itertools
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.results.labels import RunLabel, slug
from grpo_frontier.lab.results.sweep import JOB_TIMEOUT, MEASURED, SWEEP_FILE, SweepRecord, Trial
from grpo_frontier.records import RunFolder, RunResult
from grpo_frontier.spec import RunSpec, distinguishing

_ORPHAN_EXIT_S = 60  # a worker ends within seconds of its parent, and a job's soon after


class Archive:
    def __init__(self, output_dir: Path, planned: SweepRecord) -> None:
        self.path = output_dir / "sweeps" / planned.name
        self.record = planned
        self.changes: list[str] = []  # since the sweep that this one replaces
        self._earlier = list(_relatives(self.path.parent, planned))
        if (self.path / SWEEP_FILE).exists():
            self.record = replace(planned, started=SweepRecord.read(self.path).started)
        elif self._earlier:
            self.changes = _changes(max(self._earlier, key=lambda item: item.updated), planned)
        self.path.mkdir(parents=True, exist_ok=True)

    def save(self, trials: list[Trial], status: str = "running") -> None:
        self.record = replace(self.record, trials=trials, status=status, updated=time.time())
        self.record.write(self.path)

    def run_folders(self) -> list[Path]:
        return sorted(file.parent for file in self.path.glob("*/run.json"))

    def folder_for(self, spec: RunSpec, label: RunLabel) -> tuple[RunFolder, bool]:
        """The run's folder, and whether it already holds the result."""
        if found := _measured(self.path, spec, label):
            return found, True
        stem = f"{label.trial:03d}-{slug(label.name)}"
        names = (f"{stem}{'+' * retry}-{label.identity}" for retry in itertools.count())
        folder = RunFolder(next(self.path / n for n in names if not (self.path / n).exists()))
        folder.path.mkdir()
        sources = (_measured(self.path.parent / item.name, spec, label) for item in self._earlier)
        source = next(filter(None, sources), None)
        folder.write_spec(spec)
        label.write(folder)
        if source:  # the result last: it is what marks a folder as done
            for file in (
                source.events_file,
                source.samples_file,
                source.log_file,
                source.result_file,
            ):
                if file.exists():
                    shutil.copyfile(file, folder.path / file.name)
        return folder, source is not None

    def close_runs_of(self, lost: Trial) -> Iterator[Path]:
        """Give the runs of a trial whose process was killed their results."""
        for name in lost.folders:
            folder = RunFolder(self.path / name)
            if folder.is_being_run() and folder.read_spec().resume:
                continue  # whoever resumed it records its end
            deadline = time.monotonic() + _ORPHAN_EXIT_S
            while folder.is_being_run() and time.monotonic() < deadline:
                time.sleep(0.2)
            if folder.spec_file.exists():  # else it ran on a machine with its own output_dir
                if not folder.result_file.exists():
                    folder.record_end("interrupted", "The sweep's process was killed.")
                    folder.conclude()
                yield folder.path


def _measured(sweep: Path, spec: RunSpec, label: RunLabel) -> RunFolder | None:
    for file in sweep.glob(f"*-{label.identity}/result.json"):
        with suppress(BadInput):
            result = RunResult.read(file)
            measured = result.status in MEASURED and result.message != JOB_TIMEOUT
            # It may have been resumed by hand since, to more steps.
            if measured and RunSpec.from_record(result.spec).hash() == spec.hash():
                return RunFolder(file.parent)
    return None


def _relatives(sweeps: Path, new: SweepRecord) -> Iterator[SweepRecord]:
    """Earlier sweeps of the same title and settings, over keys that include or extend these."""
    for file in sweeps.glob(f"{slug(new.title)}-*/{SWEEP_FILE}"):
        with suppress(BadInput):
            old = SweepRecord.read(file.parent)
            same = distinguishing(old.settings) == distinguishing(new.settings)
            related = old.space.keys() <= new.space.keys() or old.space.keys() >= new.space.keys()
            if same and related and old.title == new.title and old.name != new.name:
                yield old


def _changes(old: SweepRecord, new: SweepRecord) -> list[str]:
    changes = [
        f"{name} was edited" if name in old.data else f"{name} is a new input"
        for name, digest in new.data.items()
        if old.data.get(name) != digest and digest not in old.data.values()
    ]
    changes += [
        f"{option} was edited"
        for option, digest in new.options.items()
        if old.options.get(option, digest) != digest
    ]
    for key in old.space | new.space:
        before, after = old.space.get(key, "not swept"), new.space.get(key, "not swept")
        if before != after:
            changes.append(f"{key} was {before} and is now {after}")
    for name in ("sampler", "objectives", "constraints", "seeds", "tune", "tune_runs"):
        if getattr(old, name) != getattr(new, name):
            changes.append(f"{name}: {getattr(old, name)} became {getattr(new, name)}")
    return [f"Since {old.name}, {change}." for change in changes]
