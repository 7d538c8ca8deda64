"""Saved views for MLflow's UI, which by itself shows a sweep as one row, no metric and no chart.

A saved view is a tag of the experiment. Its form is that of the UI's own state, which MLflow does
not document; tests/lab/report/test_browser.py checks it against the installed version.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from grpo_frontier.lab.tracking.names import metric_name
from grpo_frontier.lab.tracking.store import Store

if TYPE_CHECKING:
    from mlflow.entities import Run

_TAG, _OURS = "mlflow.sharedViewState.", "grpo-frontier-"
_WORKFLOW = "workflowType=machine_learning"  # without it, the UI is laid out for traces
_MOST_SWEEPS = 10  # the UI limits how many views an experiment has, and users need some
_MEMORY, _TIME = "memory/peak_mib", "time/step_s"
_METRICS = (_MEMORY, _TIME, "entropy/error_mean", "reward/eval_after")
_NAME_COLUMN = "attributes.`Run Name`"
_CURVES = ("reward/mean", "entropy/mean")


@dataclass(frozen=True)
class SweepPages:
    name: str
    charts: str
    report: str | None


def runs_page(store: Store, view: str | None = None) -> str:
    """A page's address, from the server's root."""
    chosen = f"&viewStateShareKey={quote(view)}" if view else ""
    return f"/#/experiments/{store.experiment_id}/runs?{_WORKFLOW}{chosen}"


def save(store: Store) -> tuple[str, SweepPages | None]:
    """Returns the table of all runs, and the pages of the latest sweep."""
    client, experiment = store.client, store.experiment_id
    is_sweep = "params.`sweep.sampler` != ''"
    parents = client.search_runs([experiment], is_sweep, max_results=_MOST_SWEEPS)
    views = {f"{_OURS}runs": _view("All runs", 0, _table("", _METRICS, "sweep"))}
    for parent in parents:
        name, started = parent.info.run_name, parent.info.start_time
        views[f"{_OURS}{name}"] = _view(f"Sweep {name}", started, _sweep_state(parent))

    tags = client.get_experiment(experiment).tags
    for key, view in views.items():
        if tags.get(_TAG + key) != view:
            client.set_experiment_tag(experiment, _TAG + key, view)
    for tag in tags:
        if tag.startswith(_TAG + _OURS) and tag.removeprefix(_TAG) not in views:
            client.delete_experiment_tag(experiment, tag)
    return runs_page(store, f"{_OURS}runs"), _pages(store, parents[0]) if parents else None


def _pages(store: Store, parent: "Run") -> SweepPages:
    name, run_id = parent.info.run_name, parent.info.run_id
    charts = f"{runs_page(store, f'{_OURS}{name}')}&compareRunsMode=CHART"
    attached = any(file.path == "report.html" for file in store.client.list_artifacts(run_id))
    report = f"/#/experiments/{store.experiment_id}/runs/{run_id}/artifacts/report.html?{_WORKFLOW}"
    return SweepPages(name, charts, report if attached else None)


def _view(title: str, created_ms: int, state: dict[str, Any]) -> str:
    return json.dumps({"name": title, "createdAt": created_ms, "state": json.dumps(state)})


def _table(search: str, metrics: Sequence[str], tag: str) -> dict[str, Any]:
    columns = [*(f"metrics.`{name}`" for name in metrics), "tags.`status`", f"tags.`{tag}`"]
    return {
        "searchFilter": search,
        # Sorted by start_time, runs are folded under their parent. Under this alias they are not.
        "orderByKey": "attributes.`created`",
        "selectedColumns": columns,
        "columnOrder": [_NAME_COLUMN, *columns],
        "columnWidths": {_NAME_COLUMN: 420} | dict.fromkeys(columns[:-2], 165),
    }


def _sweep_state(parent: "Run") -> dict[str, Any]:
    objectives = json.loads(parent.data.params["sweep.objectives"])
    metrics = list(dict.fromkeys([*map(metric_name, objectives), *_METRICS]))
    axes = {"xaxis": {"key": _MEMORY, "type": "METRIC"}, "yaxis": {"key": _TIME, "type": "METRIC"}}
    charts: list[dict[str, Any]] = [
        {"type": "SCATTER", **axes},
        *({"type": "BAR", "metricKey": name, "displayName": name} for name in metrics),
        *({"type": "LINE", "metricKey": name, "displayName": name} for name in _CURVES),
    ]
    shared = {"metricSectionId": "sweep", "runsCountToCompare": 100, "xAxisKey": "step"}
    return _table(f"tags.sweep = '{parent.info.run_name}'", metrics, "frontier") | {
        "runsHiddenMode": "SHOW_ALL",
        "isAccordionReordered": True,  # or the sections are sorted by name, and this one is lost
        "compareRunSections": [{"uuid": "sweep", "name": "Sweep", "display": True, "columns": 2}],
        "compareRunCharts": [c | shared | {"uuid": f"sweep-{n}"} for n, c in enumerate(charts)],
    }
