"""What a report concludes from runs whose right answer is known."""

import itertools
import random
from dataclasses import replace

import pytest

from grpo_frontier.lab.report import caveats, sources, wording
from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.noise import Noise
from grpo_frontier.lab.report.settings import sections
from tests.lab.report.test_folders import GPU, record

MEMORY, ERROR, REWARD = "memory/peak_mib", "entropy/error_mean", "reward/eval_after"
TOPK = {"entropy.name": "topk"}
OOM = {"status": "oom", "phase": "update", "message": "Over budget."}


def analyse(folder, objectives=None, **noise):
    (section,) = sections(sources.read([folder]).runs)
    return Analysis.of(section, objectives or {}, Noise(**noise))


def picked(analysis):
    return {pick.title: pick.setting.name for pick in analysis.picks}


def verdicts(analysis):
    return {finding.subject: finding.verdict for finding in wording.findings(analysis)}


def importances(analysis):
    return {
        (key, measure.good): item
        for measure, by_key in analysis.importances.items()
        for key, item in by_key.items()
    }


def beaten(analysis):
    return {loser.name: winner.name for loser, winner in analysis.beaten.items()}


def test_each_question_gets_its_own_answer_among_the_settings_that_fit(tmp_path):
    budget = {"budget.host_gib": 3}
    for head, mib, seconds, error in [
        ("fused", 1500, 9, 0.01),
        ("sparse", 2500, 4, 0.02),
        ("chunked", 2800, 7, 0),
    ]:
        record(tmp_path, {"head.name": head} | budget, mib, seconds, {"gradient/error": error})
    record(tmp_path, {"head.name": "full"} | budget, mib=900, end=OOM)
    analysis = analyse(tmp_path)
    assert picked(analysis) == {
        "leanest": "head=fused",
        "fastest within budget": "head=sparse",
        "lowest numerical error": "head=chunked",
    }
    assert beaten(analysis) == {}
    assert wording.left_out(analysis) == "Of 4 settings, 1 did not fit."


@pytest.mark.parametrize(
    ("mib", "seconds", "verdict", "dominated"),
    [
        (1970, 4.6, "saved nothing here, and raised numerical error.", True),
        (1940, 4.6, "saved memory, but raised numerical error.", False),
        (1970, 4.4, "saved time, but raised numerical error.", False),
        (2100, 5.0, "saved nothing here, and cost memory and raised numerical error.", True),
    ],
)
def test_a_saving_counts_only_beyond_the_noise(tmp_path, mib, seconds, verdict, dominated):
    record(tmp_path, mib=2000, seconds=5, summary={ERROR: 1e-7})
    record(tmp_path, TOPK, mib, seconds, {ERROR: 0.05})
    analysis = analyse(tmp_path)
    assert verdicts(analysis) == {"entropy=topk": verdict}
    assert beaten(analysis) == ({"entropy=topk": "entropy=exact"} if dominated else {})
    assert ("entropy=topk" in picked(analysis).values()) is not dominated


@pytest.mark.parametrize(
    ("seconds", "verdict"),
    [((8.0, 6.1, 5.6), "saved nothing here."), ((8.0, 5.3, 6.4), "saved time.")],
)
def test_a_saving_over_three_seeds_must_stand_out_from_their_scatter(tmp_path, seconds, verdict):
    """The means are 22% apart in both cases. By hand, t is 3.8 and 33 against a limit of 4.3."""
    for seed, (exact, topk) in enumerate(zip((10.0, 7.1, 8.3), seconds, strict=True)):
        record(tmp_path, {"seed": seed}, seconds=exact)
        record(tmp_path, TOPK | {"seed": seed}, seconds=topk)
    assert verdicts(analyse(tmp_path)) == {"entropy=topk": verdict}


def test_a_quieter_machine_can_claim_a_smaller_saving(tmp_path):
    record(tmp_path, seconds=5)
    record(tmp_path, TOPK, seconds=4.8)
    assert picked(analyse(tmp_path))["fastest"] == "entropy=exact"
    assert picked(analyse(tmp_path, time=0.02))["fastest"] == "entropy=topk"


def test_a_saving_that_needs_another_setting_says_which(tmp_path):
    for head, (exact, topk) in {"fused": (2000, 2010), "chunked": (3000, 2400)}.items():
        record(tmp_path, {"head.name": head}, exact)
        for k in (64, 256):
            record(tmp_path, {"head.name": head, "entropy.k": k} | TOPK, topk)
    findings = {finding.subject: finding for finding in wording.findings(analyse(tmp_path))}
    assert findings["entropy=topk"].verdict == "saved memory (only with head=chunked)."
    assert "in 4 pairs: peak memory 20% lower in 2 of them" in findings["entropy=topk"].evidence
    assert findings["entropy.k=64"].verdict == "saved nothing here."


def test_a_condition_stands_beside_the_one_cost_that_it_holds_for(tmp_path):
    for estimator, seconds in (("exact", 7), ("topk", 5)):
        record(tmp_path, {"entropy.name": estimator})
        record(tmp_path, {"entropy.name": estimator, "head.name": "full"}, 2500, seconds)
    verdict = verdicts(analyse(tmp_path))["head=full"]
    assert verdict == "saved nothing here, and cost time (only with entropy=exact) and memory."


def test_one_lucky_timing_among_many_pairs_is_no_saving(tmp_path):
    for tokens in (128, 256, 512, 1024):
        shared = {"train.micro_batch_tokens": tokens}
        record(tmp_path, shared, seconds=5)
        record(tmp_path, shared | TOPK, seconds=4.4 if tokens == 256 else 5)
    finding = wording.findings(analyse(tmp_path))[0]
    assert (finding.subject, finding.verdict) == ("entropy=topk", "saved nothing here.")
    assert "no consistent difference in step time" in finding.evidence


@pytest.mark.parametrize(("seconds", "fastest"), [(4.4, "entropy=exact"), (3.5, "entropy=topk")])
def test_the_luckiest_of_many_like_runs_is_not_named_the_fastest(tmp_path, seconds, fastest):
    for head, entropy in itertools.product(("fused", "full", "chunked"), ("exact", "topk")):
        lucky = (head, entropy) == ("chunked", "topk")
        changes = {"head.name": head, "entropy.name": entropy}
        record(tmp_path, changes, seconds=seconds if lucky else 5)
    assert picked(analyse(tmp_path))["fastest"].endswith(fastest)


def test_costs_that_are_each_within_the_noise_are_no_tie_when_they_add_up(tmp_path):
    for (on_disk, recomputed), (mib, seconds) in {
        (False, False): (3005, 6.5),
        (False, True): (2717, 6.5),
        (True, False): (2005, 7.1),
        (True, True): (1736, 7.4),
    }.items():
        changes = {"offload.moments_to_disk": on_disk, "train.activation_checkpointing": recomputed}
        record(tmp_path, changes, mib, seconds)
    times = {pick.title: pick.setting.metrics["time/step_s"] for pick in analyse(tmp_path).picks}
    assert times == {"leanest": 7.4, "fastest": 6.5}


def test_settings_that_beat_each_other_in_a_circle_leave_one_standing(tmp_path):
    """Each is ahead of the next beyond the noise in one metric, and within it in the other two."""
    steps = {"fused": (0, 1.2, 0.6), "full": (0.6, 0, 1.2), "chunked": (1.2, 0.6, 0)}
    for head, (a, b, c) in steps.items():
        record(tmp_path, {"head.name": head}, 2000 * 1.02**a, 5 * 1.1**b, {ERROR: 1.1**c})
    losers = beaten(analyse(tmp_path))
    assert 0 < len(losers) < 3
    assert not set(losers) & set(losers.values())


def test_a_setting_without_a_metric_dominates_none_that_has_it(tmp_path):
    record(tmp_path, mib=3000, summary={ERROR: 0})
    record(tmp_path, {"entropy.name": "none"}, mib=2000)
    analysis = analyse(tmp_path)
    assert beaten(analysis) == {}
    assert picked(analysis)["lowest numerical error"] == "entropy=exact"


def test_a_time_from_a_shared_device_decides_nothing(tmp_path):
    record(tmp_path, seconds=5)
    record(tmp_path, TOPK, seconds=2, effective={"shared_device": True})
    analysis = analyse(tmp_path)
    assert (picked(analysis)["fastest"], beaten(analysis)) == ("entropy=exact", {})
    assert verdicts(analysis) == {"entropy=topk": "saved no memory here."}


def test_a_value_whose_time_is_unknown_is_charged_only_for_what_is_known(tmp_path):
    record(tmp_path, mib=2000, seconds=5)
    record(tmp_path, TOPK, mib=2200, seconds=2, effective={"shared_device": True})
    assert verdicts(analyse(tmp_path)) == {"entropy=topk": "cost memory."}


def graphs(name, captured):
    summary = {"cuda_graph/planned": 4, "cuda_graph/captured": captured}
    return {"changes": {"cuda_graph.name": name}, "summary": summary}


@pytest.mark.parametrize(
    ("captured", "fastest", "verdict", "evidence"),
    [
        (0, "none", "saved no memory here.", "step time cannot be judged without a captured graph"),
        (4, "linear", "saved time.", "step time 20% lower"),
    ],
)
def test_graphs_get_credit_for_time_only_where_they_were_captured(
    tmp_path, captured, fastest, verdict, evidence
):
    record(tmp_path, seconds=10)
    record(tmp_path, seconds=8, **graphs("linear", captured))
    analysis = analyse(tmp_path)
    (finding,) = wording.findings(analysis)
    assert picked(analysis)["fastest"] == f"cuda_graph={fastest}"
    assert finding.verdict == verdict
    assert evidence in finding.evidence
    assert any("captured none" in text for text in caveats.of_section(analysis)) == (not captured)


def test_with_no_graph_captured_no_buckets_are_named_the_fastest(tmp_path):
    record(tmp_path, seconds=10, **graphs("linear", 0))
    record(tmp_path, seconds=8, **graphs("exponential", 0))
    analysis = analyse(tmp_path)
    assert "fastest" not in picked(analysis)
    assert "cannot be judged without a captured graph" in wording.absences(analysis)[0]


def test_times_compare_when_every_run_has_the_same_uncaptured_graphs(tmp_path):
    for head, seconds in (("fused", 10), ("sparse", 8)):
        run = graphs("linear", 0)
        record(tmp_path, run["changes"] | {"head.name": head}, 2000, seconds, run["summary"])
    assert picked(analyse(tmp_path))["fastest"] == "head=sparse"


def test_pairs_that_rest_on_one_run_say_so(tmp_path):
    record(tmp_path)
    for name, k in itertools.product(("topk", "topk_tail"), (64, 256)):
        record(tmp_path, {"entropy.name": name, "entropy.k": k})
    evidence = {item.subject: item.evidence for item in wording.findings(analyse(tmp_path))}
    assert "in 2 pairs that share one run:" in evidence["entropy=topk"]
    assert "in 2 pairs:" in evidence["entropy.k=64"]


@pytest.mark.parametrize(
    ("gains", "verdict", "best"),
    [
        ((0.05, 0.06, 0.05), "improved reward.", "entropy=topk"),
        ((0.15, -0.1, 0.11), "saved nothing here.", "entropy=exact"),
    ],
)
def test_reward_is_compared_seed_by_seed(tmp_path, gains, verdict, best):
    """The seeds differ far more than the settings do, so only pairing can see the first gain."""
    for seed in range(3):
        record(tmp_path, {"seed": seed}, summary={REWARD: 0.2 + 0.3 * seed})
    for seed in (2, 0, 1):
        record(tmp_path, {"seed": seed} | TOPK, summary={REWARD: 0.2 + 0.3 * seed + gains[seed]})
    analysis = analyse(tmp_path)
    assert verdicts(analysis) == {"entropy=topk": verdict}
    assert picked(analysis)["highest reward"] == best
    assert analysis.section.settings[1].command == "grpo-frontier run entropy.name=topk"


def test_a_sweeps_best_mean_reward_is_not_recommended_when_the_seeds_call_it_a_tie(tmp_path):
    for seed, (exact, topk) in enumerate([(0.78, 0.86), (0.84, 0.83), (0.78, 0.81)]):
        record(tmp_path, {"seed": seed}, summary={REWARD: exact, ERROR: 0})
        record(tmp_path, TOPK | {"seed": seed}, summary={REWARD: topk, ERROR: 0.06})
    runs = [
        replace(run, best_in=REWARD) if run.spec.entropy.name == "topk" else run
        for run in sources.read([tmp_path]).runs
    ]
    analysis = Analysis.of(sections(runs)[0], {REWARD: "maximize"}, Noise())
    assert picked(analysis)["highest reward"] == "entropy=exact"


def test_a_lead_in_reward_on_one_seed_is_called_luck_and_still_protects_its_setting(tmp_path):
    record(tmp_path, mib=2000, summary={REWARD: 0.5})
    record(tmp_path, {"train.lr": 1e-4}, mib=3000, summary={REWARD: 0.7})
    analysis = analyse(tmp_path)
    assert beaten(analysis) == {}
    assert "may be luck" in wording.cards(analysis)[-1].remarks[0]
    assert "reward cannot be judged on one seed" in wording.findings(analysis)[0].evidence


def test_one_seed_out_of_memory_fails_a_setting_and_one_crash_does_not(tmp_path):
    for changes, end in (({}, OOM), (TOPK, {"status": "crashed"})):
        record(tmp_path, changes)
        record(tmp_path, changes | {"seed": 1}, end=end)
    assert [s.trial.status for s in analyse(tmp_path).section.settings] == ["oom", "ok"]


def test_a_sweeps_own_objective_gets_an_answer_and_a_say_in_dominance(tmp_path):
    record(tmp_path, mib=2000, summary={"rollout/tokens_per_s": 100})
    record(tmp_path, TOPK, mib=3000, summary={"rollout/tokens_per_s": 150})
    assert beaten(analyse(tmp_path)) == {"entropy=topk": "entropy=exact"}
    analysis = analyse(tmp_path, {"rollout/tokens_per_s": "maximize"})
    assert beaten(analysis) == {}
    assert picked(analysis)["highest rollout/tokens_per_s"] == "entropy=topk"


def test_on_a_gpu_offloading_is_charged_for_its_host_memory(tmp_path):
    host = "memory/host_peak_mib"
    record(
        tmp_path,
        {"offload.reference": True, "algo.beta": 0.1},
        6000,
        summary={host: 5000},
        hardware=GPU,
    )
    record(tmp_path, {"algo.beta": 0.1}, 9000, summary={host: 2000}, hardware=GPU)
    verdict = verdicts(analyse(tmp_path))["offload.reference=true"]
    assert verdict == "saved memory, but cost host memory."


def test_only_keys_that_vary_and_have_an_effect_name_a_setting(tmp_path):
    record(tmp_path, {"entropy.k": 8, "output_dir": "here"})
    record(tmp_path, {"entropy.k": 16, "output_dir": "there"})
    disk = record(tmp_path, {"offload.name": "disk", "offload.moments_to_disk": True})
    label = disk.path / "run.json"
    label.write_text(label.read_text().replace("offload.moments_to_disk=true", "offload=disk"))
    section = analyse(tmp_path).section
    assert [(s.name, len(s.runs)) for s in section.settings] == [
        ("offload=none", 2),
        ("offload=disk", 1),
    ]
    assert "here" not in section.settings[0].command


def test_runs_on_edited_data_are_not_averaged(tmp_path):
    for digest in ("before", "before", "after"):
        record(tmp_path, effective={"task.data_hash": digest})
    analysis = analyse(tmp_path)
    assert [len(setting.runs) for setting in analysis.section.settings] == [2, 1]
    assert "do not all do the same work" in next(caveats.of_section(analysis))


def test_a_run_that_could_not_learn_gets_a_command_that_can(tmp_path):
    record(tmp_path, TOPK | {"train.lr": 0.0, "train.steps": 3, "probe.every": 1})
    record(tmp_path, {"train.steps": 3})
    commands = [setting.training_command for setting in analyse(tmp_path).section.settings]
    assert commands == ["grpo-frontier run entropy.name=topk", None]


def test_the_command_that_trains_starts_from_the_real_weights(tmp_path):
    record(tmp_path, {"model.init": "random", "task.name": "synthetic", "head.name": "full"})
    (setting,) = analyse(tmp_path).section.settings
    assert "model.init=random" in setting.command
    assert setting.training_command == "grpo-frontier run head.name=full"


def test_in_a_grid_a_key_matters_by_what_it_changed(tmp_path):
    for head, tokens in itertools.product(("fused", "full"), (384, 768)):
        changes = {"head.name": head, "train.micro_batch_tokens": tokens}
        record(tmp_path, changes, 3000 if head == "full" else 2000, 4 if tokens == 768 else 5)
    found = {about: item.size for about, item in importances(analyse(tmp_path)).items()}
    assert found == pytest.approx(
        {
            ("head", "memory"): 0.5,
            ("head", "time"): 0,
            ("train.micro_batch_tokens", "memory"): 0,
            ("train.micro_batch_tokens", "time"): 0.2,
        }
    )


def test_a_key_matters_by_the_largest_change_that_the_text_reports(tmp_path):
    for tokens, mib in ((128, 2200), (256, 2400), (512, 3600)):
        record(tmp_path, {"train.micro_batch_tokens": tokens}, 2000)
        record(tmp_path, {"train.micro_batch_tokens": tokens, "head.name": "full"}, mib)
    analysis = analyse(tmp_path)
    assert "peak memory 10% to 80% higher" in wording.findings(analysis)[0].evidence
    assert importances(analysis)["head", "memory"].size == pytest.approx(0.8)


def estimated(analysis):
    assert analysis.contrasts == []
    found = {about: item for about, item in importances(analysis).items() if item.size}
    assert all(item.estimated for item in found.values())
    return {about: item.size for about, item in found.items()}


def test_a_search_with_no_matched_pairs_names_the_keys_that_mattered_and_no_other(tmp_path):
    """The small effect lies under the large one, and the sampler has moved lr with the head."""
    rng = random.Random(0)
    for _ in range(40):
        full, recomputed = rng.random() < 0.5, rng.random() < 0.5
        changes = {
            "head.name": "full" if full else "fused",
            "train.activation_checkpointing": recomputed,
            "train.lr": rng.uniform(1e-6, 1e-4) + (8e-5 if full else 0),
            "algo.clip_high": rng.random(),
        }
        mib = (3000 if full else 2000) * (0.95 if recomputed else 1) * rng.uniform(0.99, 1.01)
        record(tmp_path, changes, mib, 5 * rng.uniform(0.95, 1.05))
    assert estimated(analyse(tmp_path)) == pytest.approx(
        {("head", "memory"): 0.5, ("train.activation_checkpointing", "memory"): 0.05}, abs=0.02
    )


def test_a_search_without_any_scatter_names_only_the_key_that_mattered(tmp_path):
    for trial in range(16):
        head, mib = ("full", 3000) if trial % 2 else ("fused", 2000)
        record(tmp_path, {"head.name": head, "train.lr": 1e-6 * (trial + 1)}, mib)
    assert estimated(analyse(tmp_path)) == pytest.approx({("head", "memory"): 0.5})
