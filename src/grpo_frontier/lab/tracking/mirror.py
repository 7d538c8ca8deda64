"""Bringing MLflow up to date with a run's or a sweep's folder. Doing it twice changes nothing."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from mlflow.entities import Metric, Param, Run, RunTag, ViewType
from mlflow.exceptions import MlflowException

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
from grpo_frontier.lab.tracking.store import FilesNotAttached, Store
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
_STATES = {"ok": "FINISHED", "interrupted": "KILLED"}  # any other status is FAILED
_METRICS_A_BATCH, _PAIRS_A_BATCH = 800, 100  # MLflow takes 1,000 entities, 100 params, 100 tags


@dataclass
class _Followed:
    """An MLflow run, and how far into its folder's events it is."""

    run: Run
    offset: int = 0
    last_steps: dict[str, int] = field(default_factory=dict)  # by curve


class Mirror:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._client = store.client
        self._followed: dict[Path, _Followed] = {}
        self._parents: dict[str, Run] = {}

    def update(self, path: Path, live: bool) -> bool:
        """Mirror a folder, and close its run unless it is `live`. False if nothing was missing."""
        try:
            if (path / SWEEP_FILE).exists():
                return self._update_sweep(path, live)
            return self._update_run(RunFolder(path), live)
        except MlflowException as error:
            if error.error_code == "INVALID_PARAMETER_VALUE":  # as for writing to what is deleted
                self._store.require_experiment()
            raise

    def _update_run(self, folder: RunFolder, live: bool) -> bool:
        # Taken out meanwhile: after a failure the run is looked up again, and may be found deleted.
        followed = self._followed.pop(folder.path, None)
        if followed is None:
            label = RunLabel.read(folder)
            run = self._find(label.id) or self._create_run(folder, label)
            size = str(folder.read_events()[1])
            closed = run.data.tags.get(_MIRRORED) == size and run.info.status != "RUNNING"
            if run.info.lifecycle_stage == "deleted":
                return False
            lacks_text = self._store.takes_text and _WITHHELD in run.data.tags
            if closed and not live and not lacks_text:
                if run.data.tags.get("folder") != (
                    place := text_value(str(folder.path.absolute()))
                ):
                    self._log(run, tags={"folder": place})
                # An earlier version closed its runs without the table.
                return _OUR_TABLE not in _tables(run) and self._attach_table(run, folder)
            self._open(run, folder)
            followed = _Followed(run)

        events, offset = folder.read_events(followed.offset)
        metrics = list(_curve_points(events))
        followed.last_steps |= {metric.key: metric.step for metric in metrics}
        metrics.sort(key=_rewards_first)
        setup = {k: v for e in events if e.kind == "setup" for k, v in flatten(e.info).items()}
        self._log(followed.run, metrics=metrics, tags=setup)
        followed.offset = offset
        if live:
            self._followed[folder.path] = followed
        else:
            self._close(followed, folder)
        return True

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
        tags |= {"status": "running", "folder": str(folder.path.absolute())}
        self._log(run, params={k: v for k, v in settings.items() if k not in known}, tags=tags)
        if run.info.status != "RUNNING":
            self._client.update_run(run.info.run_id, status="RUNNING")

    def _close(self, followed: _Followed, folder: RunFolder) -> None:
        run, result = followed.run, folder.outcome()
        if not self._store.takes_text:
            result = shareable_result(result)
        events, _ = folder.read_events()
        ended = int(1000 * (events[-1].time if events else folder.spec_file.stat().st_mtime))
        metrics = []
        for name, value in (result.summary | {"steps": result.steps}).items():
            key = metric_name(name)  # should a curve have this name, the metric goes after its end
            metrics.append(Metric(key, value, ended, followed.last_steps.get(key, -1) + 1))
        tags: dict[str, str] = {"status": result.status}
        notices = "\n".join(result.notices)
        how = {"failed_phase": result.phase, "message": result.message, "notices": notices}
        for name, text in how.items():
            if text:
                tags[name] = text
            elif name in run.data.tags:  # left from before a resume
                self._client.delete_tag(run.info.run_id, name)
        if not self._store.takes_text:
            tags[_WITHHELD] = _HOW_TO_SHARE
        self._log(run, metrics=metrics, tags=tags)
        self._client.set_terminated(run.info.run_id, _STATES.get(result.status, "FAILED"), ended)
        written = {
            folder.spec_file.name: _masked_json(json.loads(folder.spec_file.read_bytes())),
            folder.result_file.name: _masked_json(asdict(result)),
        }
        files = [folder.samples_file, folder.log_file]  # both were masked as they were written
        self._attach(run, written, files if self._store.takes_text else [])
        self._attach_table(run, folder)
        if self._store.takes_text and _WITHHELD in run.data.tags:
            self._client.delete_tag(run.info.run_id, _WITHHELD)
        self._client.set_tag(run.info.run_id, _MIRRORED, str(followed.offset))

    def _update_sweep(self, path: Path, live: bool) -> bool:
        record = SweepRecord.read(path)
        if not live:
            self._merge_parents(record.name)
        parent = self._parent(record)
        if parent.info.lifecycle_stage == "deleted":
            return False
        run_id = parent.info.run_id
        state = "RUNNING" if live else _STATES.get(record.status, "FAILED")
        if record.status == "running" and not live:  # its process was killed
            state = "KILLED"
        changed = self._client.get_run(run_id).info.status != state
        if live:
            if changed:
                self._client.update_run(run_id, status=state)
            return changed

        plan = {f"space.{key}": text for key, text in record.space.items()} | {
            "sweep.sampler": record.sampler,
            "sweep.objectives": record.objectives,
            "sweep.constraints": record.constraints,
            "sweep.seeds": record.seeds,
        }
        if record.tune:
            plan["sweep.tune"] = record.tune
        params = {metric_name(key): text_value(value) for key, value in plan.items()}
        missing = {key: value for key, value in params.items() if key not in parent.data.params}
        self._log(parent, params=missing, tags={"folder": str(path.absolute())})
        changed |= self._tag_trials(record)
        self._client.set_terminated(run_id, state, int(1000 * record.updated))
        files = [file for pattern in _REPORT_DATA for file in path.glob(pattern)]
        page = path / _REPORT_PAGE
        if self._store.takes_text or (page.is_file() and PAGE_MARK.encode() in page.read_bytes()):
            files.append(page)
        sent = record if self._store.takes_text else shareable_sweep(record)
        self._attach(parent, {SWEEP_FILE: _masked_json(asdict(sent))}, files)
        return changed

    def _attach(self, run: Run, written: Mapping[str, str], files: Iterable[Path] = ()) -> None:
        """Last, so that a run has its true status even where its files cannot be stored."""
        run_id = run.info.run_id
        try:
            for name, text in written.items():
                self._client.log_text(run_id, text, name)
            for file in filter(Path.is_file, files):
                self._client.log_artifact(run_id, str(file))
        except Exception as error:  # each kind of artifact store has its own
            raise FilesNotAttached(run.info.artifact_uri.partition(f"/{run_id}")[0]) from error

    def _attach_table(self, run: Run, folder: RunFolder) -> bool:
        if not (self._store.takes_text and folder.samples_file.is_file()):
            return False
        table = read_table(folder)
        self._attach(run, {TABLE_FILE: table.to_json(), PAGE_FILE: table.to_html()})
        tables = _tables(self._client.get_run(run.info.run_id))  # the user's own stay
        if _OUR_TABLE not in tables:
            self._client.set_tag(run.info.run_id, _TABLES, json.dumps([*tables, _OUR_TABLE]))
        return True

    def _tag_trials(self, record: SweepRecord) -> bool:
        trials = {own_id: trial for trial in record.trials for own_id in trial.runs.values()}
        changed = False
        for run in self._search(f"tags.sweep = '{record.name}'", ViewType.ACTIVE_ONLY):
            trial = trials.get(run.data.tags.get(_ID, ""))
            wanted = {"frontier": trial and trial.frontier, "pruned": trial and trial.pruned}
            for tag, on in wanted.items():
                if bool(on) != (tag in run.data.tags):
                    changed = True
                    if on:
                        self._client.set_tag(run.info.run_id, tag, "true")
                    else:
                        self._client.delete_tag(run.info.run_id, tag)
        return changed

    def _merge_parents(self, sweep: str) -> None:
        """Machines share no lock, so those that start together may each make a parent."""
        parents = list(self._search(f"tags.`{_ID}` = '{sweep}'", ViewType.ALL))
        if len(parents) < 2:
            return
        self._parents[sweep] = first = parents[0]  # the one that `_find` gives, on every machine
        for run in self._search(f"tags.sweep = '{sweep}'", ViewType.ACTIVE_ONLY):
            if run.data.tags.get(_PARENT) != first.info.run_id:
                self._client.set_tag(run.info.run_id, _PARENT, first.info.run_id)
        for other in parents[1:]:
            if other.info.lifecycle_stage != "deleted":
                self._client.delete_run(other.info.run_id)

    def _parent(self, record: SweepRecord) -> Run:
        if record.name not in self._parents:
            self._parents[record.name] = self._create(record.name, record.name, record.started, {})
        return self._parents[record.name]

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
        metrics: list[Metric] | None = None,
        params: Mapping[str, str] | None = None,
        tags: Mapping[str, Any] | None = None,
    ) -> None:
        points = metrics or []
        pairs = [Param(key, value) for key, value in (params or {}).items()]
        marks = [RunTag(metric_name(key), text_value(value)) for key, value in (tags or {}).items()]
        while points or pairs or marks:
            many, few = _METRICS_A_BATCH, _PAIRS_A_BATCH
            self._client.log_batch(run.info.run_id, points[:many], pairs[:few], marks[:few])
            points, pairs, marks = points[many:], pairs[few:], marks[few:]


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
