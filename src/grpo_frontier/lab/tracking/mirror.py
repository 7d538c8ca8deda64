"""Bringing MLflow up to date with a run's or a sweep's folder. Doing it twice changes nothing."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mlflow.entities import Metric, Param, Run, RunTag, ViewType

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.results.labels import RunLabel
from grpo_frontier.lab.results.shareable import (
    PAGE_MARK,
    SHARE_TEXT,
    shareable_result,
    shareable_sweep,
)
from grpo_frontier.lab.results.sweep import SWEEP_FILE, SweepRecord
from grpo_frontier.lab.tracking.names import REWARD_CURVES, curve_name, metric_name, text_value
from grpo_frontier.lab.tracking.samples import PAGE_FILE, TABLE_FILE, read_table
from grpo_frontier.lab.tracking.store import Store
from grpo_frontier.records import Event, RunFolder
from grpo_frontier.spec import flatten
from grpo_frontier.spec.redact import redact

_ID = "grpo_frontier.id"
_MIRRORED = "grpo_frontier.mirrored"  # bytes of events.jsonl when the run was last closed
_WITHHELD = "text"  # the tag of a run whose text the store did not get
_HOW_TO_SHARE = f"Samples, the log and messages stay in the run folder, unless {SHARE_TEXT}=1."
_PARENT = "mlflow.parentRunId"
_TABLES = "mlflow.loggedArtifacts"  # the files that the UI shows as tables
_REPORT_PAGE, _REPORT_DATA = "report.html", ("report.csv", "report-*.png")
_OUR_TABLE = {"path": TABLE_FILE, "type": "table"}
# Compare plots the metric that the store lists first, and SQLite lists them as they arrived.
_FIRST_CURVES = [curve_name(name) for name in REWARD_CURVES]
# Any other status is FAILED. A sweep that says "running" and is not live was killed.
_STATES = {"ok": "FINISHED", "interrupted": "KILLED", "running": "KILLED"}


class Mirror:
    def __init__(self, store: Store) -> None:
        self._store, self._client = store, store.client
        self._followed: dict[Path, tuple[Run, int]] = {}  # with how far its events have been sent

    def update(self, path: Path, live: bool) -> bool:
        """Mirror a folder, and close its run unless it is `live`. False if nothing was missing.

        Raises `BadInput` if the folder is damaged, or if its files cannot be attached.
        """
        if (path / SWEEP_FILE).exists():
            return self._update_sweep(path, live)
        folder = RunFolder(path)
        # Taken out meanwhile: after a failure the run is looked up again, and may be found deleted.
        run, offset = self._followed.pop(path, (None, 0))
        if run is None:
            label = RunLabel.read(folder)
            run = self._find(label.id) or self._create_run(folder, label)
            if run.info.lifecycle_stage == "deleted":
                return False
            self._log(run, tags={"folder": str(path)})
            if not live and self._is_whole(run, folder):
                return False
            self._open(run, folder)

        events, offset = folder.read_events(offset)
        setup = {k: v for e in events if e.kind == "setup" for k, v in flatten(e.info).items()}
        tags = {key: text_value(value) for key, value in setup.items()}
        self._log(run, metrics=sorted(_curve_points(events), key=_rewards_first), tags=tags)
        if live:
            self._followed[path] = run, offset
        else:
            self._close(run, folder)
            withheld = None if self._store.takes_text else _HOW_TO_SHARE
            self._log(run, tags={_MIRRORED: str(offset), _WITHHELD: withheld})
        return True

    def _is_whole(self, run: Run, folder: RunFolder) -> bool:
        lacks_table = folder.samples_file.is_file() and _OUR_TABLE not in _tables(run)
        if self._store.takes_text and (_WITHHELD in run.data.tags or lacks_table):
            return False
        size = str(folder.read_events()[1])
        return run.data.tags.get(_MIRRORED) == size and run.info.status != "RUNNING"

    def _create_run(self, folder: RunFolder, label: RunLabel) -> Run:
        tags = {"status": "running", "overrides": text_value(" ".join(label.overrides))}
        if label.sweep:
            tags |= {"sweep": label.sweep, "trial": str(label.trial)}
            if label.tuning:
                tags["tuning"] = "true"
            if (folder.path.parent / SWEEP_FILE).exists():
                tags[_PARENT] = self._parent(SweepRecord.read(folder.path.parent)).info.run_id
        folder.read_spec()  # a folder that cannot be read must not leave a run behind
        events, _ = folder.read_events()
        started = events[0].time if events else folder.spec_file.stat().st_mtime
        return self._create(label.id, text_value(label.name), started, tags)

    def _open(self, run: Run, folder: RunFolder) -> None:
        settings = {k: text_value(v) for k, v in flatten(folder.read_spec().to_dict()).items()}
        settings.pop("resume")
        known = run.data.params
        # A parameter cannot change, so what a resume changed is a tag.
        tags = {f"resumed.{k}": v for k, v in settings.items() if known.get(k, v) != v}
        tags["status"] = "running"
        self._log(run, params=settings, tags=tags)
        if run.info.status != "RUNNING":
            self._client.update_run(run.info.run_id, status="RUNNING")

    def _close(self, run: Run, folder: RunFolder) -> None:
        takes_text, run_id = self._store.takes_text, run.info.run_id
        result = folder.outcome() if takes_text else shareable_result(folder.outcome())
        events, _ = folder.read_events()
        ended = int(1000 * (events[-1].time if events else folder.spec_file.stat().st_mtime))
        # MLflow's tables show a metric's highest step, so a summary goes after a curve of its name.
        after = {point.key: point.step + 1 for point in _curve_points(events)}
        summary = {metric_name(name): value for name, value in result.summary.items()}
        summary["steps"] = result.steps
        metrics = [Metric(key, value, ended, after.get(key, 0)) for key, value in summary.items()]
        tags = {
            "status": result.status,
            "failed_phase": result.phase,
            "message": result.message,
            "notices": "\n".join(result.notices) or None,
        }
        self._log(run, metrics=metrics, tags=tags)
        self._client.set_terminated(run_id, _STATES.get(result.status, "FAILED"), ended)

        written = {
            folder.spec_file.name: _masked_json(json.loads(folder.spec_file.read_bytes())),
            folder.result_file.name: _masked_json(asdict(result)),
        }
        if takes_text and folder.samples_file.is_file():
            table = read_table(folder)
            written |= {TABLE_FILE: table.to_json(), PAGE_FILE: table.to_html()}
        files = [folder.samples_file, folder.log_file]  # both were masked as they were written
        self._attach(run, written, files if takes_text else [])
        tables = _tables(self._client.get_run(run_id))  # the user's own stay
        if TABLE_FILE in written and _OUR_TABLE not in tables:
            self._client.set_tag(run_id, _TABLES, json.dumps([*tables, _OUR_TABLE]))

    def _update_sweep(self, path: Path, live: bool) -> bool:
        record = SweepRecord.read(path)
        parent = self._parent(record)
        if parent.info.lifecycle_stage == "deleted":
            return False
        if live:
            if parent.info.status != "RUNNING":
                self._client.update_run(parent.info.run_id, status="RUNNING")
            return bool(parent.info.status != "RUNNING")

        plan = {f"space.{key}": text for key, text in record.space.items()} | {
            "sweep.sampler": record.sampler,
            "sweep.objectives": record.objectives,
            "sweep.constraints": record.constraints,
            "sweep.seeds": record.seeds,
        }
        if record.tune:
            plan["sweep.tune"] = record.tune
        params = {metric_name(key): text_value(value) for key, value in plan.items()}
        self._log(parent, params=params, tags={"folder": str(path)})
        self._tag_trials(record, parent)
        state = _STATES.get(record.status, "FAILED")
        self._client.set_terminated(parent.info.run_id, state, int(1000 * record.updated))
        files = [file for pattern in _REPORT_DATA for file in path.glob(pattern)]
        page = path / _REPORT_PAGE
        if self._store.takes_text or (page.is_file() and PAGE_MARK.encode() in page.read_bytes()):
            files.append(page)
        sent = record if self._store.takes_text else shareable_sweep(record)
        self._attach(parent, {SWEEP_FILE: _masked_json(asdict(sent))}, files)
        return bool(parent.info.status != state)

    def _tag_trials(self, record: SweepRecord, parent: Run) -> None:
        trials = {own_id: trial for trial in record.trials for own_id in trial.runs.values()}
        for run in self._search(f"tags.sweep = '{record.name}'", ViewType.ACTIVE_ONLY):
            trial = trials.get(run.data.tags.get(_ID, ""))
            wanted = {
                _PARENT: parent.info.run_id,
                "frontier": "true" if trial and trial.frontier else None,
                "pruned": "true" if trial and trial.pruned else None,
            }
            self._log(run, tags={k: v for k, v in wanted.items() if run.data.tags.get(k) != v})
        # Machines share no lock, so those that start together may each have made a parent.
        for other in self._search(f"tags.`{_ID}` = '{record.name}'", ViewType.ACTIVE_ONLY):
            if other.info.run_id != parent.info.run_id:
                self._client.delete_run(other.info.run_id)

    def _attach(self, run: Run, written: Mapping[str, str], files: Iterable[Path]) -> None:
        """Last, so that a run has its true status even where its files cannot be stored."""
        run_id = run.info.run_id
        try:
            for name, text in written.items():
                self._client.log_text(run_id, text, name)
            for file in filter(Path.is_file, files):
                self._client.log_artifact(run_id, str(file))
        except Exception as error:  # each kind of artifact store has its own
            raise BadInput(
                "MLflow has each status and metric, but cannot store files in "
                f"{run.info.artifact_uri.partition(f'/{run_id}')[0]} ({type(error).__name__}). "
                "Make that writable, and then attach them by a `sync` of the output folder."
            ) from error

    def _parent(self, record: SweepRecord) -> Run:
        return self._create(record.name, record.name, record.started, {})

    def _create(self, own_id: str, name: str, started: float, tags: Mapping[str, str]) -> Run:
        """The run with this id, made if no other process has made it."""
        with self._store.lock:
            return self._find(own_id) or self._client.create_run(
                self._store.experiment_id, int(1000 * started), {**tags, _ID: own_id}, name[:250]
            )

    def _find(self, own_id: str) -> Run | None:
        return next(self._search(f"tags.`{_ID}` = '{own_id}'", ViewType.ALL), None)

    def _search(self, condition: str, view: int) -> Iterator[Run]:
        token = None
        while True:
            page = self._client.search_runs(
                [self._store.experiment_id], condition, view, 200, ["start_time ASC"], token
            )
            yield from page
            if not (token := page.token):
                return

    def _log(
        self,
        run: Run,
        metrics: Sequence[Metric] = (),
        params: Mapping[str, str] | None = None,
        tags: Mapping[str, str | None] | None = None,
    ) -> None:
        """A parameter that the run has already is left as it is. A tag of None is deleted."""
        marks = []
        pairs = [Param(k, v) for k, v in (params or {}).items() if k not in run.data.params]
        for key, value in (tags or {}).items():
            if value is not None:
                marks.append(RunTag(metric_name(key), text_value(value)))
            elif key in run.data.tags:
                self._client.delete_tag(run.info.run_id, key)
        self._client.log_batch(run.info.run_id, metrics, pairs, marks)


def _masked_json(document: Mapping[str, Any]) -> str:
    return json.dumps(redact(document), indent=2) + "\n"


def _tables(run: Run) -> list[dict[str, str]]:
    return list(json.loads(run.data.tags.get(_TABLES, "[]")))


def _rewards_first(point: Metric) -> int:
    return _FIRST_CURVES.index(point.key) if point.key in _FIRST_CURVES else len(_FIRST_CURVES)


def _curve_points(events: list[Event]) -> Iterator[Metric]:
    """With the event's own time, a point sent twice is the same point, and MLflow keeps one."""
    for event in events:
        if event.kind in ("step", "eval"):
            for name, value in event.metrics.items():
                yield Metric(curve_name(name), value, int(1000 * event.time), event.step or 0)
