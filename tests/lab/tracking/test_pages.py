"""The links that `ui` prints, in Chromium at 1280 × 800, against the installed MLflow."""

import itertools
import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from grpo_frontier.records import append_lines
from tests.lab.harness import free_port, wait_for
from tests.lab.report import test_browser
from tests.lab.tracking.test_samples import TEXTS, sample
from tests.lab.tracking.test_sweeps import POINTS, grid
from tests.lab.tracking.test_tracking import bare_folder

LEADING = ["memory/peak_mib", "reward/eval_after", "time/step_s", "reward/area"]
CHARTS = ["memory/peak_mib vs. reward/eval_after", "memory/peak_mib vs. time/step_s"]
ASSISTANT = "Welcome to MLflow Assistant"
HEADINGS = """[...document.querySelectorAll('.ag-header-cell')]
    .map(cell => [cell.getBoundingClientRect().right, cell.innerText.trim()])
    .filter(([right, text]) => text.includes('/') && right <= 1260)
    .sort((a, b) => a[0] - b[0]).map(([, text]) => text)"""
PLOTS = """[...document.querySelectorAll('.js-plotly-plot')].map(plot => ({
    title: plot.closest('[data-testid=experiment-view-compare-runs-card]')
        .querySelector('h4').innerText,
    traces: (plot.data ?? []).map(({name, x, y, marker}) => ({name, x, y, color: marker?.color})),
}))"""
# Of each name in the list of runs, the characters that are left of where its link is cut.
NAMES = """[...document.querySelectorAll('.ag-row a')].map(link => {
    const text = document.createTreeWalker(link, NodeFilter.SHOW_TEXT).nextNode();
    const range = document.createRange(), edge = link.getBoundingClientRect().right;
    return [...text.data].filter((_, n) => {
        range.setStart(text, n), range.setEnd(text, n + 1);
        return range.getBoundingClientRect().right <= edge;
    }).join('');
})"""


def serve(lab):
    """The links that `ui` prints."""
    program = [Path(sys.executable).parent / "grpo-frontier"]
    server = lab.spawn("ui", "--port", free_port(), program=program)
    printed = "".join(itertools.takewhile(lambda line: "Ctrl-C" not in line, server.stdout))
    return re.findall(r"http\S+", printed)


@pytest.fixture(scope="module")
def links(make_lab):
    lab = make_lab()
    lab.run("-m", "head=fused,full", "train.steps=3")
    for n in range(3):
        steps = [{"cuda_graph/planned": 0, "reward/mean": n / 4, "time/step_s": 1.0}] * 2
        folder = bare_folder(lab.outputs / f"single-{n}", steps, end=None, seed=n)
        folder.emit("eval", 2, {"eval/prompts": 4, "eval/reward": n / 3})
        folder.emit("summary", metrics=dict.fromkeys(LEADING, n / 3))
        folder.emit("end", status="ok")
        append_lines(folder.samples_file, [sample(prompt=text, completion=text) for text in TEXTS])
    assert lab.call("sync").code == 0

    table, charts, _ = serve(lab)
    run = f"{table.partition('?')[0]}/{lab.mlflow_runs()[-1].info.run_id}"
    yield SimpleNamespace(table=table, charts=charts, run=run)
    lab.close()


browser = test_browser.browser


@pytest.fixture(autouse=True)
def of_a_small_laptop(browser):
    browser.resize(1280, 800)


def click(browser, text):
    found = f"[...document.querySelectorAll('a, button')].find(e => e.innerText.trim() == '{text}')"
    wait_for(lambda: browser.evaluate(f"(e => (e?.click(), !!e))({found})"), text)


def close_the_assistant(browser):
    browser.text_once_it_shows(ASSISTANT)
    browser.evaluate("document.querySelector('[data-assistant-ui] [aria-label=Close]').click()")
    wait_for(lambda: ASSISTANT not in browser.text_once_it_shows(), "the panel to close")


def save_the_view(browser):
    click(browser, "Override saved view")
    wait_for(lambda: "Override saved view" not in browser.text_once_it_shows(), "the saved view")


def reload(browser):
    """Wait without asking the page, because a script fails if its page is replaced meanwhile."""

    def loads():
        browser.call("Browser.getVersion")  # any call collects the events
        return len(browser.seen("Page.loadEventFired"))

    browser.call("Page.enable")
    before = loads()
    browser.call("Page.reload")
    wait_for(lambda: loads() > before, "the page to load")


def shows_the_leading_columns(browser):
    assert "ENDPOINT_NOT_FOUND" not in browser.text_once_it_shows("head=fused", "Run Name")
    return browser.evaluate(HEADINGS) == LEADING


def first_charts(browser):
    browser.text_once_it_shows("head=fused", "Add chart")
    titles = "[...document.querySelectorAll('h4')].map(title => title.innerText)"
    return wait_for(lambda: browser.evaluate(titles), "a chart")[:2]


def recorded(folder, name):
    """The steps and the values of a metric, from the lines of events.jsonl."""
    events = map(json.loads, folder.events_file.read_text().splitlines())
    points = [(e["step"], e["metrics"][name]) for e in events if name in e["metrics"]]
    return tuple(map(list, zip(*points, strict=True)))


@pytest.mark.extended
def test_a_sweeps_pages_plot_the_recorded_values_tell_its_runs_apart_and_show_its_error(
    browser, lab
):
    grid(lab.outputs / "sweeps" / "grid", 12, failing=(4, 11))
    assert lab.call("sync").code == 0
    table, charts = serve(lab)
    starts = [f"#{n} {' '.join(map(str, point))}" for n, point in enumerate(POINTS)]
    starts = [f"✗ {start}" if n in (4, 11) else start for n, start in enumerate(starts)]

    browser.open(table)
    close_the_assistant(browser)
    browser.text_once_it_shows(*starts)
    assert browser.evaluate(HEADINGS) == [LEADING[0], "entropy/error_mean", *LEADING[1:3]]

    browser.resize(1280, 2600)  # a chart is drawn only once it is in view
    browser.call("Page.navigate", url=charts)
    curves = ("eval/reward_by_step", "reward/mean", "entropy/mean")

    def drawn():
        plots = {plot["title"]: plot["traces"] for plot in browser.evaluate(PLOTS)}
        named = [{t.get("name") for t in plots.get(name, []) if t.get("y")} for name in curves]
        return all(len(names) == 12 for names in named) and plots.get("memory/peak_mib") and plots

    plots, folders = wait_for(drawn, "the charts"), dict(zip(starts, lab.folders(), strict=True))
    for name in curves:
        for trace in plots[name]:
            folder = folders[trace["name"].split(" ·")[0]]
            assert (trace["x"], trace["y"]) == recorded(folder, name.removesuffix("_by_step"))
    (points,) = plots["memory/peak_mib vs. entropy/error_mean"]
    assert sorted(zip(points["x"], points["y"], strict=True)) == [
        tuple(recorded(folder, name)[1][0] for name in ("memory/peak_mib", "entropy/error_mean"))
        for folder in folders.values()
    ]
    (bars,) = plots["memory/peak_mib"]
    grey = [mib for mib, c in zip(bars["x"], bars["color"], strict=True) if c == "#c8c8c8"]
    assert sorted(grey) == [2004, 2011]
    assert sorted(name.split(" ·")[0] for name in browser.evaluate(NAMES)) == sorted(starts)


@pytest.mark.slow
def test_the_table_has_its_columns_in_view_and_keeps_them_once_the_view_is_saved(browser, links):
    browser.open(links.table)
    close_the_assistant(browser)
    assert shows_the_leading_columns(browser)
    save_the_view(browser)
    reload(browser)
    assert shows_the_leading_columns(browser)

    click(browser, "single-1")
    shown = browser.text_once_it_shows("About this run")
    assert ("AI Gateway" in shown, ASSISTANT in shown) == (False, False)
    browser.evaluate("history.back()")
    assert shows_the_leading_columns(browser)
    assert browser.seen("Runtime.exceptionThrown") == []


@pytest.mark.slow
def test_the_charts_open_in_a_tab_that_shows_the_table_and_stay_once_saved(browser, links):
    browser.open(links.table)
    browser.text_once_it_shows("single-1")
    browser.call("Page.navigate", url=links.charts)
    browser.text_once_it_shows("2 matching runs")
    assert first_charts(browser) == CHARTS
    save_the_view(browser)
    reload(browser)
    assert first_charts(browser) == CHARTS
    assert "2 matching runs" in browser.text_once_it_shows("matching runs")


@pytest.mark.slow
def test_compare_opens_on_the_held_out_reward_of_three_runs(browser, links):
    browser.open(links.table)
    browser.text_once_it_shows("single-0", "single-1", "single-2")
    for n in range(3):
        browser.evaluate(f"""[...document.querySelectorAll('.ag-row')]
            .find(row => row.innerText.includes('single-{n}')).querySelector('input').click()""")
    click(browser, "Compare")
    browser.text_once_it_shows("Comparing 3 Runs")
    axis = "document.querySelector('.js-plotly-plot')?.data?.[0]?.dimensions?.at(-1)"
    plotted = wait_for(lambda: browser.evaluate(axis), "the plot")
    assert (plotted["label"], sorted(plotted["values"])) == (
        "eval/reward_by_step",
        [0, 1 / 3, 2 / 3],
    )


@pytest.mark.slow
def test_samples_show_as_a_table_of_text(browser, links):
    browser.open(f"{links.run}/artifacts/samples_table.json")
    browser.text_once_it_shows("completion", "007")
    cells = "[...document.querySelectorAll('[role=cell]')].map(cell => cell.textContent)"
    assert browser.evaluate(cells)[3::6] == TEXTS
    assert browser.evaluate("document.querySelectorAll('[role=cell] img').length") == 0
