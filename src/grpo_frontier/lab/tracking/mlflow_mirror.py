"""Runs and sweeps in MLflow. Mirroring a folder twice changes nothing."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag, ViewType

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.results.labels import RunLabel
from grpo_frontier.lab.results.shareable import PAGE_MARK, SHARE_TEXT, shareable_sweep
from grpo_frontier.lab.results.sweep import SWEEP_FILE, SweepRecord, is_sweep
from grpo_frontier.lab.tracking import views
from grpo_frontier.lab.tracking.mirror import Copy, Mirror
from grpo_frontier.lab.tracking.names import (
    REWARD_CURVES,
    curve_name,
    ending,
    metric_name,
    run_name,
    settings_of,
    text_value,
)
from grpo_frontier.lab.tracking.samples import PAGE_FILE, TABLE_FILE, read_table
from grpo_frontier.lab.tracking.store import Store
from grpo_frontier.records import Event, RunFolder, RunResult
from grpo_frontier.spec import flatten
from grpo_frontier.spec.redact import redact

Tags = Mapping[str, str | None]  # a tag of None is deleted

_ID = "grpo_frontier.id"
_MIRRORED = "grpo_frontier.mirrored"  # bytes of events.jsonl when the run was last closed
_PLAIN_NAME = "name"  # without trial or cross. A run that lacks this tag is never renamed
_WITHHELD = "text"  # the tag of a run whose text the store did not get
_HOW_TO_SHARE = f"Samples, the log and messages stay in the run folder, unless {SHARE_TEXT}=1."
_PARENT, _NAME, _COLOR = "mlflow.parentRunId", "mlflow.runName", "mlflow.runColor"
_CROSS, _GREY = "✗ ", "#c8c8c8"  # a run that did not finish; a bar or a point shows no name
_TABLES = "mlflow.loggedArtifacts"  # the files that the UI shows as tables
_REPORT_PAGE, _REPORT_DATA = "report.html", ("report*.csv", "report-*.png")
_OUR_TABLE = {"path": TABLE_FILE, "type": "table"}
# Compare plots the metric that the store lists first, and SQLite lists them as they arrived.
_FIRST_CURVES = [curve_name(name) for name in REWARD_CURVES]
# Any other status is FAILED. A sweep that says "running" and is not live was killed.
_STATES = {"ok": "FINISHED", "interrupted": "KILLED", "running": "KILLED"}


class MlflowMirror(Mirror):
    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store, self._client = store, store.client
        self.takes_text, self.lost = store.takes_text, store.lost

    def open(
        self, folder: RunFolder, label: RunLabel, size: int | None, held: ExitStack
    ) -> Copy | None:
        run = self._find(label.id) or self._create_run(folder, label)
        if run.info.lifecycle_stage == "deleted":
            return None
        is_whole = size is not None and self._is_whole(run, folder, size)
        status = run.data.tags["status"] if is_whole else "running"
        tags = {"folder": str(folder.path), "status": status, **_appearance(run, label, status)}
        if is_whole:
            _retag(self._client, run, tags)
            return None
        settings = {k: text_value(v) for k, v in flatten(settings_of(folder)).items()}
        # A parameter cannot change, so what a resume changed is a tag.
        tags |= {f"resumed.{k}": v for k, v in settings.items() if run.data.params.get(k, v) != v}
        _log(self._client, run, params=settings, tags=tags)
        if run.info.status != "RUNNING":
            self._client.update_run(run.info.run_id, status="RUNNING")
        return _Copy(self._store, run, folder, label)

    def _is_whole(self, run: Run, folder: RunFolder, size: int) -> bool:
        tags = run.data.tags
        lacks_table = folder.samples_file.is_file() and _OUR_TABLE not in _tables(run)
        if "status" not in tags or (self.takes_text and (_WITHHELD in tags or lacks_table)):
            return False
        return tags.get(_MIRRORED) == str(size) and run.info.status != "RUNNING"

    def _create_run(self, folder: RunFolder, label: RunLabel) -> Run:
        tags = {"status": "running", "overrides": text_value(" ".join(label.overrides))}
        tags[_PLAIN_NAME] = text_value(label.name)
        if label.sweep:
            tags |= {"sweep": label.sweep, "trial": str(label.trial)}
            if label.tuning:
                tags["tuning"] = "true"
            if is_sweep(folder.path.parent):
                tags[_PARENT] = self._parent(SweepRecord.read(folder.path.parent)).info.run_id
        events, _ = folder.read_events()
        started = events[0].time if events else folder.spec_file.stat().st_mtime
        return self._create(label.id, run_name(label), started, tags)

    def update_sweep(self, path: Path, live: bool) -> bool:
        record = SweepRecord.read(path)
        parent = self._parent(record)
        if parent.info.lifecycle_stage == "deleted":
            return False
        plan = {f"space.{key}": text for key, text in record.space.items()} | {
            "sweep.sampler": record.sampler,
            "sweep.objectives": record.objectives,
            "sweep.constraints": record.constraints,
            "sweep.seeds": record.seeds,
        }
        if record.tune:
            plan["sweep.tune"] = record.tune
        params = {metric_name(key): text_value(value) for key, value in plan.items()}
        _log(self._client, parent, params=params)
        errors = json.dumps(views.leading_errors(record))
        _retag(self._client, parent, {"folder": str(path), views.ERRORS_TAG: errors})
        state = "RUNNING" if live else _STATES.get(record.status, "FAILED")
        is_changed = parent.info.status != state
        if not live:
            for run in self._search(f"tags.sweep = '{record.name}'", ViewType.ACTIVE_ONLY):
                trials = [t for t in record.trials if run.data.tags.get(_ID) in t.runs.values()]
                tags = {
                    _PARENT: parent.info.run_id,
                    "frontier": "true" if any(trial.frontier for trial in trials) else None,
                    "pruned": "true" if any(trial.pruned for trial in trials) else None,
                }
                is_changed |= _retag(self._client, run, tags)
            self._end_sweep(path, record, parent, state)
        elif is_changed:
            self._client.update_run(parent.info.run_id, status=state)
        return is_changed

    def _end_sweep(self, path: Path, record: SweepRecord, parent: Run, state: str) -> None:
        # Machines share no lock, so those that start together may each have made a parent.
        for other in self._search(f"tags.`{_ID}` = '{record.name}'", ViewType.ACTIVE_ONLY):
            if other.info.run_id != parent.info.run_id:
                self._client.delete_run(other.info.run_id)
        self._client.set_terminated(parent.info.run_id, state, int(1000 * record.updated))
        files = [file for pattern in _REPORT_DATA for file in path.glob(pattern)]
        page = path / _REPORT_PAGE
        if self.takes_text or (page.is_file() and PAGE_MARK.encode() in page.read_bytes()):
            files.append(page)
        sent = record if self.takes_text else shareable_sweep(record)
        _attach(self._client, parent, {SWEEP_FILE: _masked_json(asdict(sent))}, files)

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


class _Copy:
    def __init__(self, store: Store, run: Run, folder: RunFolder, label: RunLabel) -> None:
        self._client, self._takes_text = store.client, store.takes_text
        self._run, self._folder, self._label = run, folder, label

    def add(self, points: list[Event], setup: dict[str, Any]) -> None:
        metrics = sorted(_curve_points(points), key=_rewards_first)
        _log(self._client, self._run, metrics, tags={k: text_value(v) for k, v in setup.items()})

    def end(self, result: RunResult, size: int) -> None:
        client, folder, run_id = self._client, self._folder, self._run.info.run_id
        run, (events, _) = client.get_run(run_id), folder.read_events()
        ended = int(1000 * (events[-1].time if events else folder.spec_file.stat().st_mtime))
        # MLflow's tables show a metric's highest step, so a summary goes after a curve of its name.
        after = {point.key: point.step + 1 for point in _curve_points(events)}
        summary = {metric_name(name): value for name, value in result.summary.items()}
        summary["steps"] = result.steps
        metrics = [Metric(key, value, ended, after.get(key, 0)) for key, value in summary.items()]
        tags = ending(result) | _appearance(run, self._label, result.status)
        _log(client, run, metrics, tags=tags)
        client.set_terminated(run_id, _STATES.get(result.status, "FAILED"), ended)

        written = {
            folder.spec_file.name: _masked_json(json.loads(folder.spec_file.read_bytes())),
            folder.result_file.name: _masked_json(asdict(result)),
        }
        if self._takes_text and folder.samples_file.is_file():
            table = read_table(folder)
            written |= {TABLE_FILE: table.to_json(), PAGE_FILE: table.to_html()}
        files = [folder.samples_file, folder.log_file]  # both were masked as they were written
        _attach(client, run, written, files if self._takes_text else [])
        if TABLE_FILE in written and _OUR_TABLE not in _tables(run):  # the user's own stay
            client.set_tag(run_id, _TABLES, json.dumps([*_tables(run), _OUR_TABLE]))
        withheld = None if self._takes_text else _HOW_TO_SHARE
        _log(client, run, tags={_MIRRORED: str(size), _WITHHELD: withheld})


def _appearance(run: Run, label: RunLabel, status: str) -> dict[str, str | None]:
    """The tags of a run's name and colour. One that the user has chosen stays."""
    name, is_unfinished = run_name(label), status not in ("ok", "running")
    tags: dict[str, str | None] = {}
    if _PLAIN_NAME in run.data.tags and run.info.run_name.removeprefix(_CROSS) == name:
        tags[_NAME] = _CROSS + name if is_unfinished else name
    if run.data.tags.get(_COLOR, _GREY) == _GREY:
        tags[_COLOR] = _GREY if is_unfinished else None
    return tags


def _log(
    client: MlflowClient,
    run: Run,
    metrics: Sequence[Metric] = (),
    params: Mapping[str, str] | None = None,
    tags: Tags | None = None,
) -> None:
    """A parameter that the run has already is left as it is."""
    marks = []
    pairs = [Param(k, v) for k, v in (params or {}).items() if k not in run.data.params]
    for key, value in (tags or {}).items():
        if value is not None:
            marks.append(RunTag(metric_name(key), text_value(value)))
        elif key in run.data.tags:
            client.delete_tag(run.info.run_id, key)
    client.log_batch(run.info.run_id, metrics, pairs, marks)


def _retag(client: MlflowClient, run: Run, tags: Tags) -> bool:
    """Send the tags that differ from those of `run`, as just read. False if none does."""
    changed = {key: value for key, value in tags.items() if run.data.tags.get(key) != value}
    _log(client, run, tags=changed)
    return bool(changed)


def _attach(
    client: MlflowClient, run: Run, written: Mapping[str, str], files: Iterable[Path]
) -> None:
    """Last, so that a run has its true status even where its files cannot be stored."""
    run_id = run.info.run_id
    try:
        for name, text in written.items():
            client.log_text(run_id, text, name)
        for file in filter(Path.is_file, files):
            client.log_artifact(run_id, str(file))
    except Exception as error:  # each kind of artifact store has its own
        raise BadInput(
            "MLflow has each status and metric, but cannot store files in "
            f"{run.info.artifact_uri.partition(f'/{run_id}')[0]} ({type(error).__name__}). "
            "Make that writable, and then attach them by a `sync` of the output folder."
        ) from error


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
