"""The links that `ui` prints, in Chromium at 1280 × 800, against the installed MLflow."""

import itertools
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from grpo_frontier.records import append_lines
from tests.lab.harness import free_port, wait_for
from tests.lab.report.test_browser import browser  # noqa: F401
from tests.lab.tracking.test_samples import TEXTS, sample
from tests.lab.tracking.test_tracking import bare_folder

pytestmark = pytest.mark.slow

LEADING = ["memory/peak_mib", "reward/eval_after", "time/step_s", "reward/area"]
CHARTS = ["memory/peak_mib vs. reward/eval_after", "memory/peak_mib vs. time/step_s"]
HEADINGS = """[...document.querySelectorAll('.ag-header-cell')]
    .map(cell => [cell.getBoundingClientRect().right, cell.innerText.trim()])
    .filter(([right, text]) => text.includes('/') && right <= 1260)
    .sort((a, b) => a[0] - b[0]).map(([, text]) => text)"""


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

    program = [Path(sys.executable).parent / "grpo-frontier"]
    server = lab.spawn("ui", "--port", free_port(), program=program)
    printed = "".join(itertools.takewhile(lambda line: "Ctrl-C" not in line, server.stdout))
    table, charts, _ = re.findall(r"http\S+", printed)
    run = f"{table.partition('?')[0]}/{lab.mlflow_runs()[-1].info.run_id}"
    yield SimpleNamespace(table=table, charts=charts, run=run, sweep=lab.sweep().name)
    lab.close()


@pytest.fixture
def window(browser):  # noqa: F811
    browser.resize(1280, 800)
    return browser


def click(window, text):
    found = f"[...document.querySelectorAll('a, button')].find(e => e.innerText.trim() == '{text}')"
    wait_for(lambda: window.evaluate(f"(e => (e?.click(), !!e))({found})"), text)


def load(window, method, **params):
    """Wait without asking the page, because a script fails if its page is replaced meanwhile."""

    def loads():
        window.call("Browser.getVersion")  # any call collects the events
        return len(window.seen("Page.loadEventFired"))

    window.call("Page.enable")
    before = loads()
    window.call(method, **params)
    wait_for(lambda: loads() > before, "the page to load")


def shows_the_leading_columns(window):
    assert "ENDPOINT_NOT_FOUND" not in window.text_once_it_shows("head=fused", "Run Name")
    return window.evaluate(HEADINGS) == LEADING


def first_charts(window):
    window.text_once_it_shows("head=fused", "Add chart")
    titles = "[...document.querySelectorAll('h4')].map(title => title.innerText)"
    return wait_for(lambda: window.evaluate(titles), "a chart")[:2]


def test_the_columns_are_in_view_and_stay_with_the_layout_through_reload_and_back(window, links):
    window.open(links.table)
    assert shows_the_leading_columns(window)
    load(window, "Page.reload")
    assert shows_the_leading_columns(window)

    click(window, "single-1")
    shown = window.text_once_it_shows("About this run")
    assert ("Model registry" in shown, "AI Gateway" in shown) == (True, False)
    assert "Assistant" not in shown
    window.evaluate("history.back()")
    assert shows_the_leading_columns(window)
    assert window.seen("Runtime.exceptionThrown") == []


def test_the_charts_stay_through_reload_and_back_when_pasted_into_an_open_tab(window, links):
    window.open(links.table)
    window.text_once_it_shows("single-1")
    load(window, "Page.navigate", url=links.charts)
    assert first_charts(window) == CHARTS
    load(window, "Page.reload")
    assert first_charts(window) == CHARTS
    assert "2 matching runs" in window.text_once_it_shows("matching runs")

    click(window, "head=full")
    window.text_once_it_shows("About this run")
    window.evaluate("history.back()")
    assert first_charts(window) == CHARTS


def test_a_column_that_the_user_added_outlasts_the_link(window, links):
    window.open(links.table)
    click(window, "Columns")
    box = "document.querySelector('[title=User]')?.previousSibling"
    wait_for(lambda: window.evaluate(f"!!{box}"), "the list of columns")
    window.evaluate(f"{box}.click()")
    window.resize(2400, 800)
    added = "!!document.querySelector('.ag-header-cell[col-id*=User]')"
    wait_for(lambda: window.evaluate(added), "the column")
    window.open(links.table)
    assert shows_the_leading_columns(window)
    assert window.evaluate(added)


def test_compare_opens_on_the_held_out_reward_of_three_runs(window, links):
    window.open(links.table)
    window.text_once_it_shows("single-0", "single-1", "single-2")
    for n in range(3):
        window.evaluate(f"""[...document.querySelectorAll('.ag-row')]
            .find(row => row.innerText.includes('single-{n}')).querySelector('input').click()""")
    click(window, "Compare")
    window.text_once_it_shows("Comparing 3 Runs")
    axis = "document.querySelector('.js-plotly-plot')?.data?.[0]?.dimensions?.at(-1)"
    plotted = wait_for(lambda: window.evaluate(axis), "the plot")
    assert (plotted["label"], sorted(plotted["values"])) == (
        "eval/reward_by_step",
        [0, 1 / 3, 2 / 3],
    )


def test_samples_show_as_a_table_of_text(window, links):
    window.open(f"{links.run}/artifacts/samples_table.json")
    window.text_once_it_shows("completion", "007")
    cells = "[...document.querySelectorAll('[role=cell]')].map(cell => cell.textContent)"
    assert window.evaluate(cells)[3::6] == TEXTS
    assert window.evaluate("document.querySelectorAll('[role=cell] img').length") == 0
