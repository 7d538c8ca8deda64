"""What a report concludes from runs whose right answer is known."""

import itertools
import random

import pytest

from grpo_frontier.lab.report import caveats, commands, findings, sources, summary
from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.noise import Noise
from grpo_frontier.lab.report.settings import sections
from tests.lab.report.test_folders import GPU, record

MEMORY, ERROR, REWARD = "memory/peak_mib", "entropy/error_mean", "reward/eval_after"
TOPK = {"entropy.name": "topk"}
OOM = {"status": "oom", "phase": "update", "message": "Over budget."}


def analyse(folder, objectives=None, **noise):
    (section,) = sections(sources.read([folder]).runs)
    return Analysis(section, objectives or {}, Noise(**noise))


def picked(analysis):
    return {title: s.name for s, titles in analysis.titles.items() for title in titles}


def verdicts(analysis):
    return {finding.subject: finding.verdict for finding in findings.findings(analysis)}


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
        "fastest": "head=sparse",
        "lowest gradient error": "head=chunked",
    }
    assert beaten(analysis) == {}
    assert summary.sentences(analysis)[0].startswith("#4 head=full did not fit in 3,072 MiB.")


@pytest.mark.parametrize(
    ("mib", "seconds", "verdict", "titles"),
    [
        (1970, 4.6, "saved nothing here, and raised numerical error.", []),
        (1940, 4.6, "saved memory, but raised numerical error.", ["leanest"]),
        (1970, 4.4, "saved time, but raised numerical error.", ["fastest"]),
        (2100, 5.0, "saved nothing here, and cost memory and raised numerical error.", []),
    ],
)
def test_a_saving_counts_only_beyond_the_noise(tmp_path, mib, seconds, verdict, titles):
    record(tmp_path, mib=2000, seconds=5, summary={ERROR: 1e-7})
    record(tmp_path, TOPK, mib, seconds, {ERROR: 0.05})
    analysis = analyse(tmp_path)
    assert verdicts(analysis) == {"entropy=topk": verdict}
    assert [title for title, name in picked(analysis).items() if name == "entropy=topk"] == titles
    assert beaten(analysis) == ({"entropy=topk": "entropy=exact"} if mib > 2000 else {})


def test_a_quieter_machine_can_claim_a_smaller_saving(tmp_path):
    record(tmp_path, seconds=5)
    record(tmp_path, TOPK, seconds=4.8)
    assert "fastest" not in picked(analyse(tmp_path))
    assert picked(analyse(tmp_path, time=0.02))["fastest"] == "entropy=topk"


def test_a_saving_that_needs_another_setting_says_which(tmp_path):
    for head, (exact, topk) in {"fused": (2000, 2010), "chunked": (3000, 2400)}.items():
        record(tmp_path, {"head.name": head}, exact)
        for k in (64, 256):
            record(tmp_path, {"head.name": head, "entropy.k": k} | TOPK, topk)
    said = {finding.subject: finding for finding in findings.findings(analyse(tmp_path))}
    assert said["entropy=topk"].verdict == "saved memory (only with head=chunked)."
    assert "in 4 pairs: peak memory 20% lower in 2 of them" in said["entropy=topk"].evidence
    assert said["entropy.k=64"].verdict == "saved nothing here."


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
    finding = findings.findings(analyse(tmp_path))[0]
    assert (finding.subject, finding.verdict) == ("entropy=topk", "saved nothing here.")
    assert "no consistent difference in step time" in finding.evidence


def test_a_setting_14_percent_slower_is_not_among_the_fastest(tmp_path):
    for (on_disk, recomputed), (mib, seconds) in {
        (False, False): (3005, 6.5),
        (False, True): (2717, 6.5),
        (True, False): (2005, 7.1),
        (True, True): (1736, 7.4),
    }.items():
        changes = {"offload.moments_to_disk": on_disk, "train.activation_checkpointing": recomputed}
        record(tmp_path, changes, mib, seconds)
    analysis = analyse(tmp_path)
    assert {setting.number: titles for setting, titles in analysis.titles.items()} == {
        4: ["leanest"]
    }
    tie = "No setting is clearly the fastest: #1, #2 and #3 are within 10% of 6.5 s."
    assert tie in summary.sentences(analysis)


def test_a_setting_without_a_metric_dominates_none_that_has_it(tmp_path):
    record(tmp_path, mib=3000, summary={ERROR: 0})
    record(tmp_path, {"entropy.name": "none"}, mib=2000)
    analysis = analyse(tmp_path)
    assert beaten(analysis) == {}


def test_a_time_from_a_shared_device_decides_nothing(tmp_path):
    record(tmp_path, seconds=5)
    record(tmp_path, TOPK, seconds=2, effective={"shared_device": True})
    analysis = analyse(tmp_path)
    assert picked(analysis) == {}
    assert "times cannot be judged on a shared device" in summary.sentences(analysis)[1]
    assert verdicts(analysis) == {"entropy=topk": "saved no memory here."}


def test_a_value_whose_time_is_unknown_is_charged_only_for_what_is_known(tmp_path):
    record(tmp_path, mib=2000, seconds=5)
    record(tmp_path, TOPK, mib=2200, seconds=2, effective={"shared_device": True})
    assert verdicts(analyse(tmp_path)) == {"entropy=topk": "cost memory."}


def graphs(name, captured):
    counts = {"cuda_graph/planned": 4, "cuda_graph/captured": captured}
    return {"changes": {"cuda_graph.name": name}, "summary": counts}


@pytest.mark.parametrize(
    ("captured", "fastest", "verdict", "evidence"),
    [
        (0, None, "saved no memory here.", "step time cannot be judged without a captured graph"),
        (4, "cuda_graph=linear", "saved time.", "step time 20% lower"),
    ],
)
def test_graphs_get_credit_for_time_only_where_they_were_captured(
    tmp_path, captured, fastest, verdict, evidence
):
    record(tmp_path, seconds=10)
    record(tmp_path, seconds=8, **graphs("linear", captured))
    analysis = analyse(tmp_path)
    (finding,) = findings.findings(analysis)
    assert picked(analysis).get("fastest") == fastest
    assert finding.verdict == verdict
    assert evidence in finding.evidence
    assert any("captured none" in text for text in caveats.of_section(analysis)) == (not captured)


def test_with_no_graph_captured_no_buckets_are_named_the_fastest(tmp_path):
    record(tmp_path, seconds=10, **graphs("linear", 0))
    record(tmp_path, seconds=8, **graphs("exponential", 0))
    analysis = analyse(tmp_path)
    assert "fastest" not in picked(analysis)
    assert "cannot be judged without a captured graph" in summary.sentences(analysis)[1]


def test_times_compare_when_every_run_has_the_same_uncaptured_graphs(tmp_path):
    for head, seconds in (("fused", 10), ("sparse", 8)):
        run = graphs("linear", 0)
        record(tmp_path, run["changes"] | {"head.name": head}, 2000, seconds, run["summary"])
    assert picked(analyse(tmp_path))["fastest"] == "head=sparse"


def test_pairs_that_rest_on_one_run_say_so(tmp_path):
    record(tmp_path)
    for name, k in itertools.product(("topk", "topk_tail"), (64, 256)):
        record(tmp_path, {"entropy.name": name, "entropy.k": k})
    evidence = {item.subject: item.evidence for item in findings.findings(analyse(tmp_path))}
    assert "in 2 pairs that share one run:" in evidence["entropy=topk"]
    assert "in 2 pairs:" in evidence["entropy.k=64"]


def test_one_seed_out_of_memory_fails_a_setting_and_one_crash_does_not(tmp_path):
    for changes, end in (({}, OOM), (TOPK, {"status": "crashed"})):
        record(tmp_path, changes)
        record(tmp_path, changes | {"seed": 1}, end=end)
    assert [s.trial.status for s in analyse(tmp_path).section.settings] == ["oom", "ok"]


def test_a_sweeps_own_objective_gets_an_answer_and_a_say_in_dominance(tmp_path):
    record(tmp_path, mib=2000, summary={"rollout/tokens_per_s": 100})
    record(tmp_path, TOPK, mib=3000, summary={"rollout/tokens_per_s": 150})
    assert beaten(analyse(tmp_path)) == {"entropy=topk": "entropy=exact"}
    analysis = analyse(tmp_path, {MEMORY: "minimize", "rollout/tokens_per_s": "maximize"})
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
    assert "here" not in commands.again(section.settings[0])


def test_runs_on_edited_data_are_not_averaged(tmp_path):
    for digest in ("before", "before", "after"):
        record(tmp_path, effective={"task.data_hash": digest})
    analysis = analyse(tmp_path)
    assert [len(setting.runs) for setting in analysis.section.settings] == [2, 1]
    assert "may not all do the same work" in next(caveats.of_section(analysis))


def test_a_run_that_could_not_learn_gets_a_command_that_can(tmp_path):
    record(tmp_path, TOPK | {"train.lr": 0.0, "train.steps": 3, "probe.every": 1})
    record(tmp_path, {"train.steps": 3})
    offered = [commands.training(setting) for setting in analyse(tmp_path).section.settings]
    assert offered == ["grpo-frontier run entropy.name=topk", None]


def test_the_command_that_trains_starts_from_the_real_weights(tmp_path):
    record(tmp_path, {"model.init": "random", "task.name": "synthetic", "head.name": "full"})
    (setting,) = analyse(tmp_path).section.settings
    assert "model.init=random" in commands.again(setting)
    assert commands.training(setting) == "grpo-frontier run head.name=full"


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
    assert "peak memory 10% to 80% higher" in findings.findings(analysis)[0].evidence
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
