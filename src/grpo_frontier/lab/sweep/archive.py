"""A sweep's folder: its runs, and what it can take over from the sweep that it replaces."""

import itertools
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config import hub
from grpo_frontier.lab.config.inputs import fingerprints, identity, outdated
from grpo_frontier.lab.results.labels import RunLabel, slug
from grpo_frontier.lab.results.sweep import SWEEP_FILE, SweepRecord, Trial, is_measured, is_sweep
from grpo_frontier.records import RunFolder, RunResult
from grpo_frontier.spec import RunSpec, distinguishing


class Archive:
    def __init__(self, output_dir: Path, planned: SweepRecord) -> None:
        """Writes nothing."""
        stored = _with_first_known(list(_relatives(output_dir / "sweeps", planned)), planned)
        stored.sort(key=lambda old: -old.updated)
        same = next((old for old in stored if _is_same(old, planned)), None)
        self._earlier = [old for old in stored if old is not same]
        self.record = planned
        self.changes: list[str] = []  # since the sweep that this one replaces
        if same:
            commits = same.commits | planned.commits
            self.record = replace(
                planned, name=same.name, started=same.started, trials=same.trials, commits=commits
            )
        elif stored:
            self.changes = _changes(stored[0], planned)
        self.path = output_dir / "sweeps" / self.record.name
        if not same and is_sweep(self.path):
            SweepRecord.read(self.path)  # raises if it is damaged, or from a newer version

    def save(self, trials: list[Trial], status: str = "running") -> None:
        self.record = replace(self.record, trials=trials, status=status, updated=time.time())
        self.record.write(self.path)

    def measured(self, spec: RunSpec) -> RunFolder | None:
        """A folder, of this sweep or an earlier one, that holds the run's result."""
        sweeps = (self.record, *self._earlier)
        attempts = (folder for sweep in sweeps for folder in self._attempts(sweep, spec))
        return next(filter(holds_result, attempts), None)

    def unfinished(self, spec: RunSpec) -> RunFolder | None:
        return next(filter(is_unfinished, self._attempts(self.record, spec)), None)

    def folder_for(self, spec: RunSpec, label: RunLabel) -> tuple[RunFolder, bool]:
        """The run's folder, and whether it already holds the result."""
        source = self.measured(spec)
        if source and source.path.parent == self.path:
            return source, True
        if not source and (folder := self.unfinished(spec)):
            folder.write_spec(spec.with_values({"resume": str(folder.path.absolute())}))
            return folder, False
        stem = f"{label.trial:03d}-{slug(label.name)}"
        names = (f"{stem}{'+' * retry}-{label.identity}" for retry in itertools.count())
        folder = RunFolder(next(self.path / n for n in names if not (self.path / n).exists()))
        folder.path.mkdir()
        folder.write_spec(spec)
        label.write(folder)
        if source:  # the result last: it is what marks a folder as done
            for file in (source.events_file, source.samples_file, source.log_file):
                with suppress(FileNotFoundError):
                    shutil.copyfile(file, folder.path / file.name)
            shutil.copyfile(source.result_file, folder.result_file)
        elif pins := hub.pins(spec.model, self.record.commits):  # the hub may move meanwhile
            folder.emit("setup", effective=pins)
        return folder, source is not None

    def _attempts(self, sweep: SweepRecord, spec: RunSpec) -> Iterator[RunFolder]:
        """The folders in which a sweep made this very run, on inputs that have not changed."""
        if _has_moved(sweep, self.record, map(str, hub.repos_of(spec))):
            return
        for path in sorted((self.path.parent / sweep.name).glob(f"*-{identity(spec)}")):
            folder, inputs = RunFolder(path), fingerprints(spec)
            # The sweep may know of modules that a run of an earlier version did not record.
            known = {name: sweep.data[name] for name in inputs if name in sweep.data}
            with suppress(BadInput):
                # It may have been resumed by hand since, to more steps.
                was, now = (one.with_environment().hash() for one in (folder.read_spec(), spec))
                if was == now and not outdated(known | RunLabel.read(folder).inputs, inputs):
                    yield folder


def holds_result(folder: RunFolder) -> bool:
    with suppress(BadInput):
        return folder.result_file.exists() and is_measured(RunResult.read(folder.path))
    return False


def is_unfinished(folder: RunFolder) -> bool:
    """Whether the run can go on from a checkpoint, or its worker may yet write one."""
    return folder.is_being_run() or bool(folder.last_checkpoint() and not holds_result(folder))


def _with_first_known(stored: list[SweepRecord], new: SweepRecord) -> list[SweepRecord]:
    """A sweep that recorded no commits and imports is taken to have had those first recorded."""
    first = min((old for old in stored if old.question), key=lambda old: old.started, default=None)
    if first is None:
        return stored
    data = {name: digest for name, digest in first.data.items() if name in new.data}
    return [
        old if old.question else replace(old, data=data | old.data, commits=first.commits)
        for old in stored
    ]


def _is_same(old: SweepRecord, new: SweepRecord) -> bool:
    """A commit that could not be looked up for one of the two counts as unchanged."""
    if (old.question or old.name) != new.question:
        return False
    return not outdated(old.data, new.data) and not _has_moved(old, new, new.commits)


def _has_moved(old: SweepRecord, new: SweepRecord, repos: Iterable[str]) -> bool:
    both = old.commits.keys() & new.commits.keys()
    return any(old.commits[repo] != new.commits[repo] for repo in repos if repo in both)


def _relatives(sweeps: Path, new: SweepRecord) -> Iterator[SweepRecord]:
    """Stored sweeps of the same title and settings, over keys that include or extend these."""
    for file in sweeps.glob(f"{slug(new.title)}-*/{SWEEP_FILE}"):
        with suppress(BadInput):
            old = SweepRecord.read(file.parent)
            same = distinguishing(old.settings) == distinguishing(new.settings)
            related = old.space.keys() <= new.space.keys() or old.space.keys() >= new.space.keys()
            asked_alike = (old.question or old.name) == new.question
            is_relative = asked_alike or (same and related and old.title == new.title)
            if is_relative and old.name == file.parent.name:
                yield old


def _changes(old: SweepRecord, new: SweepRecord) -> list[str]:
    changes = [
        f"{name} was edited" if name in old.data else f"{name} is a new input"
        for name, digest in new.data.items()
        if old.data.get(name) != digest and (name in old.data or digest not in old.data.values())
    ]
    changes += [
        f"the hub's {repo} moved from commit {old.commits[repo][:8]} to {commit[:8]}"
        for repo, commit in new.commits.items()
        if _has_moved(old, new, [repo])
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
    seeds = "seeds", "resolution", "max_seeds", "control"
    tuning = "tune", "tune_runs", "tune_seeds", "untuned"
    for name in ("sampler", "objectives", "constraints", *seeds, *tuning):
        if getattr(old, name) != getattr(new, name):
            changes.append(f"{name}: {getattr(old, name)} became {getattr(new, name)}")
    outcome = "This is a new sweep. It takes over only runs that it would repeat exactly."
    return [*(f"Since {old.name}, {change}." for change in changes), outcome] if changes else []
