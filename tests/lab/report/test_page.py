"""The files of a report: which plots it draws, and that users' text stays text in all of them."""

import base64
import itertools
import math
import random
import re
import warnings

import matplotlib as mpl
import pytest
from matplotlib.text import Text

from grpo_frontier.lab.report import plots
from grpo_frontier.lab.report.plots.figure import Sheet, house_style
from tests.lab.harness import Lab
from tests.lab.report.studies import (
    ENTROPY,
    OOM,
    REWARD,
    TOPK,
    accuracy_study,
    only_errors_differ,
    sweep,
)
from tests.lab.report.test_answer import analyse
from tests.lab.report.test_folders import GPU, csv_rows, page_text, record

HOSTILE = [
    "</td><script>document.title='taken'</script><img src=x onerror=alert(1)>",
    r"$\nosuchmacro{$ & _",
    '=HYPERLINK("x")',
    " @SUM(1;2)",
    "-1+1",
    "你好 \x1b[31m {{ 7 * 7 }} \ud800",
]
LEARNING = [{"reward/mean": step / 10} for step in range(5)]


def report(folder):
    out = folder / ".out"
    done = Lab(folder, scripted=False).call("report", folder, "--to", out, "--share-text")
    assert (done.code, done.err) == (0, "")
    return out


def plots_in(out):
    return {file.stem.removeprefix("report-") for file in out.glob("*.png")}


def texts_in(sheet):
    return [text.get_text() for text in sheet.figure.findobj(Text)]


@pytest.fixture
def unrendered(monkeypatch):
    """Plots are laid out and saved as empty files, for tests that look only at their names."""
    monkeypatch.setattr(Sheet, "png", lambda sheet: b"")


def hostile_runs(folder):
    for index, text in enumerate(HOSTILE):
        changes = {"task.system_prompt": text}
        hardware = {"device": "cpu", "cpu": HOSTILE[0] + HOSTILE[1]}
        record(folder, changes, 2000 + 100 * index, 9 - index, steps=LEARNING, hardware=hardware)
    crash = {"status": "crashed", "message": HOSTILE[0]}
    record(folder, {"task.system_prompt": "x" * 5000}, end=crash, hardware={})


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hostile")
    hostile_runs(folder)
    with mpl.rc_context({"text.usetex": True}):  # as a user's matplotlibrc may have it
        return report(folder)


def test_users_text_is_shown_and_is_not_markup(hostile):
    page = (hostile / "report.html").read_text("utf-8")
    assert (page.count("<script"), page.count("<img")) == (1, 2)
    for text in (*HOSTILE[:3], r"你好 \x1b[31m {{ 7 * 7 }} \ud800", f"It crashed. {HOSTILE[0]}"):
        assert text in page_text(hostile)


def test_no_cell_of_the_csv_is_a_formula(hostile):
    prompts = [row["task.system_prompt"] for row in csv_rows(hostile)]
    assert prompts[:5] == [*HOSTILE[:2], *(f"'{text}" for text in HOSTILE[2:5])]


def test_plots_draw_dollars_as_dollars_and_spell_out_what_the_font_lacks(hostile):
    with house_style(), warnings.catch_warnings():
        warnings.simplefilter("error")  # matplotlib warns of a missing glyph
        sheet = plots.sheets(analyse(hostile.parent))["frontier"]
        sheet.png()
    labels = " ".join(texts_in(sheet))
    assert HOSTILE[1] in labels
    assert r"\u4f60\u597d" in labels


def test_the_page_holds_the_same_plots_and_table_as_the_files_and_links_nothing(hostile):
    page = (hostile / "report.html").read_text("utf-8")
    addresses = re.findall(r'(?:src|href)="([^"]*)"', page)
    held = {base64.b64decode(text.split(",")[1]) for text in addresses if ";base64," in text}
    files = ("report.csv", "report-frontier.png", "report-reward.png")
    assert held == {(hostile / name).read_bytes() for name in files}
    assert all(text.startswith(("data:", "#")) for text in addresses)


def test_one_run_gets_its_metrics_and_no_frontier(tmp_path, unrendered):
    record(tmp_path, mib=1234, steps=LEARNING)
    out = report(tmp_path)
    assert "Copy Peak memory 1,234 MiB; step time 5 s." in page_text(out)
    assert plots_in(out) == {"reward"}


def test_with_no_successful_run_it_gives_the_reasons_and_no_command(tmp_path, unrendered):
    record(tmp_path, end=OOM)
    record(tmp_path, TOPK, end={"status": "diverged", "message": "The loss is NaN."})
    out = report(tmp_path)
    text = page_text(out)
    assert "No run finished" in text
    assert "run-0000: It ran out of memory in the update phase. Over budget." in text
    assert "run-0001: It diverged. The loss is NaN." in text
    assert "grpo-frontier run" not in text
    assert [(row["status"], row.get("memory/peak_mib")) for row in csv_rows(out)] == [
        ("oom", None),
        ("diverged", None),
    ]


def test_unlike_hardware_gets_its_own_answer_and_replaces_the_old_plots(tmp_path, unrendered):
    record(tmp_path, mib=2000, seconds=5)
    record(tmp_path, TOPK, mib=3000, seconds=9)
    out = report(tmp_path)
    (out / "report-mine.png").touch()
    record(tmp_path, mib=900, seconds=1, hardware=GPU)
    record(tmp_path, TOPK, mib=500, seconds=0.5, hardware=GPU)
    report(tmp_path)
    assert [(row["hardware"], row["outcome"]) for row in csv_rows(out)] == [
        ("Test CPU, 2 cores, no GPU", "Run this"),
        ("Test CPU, 2 cores, no GPU", "Beaten by #1 in step time and peak memory"),
        ("Test GPU", "Beaten by #4 in step time, peak host memory and peak GPU memory"),
        ("Test GPU", "Run this"),
    ]
    assert plots_in(out) == {"frontier-1", "frontier-2", "host-2", "mine"}


@pytest.mark.parametrize("make", [accuracy_study, only_errors_differ])
def test_the_first_plot_numbers_and_names_every_setting_and_no_number_covers_another(
    tmp_path, make
):
    analysis = analyse(make(tmp_path))
    with house_style():
        drawn = plots.sheets(analysis)
        sheet = drawn[plots.first(analysis, drawn)]
        sheet.png()
        axes = sheet.axes
        boxes = {text.get_text(): Text.get_window_extent(text) for text in axes.texts}
    settings = analysis.section.settings
    assert sorted(int(n) for text in boxes for n in text.split(",")) == [s.number for s in settings]
    assert not any(one.overlaps(other) for one, other in itertools.combinations(boxes.values(), 2))
    faces = {line.get_label(): line.get_mfc() for line in axes.lines}
    assert {s.numbered for s in settings} <= set(texts_in(sheet))
    assert {s for s in settings if faces[s.numbered] != "white"} == set(analysis.frontier)
    bars = [(a[1], b[1]) for lines in axes.collections for a, b in lines.get_segments()]
    found = [d.last for d in analysis.reward.differences.values() if 0 < d.last.margin < math.inf]
    assert sum(sorted(bars), ()) == pytest.approx(sum(sorted((i.low, i.high) for i in found), ()))


def test_the_curves_are_means_over_the_same_number_of_seeds(tmp_path):
    def runs(changes, *ends):
        curves = ({0: 0.1, 10: 0.3, 20: end} for end in ends)
        return {}, [{"changes": changes | {"seed": n}, "held_out": c} for n, c in enumerate(curves)]

    with house_style():
        analysis = analyse(sweep(tmp_path, [runs({}, 0.4, 0.6, 0.9), runs(TOPK, 0.4, 0.6)]))
        axes = plots.sheets(analysis)["held-out"].axes
    assert [line.get_xydata().tolist() for line in axes.lines] == [
        [[0, 0.1], [10, 0.3], [20, 0.5]]
    ] * 2


def test_damaged_events_cost_only_the_curve(tmp_path, unrendered):
    record(tmp_path, steps=LEARNING).events_file.write_text('[1]\n{"what": 2}\n')
    assert plots_in(report(tmp_path)) == set()


def search(folder, runs):
    """A random search over every kind of key, with a fifth of its runs out of memory."""
    rng = random.Random(0)
    for index in range(runs // 2):
        changes = {
            "head.name": rng.choice(["fused", "sparse"]),
            "head.k": rng.choice([64, 1024]),
            "entropy.name": "topk",
            "entropy.k": round(2 ** rng.uniform(4, 11)),
            "cuda_graph.name": rng.choice(["none", "linear"]),
            "train.lr": 10 ** rng.uniform(-6, -4),
            "budget.device_gib": 4,
        }
        sparse = changes["head.name"] == "sparse"
        for seed in (0, 1):
            summary = {
                ENTROPY: 5 / changes["entropy.k"],
                "gradient/error": sparse / changes["head.k"],
                REWARD: index / runs,
                "eval/prompts": 100_000,
                "memory/host_peak_mib": rng.uniform(2000, 4000),
                "rollout_is/k3_mean": 1e-9,
            }
            costs = (2000 if sparse else 3000) * rng.uniform(0.99, 1.01), rng.uniform(4, 8)
            end = OOM if index % 5 == 0 else None
            record(folder, changes | {"seed": seed}, *costs, summary, LEARNING, end, GPU)


@pytest.mark.parametrize("runs", [30, pytest.param(1000, marks=pytest.mark.slow)])
def test_a_search_gets_every_plot_and_a_row_for_every_setting(tmp_path, runs):
    search(tmp_path, runs)
    out = report(tmp_path)
    assert plots_in(out) == set(plots.NAMES) - {"held-out", "objective"}
    assert len(csv_rows(out)) == runs // 2
    assert f"{runs // 5} runs did not finish" in page_text(out)
    assert (out / "report.html").stat().st_size < 10 * 2**20  # small enough to send
