"""Saved views for MLflow's UI, which by itself shows a sweep as one row, no metric and no chart.

A saved view is a tag of the experiment. Its form is that of the UI's own state, which MLflow does
not document; tests/lab/tracking/test_pages.py checks it against the installed version.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from grpo_frontier.lab.results.sweep import SweepRecord
from grpo_frontier.lab.tracking.names import REWARD_CURVES, curve_name, metric_name
from grpo_frontier.lab.tracking.store import Store
from grpo_frontier.records.metrics import ERROR, ERRORS, describe

if TYPE_CHECKING:
    from mlflow.entities import Run

ERRORS_TAG = "grpo_frontier.errors"  # of a sweep's parent run: its `leading_errors`
_TAG, _OURS = "mlflow.sharedViewState.", "grpo-frontier-"
_WORKFLOW = "workflowType=machine_learning"  # without it, the UI is laid out for traces
_MOST_SWEEPS = 10  # the UI limits how many views an experiment has, and users need some
_SECTION = "sweep"
# Held-out reward under the name that the runs of every version have.
_MEMORY, _REWARD, _TIME = "memory/peak_mib", "reward/eval_after", "time/step_s"
_SHORT = (_MEMORY, _REWARD, _TIME, "reward/area")  # their first digits say enough
_ERRORS = sorted(name for name in ERRORS if describe(name).quantity is ERROR)  # the probes' own
_OTHERS = ("reward/area", "memory/state_bytes_per_parameter", *_ERRORS, "update/kept")
# A line chart without a smoothness is smoothed by 70 of 100, although its control reads 0.
_AS_RECORDED = {"lineSmoothness": 0, "useGlobalLineSmoothing": True, "useGlobalXaxisKey": True}
_NAME_COLUMN = "attributes.`Run Name`"
_TABLE_WIDTH = 803  # what a window of 1,280 pixels has for the name and the metrics
_LEAST_NAME_WIDTH = 200


@dataclass(frozen=True)
class SweepPages:
    name: str
    charts: str
    report: str | None


def leading_errors(record: SweepRecord) -> list[str]:
    """The errors among a sweep's objectives, or else the one in which its settings differ most."""
    if named := [name for name in record.objectives if describe(name).quantity is ERROR]:
        return named
    spreads = {}
    for name in _ERRORS:
        # A setting that has no such error, as unquantised weights have no `quantize/kl`, has 0.
        values = [t.summary.get(name, 0.0) for t in record.trials if t.status == "ok"] or [0.0]
        if max(values) - min(values) > max(ERROR.floor, (ERROR.noise or 0) * max(values)):
            spreads[name] = 1 - min(values) / max(values)
    return [max(spreads, key=spreads.__getitem__)] if spreads else []


def runs_page(store: Store, view: str | None = None) -> str:
    """A page's address, from the server's root."""
    chosen = f"&viewStateShareKey={quote(view)}" if view else ""
    return f"/#/experiments/{store.experiment_id}/runs?{_WORKFLOW}{chosen}"


def save(store: Store) -> tuple[str, SweepPages | None]:
    """Returns the table of all runs, and the pages of the latest sweep."""
    client, experiment = store.client, store.experiment_id
    is_sweep = "params.`sweep.sampler` != ''"
    parents = client.search_runs([experiment], is_sweep, max_results=_MOST_SWEEPS)
    latest = _errors(parents[0]) if parents else []
    views = {f"{_OURS}runs": _view("All runs", 0, _state(store, [], latest))}
    for parent in parents:
        name, started = parent.info.run_name, parent.info.start_time
        views[f"{_OURS}{name}"] = _view(f"Sweep {name}", started, _sweep_state(store, parent))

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


def _sweep_state(store: Store, parent: "Run") -> dict[str, Any]:
    objectives = [metric_name(name) for name in json.loads(parent.data.params["sweep.objectives"])]
    conditions = [f"tags.sweep = '{parent.info.run_name}'"]
    if "sweep.tune" in parent.data.params:  # runs that only served to tune are in no result
        conditions.append("tags.tuning IS NULL")
    return _state(store, conditions, _errors(parent), objectives)


def _errors(parent: "Run") -> list[str]:
    return list(json.loads(parent.data.tags.get(ERRORS_TAG, "[]")))


def _state(
    store: Store, conditions: Sequence[str], errors: Sequence[str], objectives: Sequence[str] = ()
) -> dict[str, Any]:
    """Every view has the table and the charts, because a browser keeps one view an experiment.

    MLflow leaves out a column or a chart whose metric no run has, except for a scatter plot.
    """
    with_reward = " and ".join([*conditions, f"metrics.`{_REWARD}` > -1e30"])
    has_reward = store.client.search_runs([store.experiment_id], with_reward, max_results=1)
    metrics = list(dict.fromkeys([_MEMORY, *errors, _REWARD, _TIME, *objectives, *_OTHERS]))
    widths = {f"metrics.`{name}`": _width(name) for name in metrics}
    columns = [*widths, "tags.`status`", "tags.`frontier`", "tags.`sweep`"]
    name_width = max(_TABLE_WIDTH - sum(map(_width, metrics[:4])), _LEAST_NAME_WIDTH)
    scattered = [*errors, *([_REWARD] if has_reward else []), _TIME]
    return {
        "searchFilter": " and ".join(conditions),
        # Sorted by start_time, runs are folded under their parent. Under this alias they are not.
        "orderByKey": "attributes.`created`",
        "selectedColumns": columns,
        "columnOrder": [_NAME_COLUMN, *columns],
        "columnWidths": {_NAME_COLUMN: name_width} | widths,
        "runsHiddenMode": "SHOW_ALL",
        "hideEmptyCharts": True,
        "isAccordionReordered": True,  # or the sections are sorted by name, and this one is lost
        "compareRunSections": [
            {"uuid": _SECTION, "name": "Summary", "display": True, "columns": 2}
        ],
        "compareRunCharts": _charts(scattered, metrics),
    }


def _width(heading: str) -> int:
    """In pixels. MLflow prints every digit, and 4.4e-7 without its exponent reads as 4.4."""
    fits_heading = 7 * len(heading) + 40
    return fits_heading if heading in _SHORT else max(fits_heading, 182)


def _charts(scattered: Sequence[str], metrics: Sequence[str]) -> list[dict[str, Any]]:
    def against_memory(name: str) -> dict[str, Any]:
        x, y = ({"key": key, "type": "METRIC"} for key in (_MEMORY, name))
        return {"type": "SCATTER", "xaxis": x, "yaxis": y}

    def chart(kind: str, name: str) -> dict[str, Any]:
        named = {"type": kind, "metricKey": name, "displayName": name}
        return named | _AS_RECORDED if kind == "LINE" else named

    charts = [
        *map(against_memory, scattered),
        *(chart("LINE", curve_name(name)) for name in REWARD_CURVES),
        *(chart("BAR", name) for name in metrics),
        chart("LINE", "entropy/mean"),
    ]
    shared = {"metricSectionId": _SECTION, "runsCountToCompare": 100, "xAxisKey": "step"}
    return [c | shared | {"uuid": f"{_SECTION}-{n}"} for n, c in enumerate(charts)]
