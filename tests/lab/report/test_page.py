"""The files of a report: which plots it draws, and that users' text stays text in all of them."""

import base64
import io
import itertools
import random
import re
import warnings
from collections import defaultdict

import matplotlib as mpl
import pytest
from matplotlib.image import imread
from matplotlib.text import Text

from grpo_frontier.lab.report import plots
from grpo_frontier.lab.report.plots import frontiers, graphs
from grpo_frontier.lab.report.plots.sheet import NUMBERS, Plot, Sheet, house_style
from tests.lab.harness import Lab
from tests.lab.report.test_answer import ERROR, OOM, REWARD, TOPK, analyse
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
    monkeypatch.setattr(Sheet, "finish", lambda sheet, name: Plot(name, sheet.title, "", b""))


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
    assert (page.count("<script"), page.count("<img")) == (1, len(plots_in(hostile)))
    for text in (*HOSTILE[:3], r"你好 \x1b[31m {{ 7 * 7 }} \ud800", f"It crashed. {HOSTILE[0]}"):
        assert text in page_text(hostile)


def test_no_cell_of_the_csv_is_a_formula(hostile):
    prompts = [row["task.system_prompt"] for row in csv_rows(hostile)]
    assert prompts[:5] == [*HOSTILE[:2], *(f"'{text}" for text in HOSTILE[2:5])]


def test_plots_draw_dollars_as_dollars_and_spell_out_what_the_font_lacks(hostile):
    with house_style(), warnings.catch_warnings():
        warnings.simplefilter("error")  # matplotlib warns of a missing glyph
        sheet = frontiers.memory_and_time(analyse(hostile.parent))
        sheet.finish("frontier")
    labels = " ".join(texts_in(sheet))
    assert HOSTILE[1] in labels
    assert r"\u4f60\u597d" in labels


def test_the_page_holds_the_same_plots_and_table_as_the_files_and_links_nothing(hostile):
    page = (hostile / "report.html").read_text("utf-8")
    addresses = re.findall(r'(?:src|href)="([^"]*)"', page)
    held = {base64.b64decode(text.split(",")[1]) for text in addresses if ";base64," in text}
    assert held == {file.read_bytes() for file in hostile.iterdir() if file.suffix != ".html"}
    assert all(text.startswith(("data:", "#")) for text in addresses)


def test_one_run_gets_its_metrics_and_no_frontier(tmp_path, unrendered):
    record(tmp_path, mib=1234, steps=LEARNING)
    out = report(tmp_path)
    assert "The only setting" in page_text(out)
    assert "peak memory 1,234 MiB step time 5 s" in page_text(out)
    assert plots_in(out) == {"phases", "reward"}


def test_with_no_successful_run_it_gives_the_reasons_and_no_command(tmp_path, unrendered):
    record(tmp_path, end=OOM)
    record(tmp_path, TOPK, end={"status": "diverged", "message": "The loss is NaN."})
    out = report(tmp_path)
    text = page_text(out)
    assert "No run finished" in text
    assert "entropy=exact It ran out of memory in the update phase. Over budget." in text
    assert "entropy=topk It diverged. The loss is NaN." in text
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
        ("Test CPU, 2 cores, no GPU", "Leanest, fastest, on the frontier"),
        ("Test CPU, 2 cores, no GPU", "Beaten by #1"),
        ("Test GPU", "Beaten by #4"),
        ("Test GPU", "Leanest, fastest, on the frontier"),
    ]
    assert plots_in(out) == {"frontier-1", "phases-1", "frontier-2", "host-2", "phases-2", "mine"}


def test_a_tick_label_is_not_cut_by_the_edge_of_the_plot(tmp_path):
    record(tmp_path, {})
    with house_style():
        sheet = Sheet(analyse(tmp_path).section, "Title", "Caption")
        (axes,) = sheet.panels(1)
        axes.set(xlim=(0, 20_010), xticks=[10_000, 20_000])
        axes.xaxis.set_major_formatter(NUMBERS)
        pixels = imread(io.BytesIO(sheet.finish("edge").png))
    assert (pixels[:, -10:] == 1).all()
    assert "10,000" in [label.get_text() for label in axes.get_xticklabels()]


def test_the_frontier_shows_the_budget_and_what_did_not_fit_and_no_label_covers_another(tmp_path):
    rng, budget = random.Random(0), {"budget.host_gib": 3}
    for head, k in itertools.product(("fused", "chunked"), (16, 64, 256, 1024, 4096)):
        mib, seconds = (2000, 5) if head == "fused" else (2800, 7)
        changes = {"head.name": head, "entropy.k": k} | TOPK | budget
        record(tmp_path, changes, mib * rng.uniform(0.99, 1.01), seconds * rng.uniform(0.97, 1.03))
    record(tmp_path, {"head.name": "full"} | TOPK | budget, mib=3100, end=OOM)
    analysis = analyse(tmp_path)
    with house_style():
        sheet = frontiers.memory_and_time(analysis)
        _, axes = sheet.figure.axes
        boxes = [text.get_window_extent().padded(-1) for text in axes.texts]
    wanted = {f"#{setting.number} {setting.label}" for setting in analysis.section.finished}
    assert wanted | {"budget 3,072 MiB", "#11 full, entropy.k=256 (in update)"} <= set(
        texts_in(sheet)
    )
    assert [3072, 3072] in [list(line.get_xdata()) for line in axes.lines]
    assert len(boxes) > 3
    assert not any(one.overlaps(other) for one, other in itertools.combinations(boxes, 2))


def test_the_key_says_where_a_point_is_that_lies_under_another(tmp_path):
    record(tmp_path, mib=2000, seconds=5)
    record(tmp_path, TOPK, mib=2000, seconds=5)
    record(tmp_path, {"head.name": "full"}, mib=3000, seconds=3)
    with house_style():
        sheet = frontiers.memory_and_time(analyse(tmp_path))
    (axes,) = sheet.figure.axes
    assert {text.get_text(): text.xy for text in axes.texts} == {"#1": (2000, 5), "#3": (3000, 3)}
    rows = defaultdict(set)
    for text in sheet.figure.texts:
        rows[text.get_position()[1]].add(text.get_text())
    assert list(rows.values())[-4:] == [
        {"#1 fused, exact entropy", "2,000 MiB", "5 s"},
        {"#2 fused, topk", "2,000 MiB, by #1", "5 s"},
        {"#3 full, exact entropy", "3,000 MiB", "3 s"},
        {"fastest"},
    ]


def test_the_key_of_a_long_frontier_is_short_and_holds_both_of_its_answers(tmp_path):
    for n in range(24):
        record(tmp_path, TOPK | {"entropy.k": n + 1}, 2000 * 1.05**n, 90 / 1.15**n)
    with house_style():
        sheet = frontiers.memory_and_time(analyse(tmp_path))
    names = [text.get_text() for text in sheet.figure.texts if text.get_text().startswith("#")]
    assert (len(names), names[0], names[-1]) == (12, "#1 entropy.k=1", "#24 entropy.k=24")


def test_the_graph_plot_counts_padding_and_the_steps_that_no_bucket_held(tmp_path):
    step = {"cuda_graph/steps/d8": 5, "cuda_graph/steps/t64_p2": 1, "cuda_graph/eager_fallbacks": 2}
    summary = {"cuda_graph/planned": 2, "rollout/padding_share": 0.4}
    record(tmp_path, {"cuda_graph.name": "linear"}, summary=summary, steps=[step, step])
    with house_style():
        sheet = graphs.buckets_and_padding(analyse(tmp_path))
    buckets, *bars = sheet.figure.axes
    assert [marks.get_offsets()[0][0] for marks in buckets.collections] == [8, 64]
    assert [axes.patches[0].get_width() for axes in bars] == [2, 40, 25]
    assert "No graph was captured" in sheet.caption


def test_damaged_events_cost_only_the_curve(tmp_path, unrendered):
    record(tmp_path, steps=LEARNING).events_file.write_text('[1]\n{"what": 2}\n')
    assert plots_in(report(tmp_path)) == {"phases"}


SEARCHED = {"head.name": "fused", "head.k": 64, "entropy.k": 64, "cuda_graph.name": "none"}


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
        if index in (1, 2):  # two that differ in their length alone
            changes = {"rollout.max_new_tokens": 16 * index, "budget.device_gib": 4} | SEARCHED
        sparse = changes["head.name"] == "sparse"
        for seed in (0, 1):
            summary = {
                ERROR: 5 / changes["entropy.k"],
                "gradient/error": sparse / changes["head.k"],
                REWARD: rng.random(),
                "memory/host_peak_mib": rng.uniform(2000, 4000),
                "cuda_graph/planned": int(changes["cuda_graph.name"] == "linear"),
                "rollout/padding_share": 0.2,
                "rollout_is/k3_mean": 1e-9,
            }
            steps = [metrics | {"cuda_graph/steps/d8": 3} for metrics in LEARNING]
            costs = (2000 if sparse else 3000) * rng.uniform(0.99, 1.01), rng.uniform(4, 8)
            end = OOM if index % 5 == 0 else None
            record(folder, changes | {"seed": seed}, *costs, summary, steps, end, GPU)


@pytest.mark.parametrize("runs", [30, pytest.param(1000, marks=pytest.mark.slow)])
def test_a_search_gets_every_plot_and_a_row_for_every_setting(tmp_path, runs):
    search(tmp_path, runs)
    out = report(tmp_path)
    assert plots_in(out) == set(plots.NAMES)
    assert len(csv_rows(out)) == runs // 2
    assert f"{runs // 5} runs did not finish" in page_text(out)
    assert (out / "report.html").stat().st_size < 10 * 2**20  # small enough to send
