"""The report and MLflow's pages in headless Chromium, driven over its DevTools pipe."""

import contextlib
import functools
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
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from grpo_frontier.lab.report.plots.figure import WIDTH
from grpo_frontier.records import RunResult
from tests.lab.harness import free_port, wait_for
from tests.lab.report import studies
from tests.lab.report.test_page import HOSTILE, hostile_runs, report

pytestmark = pytest.mark.slow

_QUIET = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
_LOSSY_FIT = functools.partial(studies.fit, exact=False)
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
    with _opened(tmp_path) as browser:
        yield browser


@contextlib.contextmanager
def _opened(tmp_path):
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

    assert HOSTILE[0] in browser.text_once_it_shows("Run this")
    assert browser.evaluate("document.title") == "GRPO runs"
    requested = {event["request"]["url"] for event in browser.seen("Network.requestWillBeSent")}
    assert {url for url in requested if not url.startswith("data:")} == {alone.as_uri()}

    browser.evaluate(f"{_button('step time')}.click()")
    order = "[...document.querySelectorAll('tbody tr')].map(r => +r.id.split('-')[1])"
    assert browser.evaluate(order) == [6, 5, 4, 3, 2, 1, 7]  # the seventh crashed, and has no time
    for width in (1280, 400):
        browser.resize(width, 720)
        assert browser.evaluate("document.documentElement.scrollWidth") <= width
    assert browser.seen("Log.entryAdded") == browser.seen("Runtime.exceptionThrown") == []


@pytest.fixture(scope="module")
def window(tmp_path_factory):
    """One browser for the tests that only read a page."""
    with _opened(tmp_path_factory.mktemp("window")) as browser:
        yield browser


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    return functools.cache(lambda make: report(make(tmp_path_factory.mktemp("s"))) / "report.html")


@pytest.fixture
def study(pages):
    return pages(studies.accuracy_study)


@pytest.fixture(params=[1280, 400])
def read(request, window, pages):
    """Opens a report, checks what holds for any, and returns what it shows."""

    def read(make):
        width = request.param
        window.resize(width, 800)
        window.open(pages(make).as_uri())
        assert window.evaluate("document.documentElement.scrollWidth") <= width
        boxes = "[...document.querySelectorAll('%s')].map(e => e.getBoundingClientRect().toJSON())"
        for box in window.evaluate(boxes % "td, img, .command"):
            assert 0 <= box["left"] <= box["right"] <= width
        for box in window.evaluate(boxes % "img"):
            assert box["width"] / WIDTH * 9.5 / 72 > 9.5  # the pixels of a plot's smallest text
        for part in (".command pre", ".command button", *[".answer img"] * (width > 400)):
            assert all(
                0 < box["top"] < box["bottom"] <= 800 for box in window.evaluate(boxes % part)[:1]
            )
        names, outcomes = (window.evaluate(boxes % f"td:nth-child({n})") for n in (1, 2))
        for name, outcome in zip(names, outcomes, strict=True):
            assert (
                min(outcome["left"] - name["right"], outcome["top"] - name["bottom"], key=abs) == 0
            )

        def texts(selector, part="innerText"):
            found = window.evaluate(
                f"[...document.querySelectorAll('{selector}')].map(e => e.{part})"
            )
            return [" ".join(text.split()) for text in found]

        return SimpleNamespace(
            text=texts("body")[0],
            cards=texts(".answer > div > .card h3"),
            commands=texts(".card pre"),
            facts=texts(".card"),
            plots=texts(".answer img", "alt"),
            curves=texts(".curves img", "alt"),
            rows=texts("tbody tr"),
            outcomes=texts("td:nth-child(2)"),
            frontier=texts("tr.frontier", "id"),
            times=texts('td[data-heading="step time"]'),
        )

    return read


def test_times_from_a_shared_device_are_all_marked_and_decide_nothing(read):
    page = read(studies.shared_device)
    assert page.frontier == ["setting-0", "setting-2"]  # the third does other work
    assert page.outcomes[1] == "Beaten by #0 in peak memory"
    assert page.times[0] == "10 s* 0.312 s* a completion"
    assert all(cell.count("*") == 2 for cell in page.times)
    assert page.plots == []


def test_a_setting_that_is_best_in_all_but_rounding_is_alone_on_the_frontier(read):
    page = read(studies.one_is_best)
    assert (page.frontier, len(page.cards)) == (["setting-0"], 1)
    assert all(outcome.startswith("Beaten by #0") for outcome in page.outcomes[1:])


def test_where_only_an_error_differs_it_leads_the_page_and_chooses_the_setting(read):
    page = read(studies.only_errors_differ)
    assert page.plots == ["Peak memory against entropy error"]
    assert page.cards == ["Run this: #3 entropy=topk_tail entropy.k=64 exact"]
    assert page.outcomes[:3] == ["Beaten by #3 in entropy error"] * 3


def test_a_loss_that_needs_two_keys_is_found_and_each_setting_has_its_own_test(read):
    page = read(studies.only_the_pair_loses)
    assert "Worse than the baseline: #3 LoRA r=16, adamw_8bit (−0.6" in page.text
    assert ["not known to differ" in row for row in page.rows] == [False, True, True, False]
    assert "pair" not in page.text
    assert not any("#3" in card for card in page.cards)


def test_a_quantised_setting_shows_the_error_that_it_causes_and_where_it_starts(read):
    page = read(studies.quantised)
    for shown in (page.rows[1], page.facts[1]):
        assert "quantisation error 0.46 nats; starts at a reward of 0.025, against 0.158" in shown
    assert "< 0.0001" not in page.text


def test_a_tuned_study_gives_a_command_for_each_range_of_memory(read):
    page = read(studies.accuracy_study)
    assert page.cards == [
        "Run this in 1,600 MiB or more: #1 AdamW-disk exact",
        "Run this in 1,400 to 1,600 MiB: #3 LoRA lossy",
        "Run this in 1,100 to 1,400 MiB: #4 QLoRA lossy",
        "Run this in 949 to 1,100 MiB: #5 minimal lossy",
    ]
    rates = [re.search(r"train\.lr=(\S+)", command)[1] for command in page.commands]
    assert rates == ["3e-05", "0.0003", "0.0003", "0.03"]
    assert "tuned train.lr=0.03 (at the edge)" in page.rows[5]
    assert "with 1 outlying seed of 12, at −0.47" in page.facts[1]
    assert page.plots == ["Peak memory against held-out reward"]
    assert page.curves == ["Held-out reward by step", "Training reward by step"]


def test_the_page_of_a_fit_gives_its_choice_and_trains_on_the_users_task(read):
    page = read(studies.fit)
    assert page.outcomes == ["Did not fit (update)", "Run this", "Not known to be better than #1"]
    assert page.commands == [
        "grpo-frontier run task=digits budget.host_gib=2.2 offload.moments_to_disk=true"
    ]


def test_a_fit_with_no_exact_setting_offers_a_lossy_one_and_chooses_none(read):
    page = read(_LOSSY_FIT)
    assert (page.cards, page.frontier) == (["Fits, but is lossy: #0 lora.rank=16 lossy"], [])
    assert "No exact setting fits." in page.text


def test_each_kind_of_hardware_has_its_own_answer(read):
    page = read(studies.two_machines)
    assert [card.partition(":")[0].removeprefix("Run this in ") for card in page.cards] == [
        *("3,000 MiB or more", "2,000 to 3,000 MiB", "6,000 MiB or more", "4,000 to 6,000 MiB")
    ]
    assert page.plots == ["Peak memory against step time", "Peak GPU memory against step time"]


@pytest.mark.parametrize("framed", [False, True])
def test_links_and_the_copy_button_work_also_in_a_frame_like_mlflows(browser, study, framed):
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
    assert targets == ["#rules"]
    browser.evaluate("addEventListener('copy', () => window.copied = String(getSelection()))")
    click = "document.querySelector('.command button').click()"
    browser.call("Runtime.evaluate", expression=click, userGesture=True)
    assert browser.evaluate(
        "[copied.trim(), document.querySelector('.command button').innerText]"
    ) == [
        "grpo-frontier run offload.moments_to_disk=true train.lr=3e-05 eval.every=5",
        "Copied",
    ]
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
