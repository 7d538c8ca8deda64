"""The report and MLflow's pages in headless Chromium, driven over its DevTools pipe."""

import itertools
import json
import os
import re
import select
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from grpo_frontier.records import RunResult
from tests.lab.harness import free_port, wait_for
from tests.lab.report.studies import STUDY, accuracy_study
from tests.lab.report.test_page import HOSTILE, hostile_runs, report

pytestmark = pytest.mark.slow

_QUIET = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
# As MLflow shows an HTML artifact.
_FRAME = """<iframe sandbox="allow-scripts" width="900" height="600"></iframe><script>
document.querySelector("iframe").src = URL.createObjectURL(new Blob([%s], {type: "text/html"}));
</script>"""


class Browser:
    def __init__(self, program, profile):
        flags = [*_QUIET, f"--user-data-dir={profile}", "--remote-debugging-pipe"]
        flags += ["--no-sandbox"] if os.geteuid() == 0 else []
        # Chromium reads commands from descriptor 3 and answers on 4.
        self._process = subprocess.Popen(
            ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null', "sh", program, *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        self._numbers, self._unread, self._session = itertools.count(1), b"", {}
        self.events = []

    def start(self):
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Network", "Log", "Runtime"):
            self.call(f"{domain}.enable")
        self.resize(1400, 900)

    def call(self, method, **params):
        request = {"id": next(self._numbers), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        while (message := self._read()).get("id") != request["id"]:
            self.events.append(message)
        assert "error" not in message, message
        return message["result"]

    def resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)

    def evaluate(self, script):
        reply = self.call("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def open(self, url):
        for address in ("about:blank", url):  # a change after the # alone would load nothing
            self.call("Page.navigate", url=address)
        wait_for(lambda: self.evaluate("document.readyState == 'complete'"), url)

    def enter_frame(self):
        """A sandboxed frame has a process of its own. Later calls go to it."""

        def frames():
            targets = self.call("Target.getTargets")["targetInfos"]
            return [t for t in targets if t["type"] == "iframe" and t["url"].startswith("blob:")]

        (frame,) = wait_for(frames, "the frame")
        self._session = self.call("Target.attachToTarget", targetId=frame["targetId"], flatten=True)

    def text_once_it_shows(self, *words):
        def text():
            shown = self.evaluate("document.body?.innerText ?? ''")
            return all(word in shown for word in words) and shown

        return wait_for(text, f"the page to show {words}")

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def close(self):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _read(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], 120)[0], "Chromium is silent"
            data = self._process.stdout.read(2**20)
            assert data, "Chromium has ended"
            self._unread += data
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)


@pytest.fixture
def browser(tmp_path):
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if program is None:
        pytest.skip("needs chromium on PATH")
    browser = Browser(program, tmp_path / "profile")
    try:
        browser.start()
        yield browser
    finally:
        browser.close()


def test_the_report_opens_on_its_answer_and_loads_and_runs_nothing_else(browser, tmp_path):
    runs = tmp_path / "runs"
    hostile_runs(runs)
    alone = Path(shutil.copy(report(runs) / "report.html", tmp_path))
    browser.resize(1280, 720)
    browser.open(alone.as_uri())

    assert HOSTILE[0] in browser.text_once_it_shows("The answer")
    assert browser.evaluate("document.title") == "GRPO runs"
    command = "document.querySelector('.command')"
    assert browser.evaluate(f"{command}.getBoundingClientRect().bottom") < 720
    assert browser.evaluate("[...document.images].map(image => image.naturalWidth)") == [1500] * 3
    requested = {event["request"]["url"] for event in browser.seen("Network.requestWillBeSent")}
    assert {url for url in requested if not url.startswith("data:")} == {alone.as_uri()}

    browser.evaluate(f"{_button('step time')}.click()")
    order = "[...document.querySelectorAll('.settings tbody tr')].map(r => +r.id.split('-')[1])"
    assert browser.evaluate(order) == [6, 5, 4, 3, 2, 1, 7]  # the seventh crashed, and has no time
    for width in (1280, 400):
        browser.resize(width, 720)
        assert browser.evaluate("document.documentElement.scrollWidth") <= width
    assert browser.seen("Log.entryAdded") == browser.seen("Runtime.exceptionThrown") == []


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return report(accuracy_study(tmp_path_factory.mktemp("study") / "accuracy")) / "report.html"


def test_the_first_screen_of_a_study_holds_its_whole_answer_and_its_plot(browser, study):
    browser.resize(1280, 800)
    browser.open(study.as_uri())
    assert browser.evaluate("document.querySelectorAll('.ranges tbody tr').length") == 5
    for part in (".ranges", ".answer p:last-of-type", ".answer img"):
        box = browser.evaluate(_box(part))
        assert 0 < box["top"] < box["bottom"] <= 800
        assert box["right"] <= 1280


def test_in_a_narrow_window_plots_are_legible_and_the_table_keeps_its_names(browser, study):
    browser.resize(400, 800)
    browser.open(study.as_uri())
    assert browser.evaluate("document.documentElement.scrollWidth") <= 400
    scales = browser.evaluate("[...document.images].map(i => i.clientWidth / i.naturalWidth)")
    assert len(scales) > 3
    assert min(scales) * 9 / 72 * 150 > 9.5  # pixels, for text of 9 points at 150 dots an inch
    scrolled = "document.querySelector('.scroll')"
    browser.evaluate(f"{scrolled}.scrollIntoView(); {scrolled}.scrollLeft = 5000")
    assert browser.evaluate(f"{scrolled}.scrollLeft") > 500
    box = browser.evaluate(_box("#setting-1 td"))
    seen = f"document.elementFromPoint({box['left'] + 9}, {box['top'] + 9}).innerText"
    assert (browser.evaluate(seen), box["width"] < 200) == (f"#1 {list(STUDY)[1]}", True)


@pytest.mark.parametrize("framed", [False, True])
def test_every_link_that_is_shown_works_also_in_a_frame_like_mlflows(browser, study, framed):
    browser.resize(1280, 800)
    if framed:
        holder = study.with_name("holder.html")
        holder.write_text(_FRAME % json.dumps(study.read_text("utf-8")).replace("<", r"\u003c"))
        browser.open(holder.as_uri())
        browser.enter_frame()
    else:
        browser.open(study.as_uri())
    wait_for(lambda: browser.evaluate("document.readyState == 'complete'"), "the page")
    assert browser.evaluate("window !== top") is framed
    links = "document.querySelectorAll('a[href^=\"#\"]')"
    targets = browser.evaluate(f"[...{links}].map(link => link.getAttribute('href'))")
    assert {"#setting-0", "#table-1", "#rules"} <= set(targets)
    for index, target in enumerate(targets):
        browser.evaluate(f"scrollTo(0, 0); {links}[{index}].click()")
        assert -1 < browser.evaluate(_box(target))["top"] < browser.evaluate("innerHeight"), target
    shown = browser.evaluate("document.body.innerText")
    assert ("The CSV" in shown, "report.csv, beside this page" in shown) == (not framed, framed)
    if not framed:
        saved = study.with_name("downloads")
        browser.call("Browser.setDownloadBehavior", behavior="allow", downloadPath=str(saved))
        browser.evaluate("document.querySelector('.download').click()")
        wait_for((saved / "report.csv").exists, "the download")
        assert (saved / "report.csv").read_bytes() == study.with_name("report.csv").read_bytes()


def test_mlflows_links_show_a_sweeps_runs_by_name_chart_them_and_compare_them(browser, lab):
    lab.run("-m", "head=fused,full", "entropy=exact,topk", "train.steps=3")
    names = [trial.name for trial in lab.sweep().trials]
    program = [Path(sys.executable).parent / "grpo-frontier"]
    server = lab.spawn("ui", "--port", free_port(), program=program)
    printed = "".join(itertools.takewhile(lambda line: "Ctrl-C" not in line, server.stdout))
    table, charts, attached = re.findall(r"http\S+", printed)
    peaks = {RunResult.read(run.path).summary["memory/peak_mib"] for run in lab.folders()}
    browser.resize(1900, 1400)

    browser.open(charts)
    browser.text_once_it_shows("memory/peak_mib vs. time/step_s", *names)
    points = """[...document.querySelectorAll('.js-plotly-plot')]
        .filter(plot => plot.data?.[0]?.mode == 'markers').flatMap(plot => plot.data[0].x)"""
    assert set(wait_for(lambda: browser.evaluate(points), "the scatter plot")) == peaks

    browser.open(table)
    browser.text_once_it_shows(*names, "memory/peak_mib", *(f"{peak:g}" for peak in peaks))
    browser.evaluate("document.querySelector('.ag-header-cell input[type=checkbox]').click()")
    wait_for(lambda: browser.evaluate(f"!!{_button('Compare')}"), "the Compare button")
    browser.evaluate(f"{_button('Compare')}.click()")
    browser.text_once_it_shows("Comparing 5 Runs", *names)

    browser.open(attached)
    browser.text_once_it_shows("report-frontier.png")
    wait_for(lambda: browser.evaluate("!!document.querySelector('iframe')"), "the report's frame")
    assert browser.evaluate("document.querySelector('iframe').sandbox.value") == "allow-scripts"
    requested = {event["request"]["url"] for event in browser.seen("Network.requestWillBeSent")}
    assert {urlsplit(url).hostname for url in requested if url.startswith("http")} == {"127.0.0.1"}


def _box(selector):
    return f"document.querySelector('{selector}').getBoundingClientRect().toJSON()"


def _button(text):
    return f"[...document.querySelectorAll('button')].find(b => b.innerText.trim() == '{text}')"
