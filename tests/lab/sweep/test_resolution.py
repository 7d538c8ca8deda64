"""Sweeps that add seeds until each setting's reward is known well enough."""

import re

import pytest

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.report import plots
from grpo_frontier.lab.results.comparison import Scores
from grpo_frontier.lab.results.intervals import Design
from grpo_frontier.lab.sweep import driver
from grpo_frontier.lab.sweep.resolution import Rule
from tests.lab.harness import wait_for
from tests.lab.report.test_folders import csv_rows
from tests.lab.sweep.test_tuning import planned

RULE = Rule(0.05, Design(2, range(3, 21)), "base", ["control"])
STUDY = """
defaults: [config, _self_]
train: {steps: 2, lr: 1e-4, save_model: false}
eval: {every: 1}
hydra:
  mode: MULTIRUN
  sweeper:
    compare:
      full: []
      LoRA: [lora=r16, train.lr=1e-4]
      slow: [train.lr=1e-5]
    control: true
    tune: [train.lr]
    tune_runs: 2
    untuned: [LoRA, slow]
    resolution: 0.1
    max_seeds: 6
"""


def gaps(*last, curve=()):
    return Scores(dict(enumerate(last)), dict(enumerate(curve)))


def base(seeds):
    return gaps(*[0] * seeds, curve=[0] * seeds)


@pytest.mark.parametrize(
    ("own", "seeds"),
    [
        (gaps(0, 0.001, -0.001), 3),
        (gaps(0, 0.03, -0.03), 4),
        (gaps(-0.5, -0.51, -0.49), 3),
        (gaps(0.5, 0.51, 0.49), 4),
        (gaps(0, 0.03, -0.03, curve=(-0.2, -0.201, -0.199)), 4),
        (gaps(0.01, 0.04, -0.02, curve=(-0.2, -0.201, -0.199)), 4),
    ],
    ids=["known", "undecided", "worse", "better", "slower", "slower and ends higher"],
)
def test_only_an_undecided_setting_gets_another_seed_and_the_baseline_with_it(own, seeds):
    known = gaps(0, 0.001, 0)
    wanted = RULE.seeds({"base": base(3), "own": own, "known": known})
    assert wanted == {"base": seeds, "own": seeds, "known": 3}


def test_no_setting_passes_the_budget_or_runs_ahead_and_a_control_only_follows():
    wide = [0.3, -0.3] * 10
    assert RULE.seeds({"base": base(20), "own": gaps(*wide)}) == {"base": 20, "own": 20}
    assert RULE.seeds({"base": base(3), "own": gaps(*wide[:4])}) == {"base": 4, "own": 4}
    assert RULE.seeds({"base": base(3), "control": gaps(*wide[:3])}) == {"base": 3, "control": 3}
    assert RULE.seeds({"base": base(5), "control": gaps(*wide[:3])}) == {"base": 5, "control": 4}


def test_the_forecast_is_the_first_number_of_seeds_at_which_the_spread_would_do():
    needed = RULE.seeds({"base": base(3), "own": gaps(0, 0.03, -0.03)}, in_the_end=True)["own"]
    margins = [RULE.design.critical(n) * 0.03 / n**0.5 for n in range(3, needed + 1)]
    assert margins[-1] <= 0.05 < min(margins[:-1])


@pytest.mark.parametrize(
    ("overrides", "sweeper", "message"),
    [
        ([], {"resolution": 0.05}, "only one setting"),
        (["lora=none,r16"], {"resolution": 0}, "must be above 0"),
        (["lora=none,r16", "seed=3"], {"resolution": 0.05}, "needs several seeds"),
        (["lora=none,r16", "task.eval_size=0"], {"resolution": 0.05}, "holds no prompt out"),
        (["task=digits,arithmetic"], {"resolution": 0.05}, "differ in their held-out prompts"),
        (["lora=none,r16"], {"resolution": 0.05, "sampler": "random"}, "needs a whole grid"),
        (["lora=none,r16", "seed=1,2,3,4"], {"resolution": 1, "max_seeds": 3}, "starts with more"),
        (["train.steps=20,80"], {"resolution": 0.05}, "differ in train.steps, and so do unequal"),
        (["eval.top_p=0.5,1"], {"resolution": 0.05}, "in how those are scored"),
        (["head=fused,full", "train.lr=0"], {"resolution": 0.05}, "no setting can learn"),
        (
            ["head=fused,full", "task=synthetic", "task.eval_size=8"],
            {"resolution": 0.05},
            "no setting can learn",
        ),
        ([], {"control": True}, "Name at least one setting"),
        ([], {"control": True, "compare": {"a": []}}, "needs several seeds"),
        ([], {"only": ["b"], "compare": {"a": []}}, "only names b, .* That has: a"),
        ([], {"untuned": ["b"], "compare": {"a": []}}, "untuned names b"),
    ],
)
def test_what_cannot_be_resolved_is_refused(overrides, sweeper, message):
    with pytest.raises(BadInput, match=message):
        planned(*overrides, **sweeper)


def test_the_baseline_is_the_exact_setting_and_added_seeds_are_the_lowest_unused():
    plan = planned("lora=r16,none", resolution=0.05, seeds=[7, 1])
    assert plan.grid[plan.baseline] == {"lora": "none"}
    assert (plan.seeds, plan.seeds_of({}, 5)) == ([7, 1, 0], [7, 1, 0, 2, 3])


def test_a_study_runs_in_parts_to_its_resolution_and_the_report_has_its_intervals(
    make_lab, monkeypatch
):
    monkeypatch.setattr(plots, "draw", lambda analysis: [])
    lab = make_lab(store=False, mirrors=False)
    (lab.path / "study.yaml").write_text(STUDY)
    first = lab.run("-cn", "study.yaml", "hydra.sweeper.only=[LoRA]")
    assert (first.code, "Note" in first.out.partition("[3 seeds]")[0]) == (0, False)
    assert "takes 6 to 12 runs, besides tuning" in first.out
    assert re.search(r"Likely 2 more runs, with about \d+ s left; at most 6", first.out)
    assert [(t.name, len(t.seeds)) for t in lab.sweep().trials] == [("full", 4), ("LoRA", 4)]

    assert lab.run("-cn", "study.yaml", "hydra.sweeper.parallel=2").code == 0
    (folder,) = lab.outputs.glob("sweeps/*")
    full, lora, slow, control = lab.sweep().trials
    assert [len(entry["runs"]) for entry in full.tuning] == [2, 2]
    assert full.tuning[0]["score"] == pytest.approx(0.75 + 0.01 * (10_000 + 10_001) / 2)
    assert [t.tuned for t in (full, control, lora, slow)] == [{"train.lr": 1e-4}] * 2 + [{}] * 2
    assert (slow.seeds, control.seeds) == ([0, 1, 2], [1000, 1001, 1002, 1003])
    hashes = [start["hash"] for start in lab.starts()]
    assert len(hashes) == len(set(hashes)) == 4 + 4 + 4 + 3 + 4

    rows = {row["name"]: row for row in csv_rows(folder)}
    design = Design(3 * 2, range(3, 7))
    margins = [design.critical(n) / 64 / n**0.5 for n in (3, 4)]
    assert margins[0] > 0.1 > margins[1] == pytest.approx(float(rows["LoRA"]["reward_margin"]))
    assert (rows["slow"]["reward_verdict"], float(rows["slow"]["curve_difference"]) < 0) == (
        "worse",
        True,
    )
    assert [row["frontier"] == "true" for row in rows.values()] == [True, True, False, False]
    assert [trial.frontier for trial in lab.sweep().trials] == [True, True, False, False]
    assert (lab.run("-cn", "study.yaml").code, len(lab.starts())) == (0, len(hashes))


def test_a_killed_sweep_keeps_its_results_so_far_and_goes_on_until_its_budget_ends(bare_lab):
    aims = ("hydra.sweeper.resolution=0.001", "hydra.sweeper.max_seeds=4")
    sweep = ("-m", "train.steps=2", "head=fused,full", *aims)
    child = bare_lab.spawn(*sweep, SCRIPTED_HANG_AT="8")
    wait_for(lambda: bare_lab.steps_recorded() == 15, "the last run")
    child.kill()
    child.wait()
    assert [(t.status, len(t.runs)) for t in bare_lab.sweep().trials] == [("ok", 4), ("ok", 3)]
    assert [trial.frontier for trial in bare_lab.sweep().trials] == [True, False]

    done = bare_lab.run(*sweep)
    assert [(t.status, t.seeds) for t in bare_lab.sweep().trials] == [("ok", [0, 1, 2, 3])] * 2
    assert (done.code, len(bare_lab.starts()), len(bare_lab.folders())) == (0, 9, 8)
    assert "Not yet known to ± 0.001: #1 head=full." in done.out


def test_a_comparison_that_raises_costs_the_sweep_neither_its_runs_nor_its_table(
    bare_lab, monkeypatch
):
    monkeypatch.setattr(driver, "analyses", lambda *_: 1 / 0)
    done = bare_lab.run("-m", "train.steps=2", "head=fused,full")
    assert (done.code, bare_lab.sweep().status) == (0, "ok")
    assert "head=full" in done.out.rpartition("The settings were not compared")[2]
