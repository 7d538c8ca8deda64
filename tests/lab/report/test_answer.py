"""What a report concludes from runs whose right answer is known."""

import itertools
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_frontier.lab.report import answer, caveats, commands, sources, table
from grpo_frontier.lab.report.analysis import Analysis, analyses
from grpo_frontier.lab.report.measures import Verdict
from grpo_frontier.lab.report.noise import Noise
from grpo_frontier.lab.report.settings import sections
from grpo_frontier.lab.results.intervals import Design
from grpo_frontier.records import RunResult
from grpo_frontier.spec import RunSpec
from tests.lab.harness import Lab
from tests.lab.report.studies import (
    ADAM_8BIT,
    DISK,
    ENTROPY,
    GRADIENT,
    LEAN_AND_GOOD,
    LORA,
    MEMORY,
    REWARD,
    STUDY,
    TIME,
    TOPK,
    accuracy_study,
    setting,
    sweep,
)
from tests.lab.report.test_folders import CPU, GPU, csv_rows, no_plots, page_text, record  # noqa: F401

COSTS = {MEMORY: "minimize", TIME: "minimize"}
FULL = {"head.name": "full"}


def analyse(*folders, **noise):
    (analysis,) = analyses(sources.read(folders), Noise(**noise))
    return analysis


def said(analysis):
    return " ".join([*answer.warnings(analysis), *answer.sentences(analysis)])


def frontier(analysis):
    return sorted(setting.number for setting in analysis.frontier)


def picks(analysis):
    return [[setting.number for setting in group] for group in analysis.picks]


@pytest.mark.parametrize(
    ("mib", "seconds", "error", "standing", "to_run"),
    [
        (1970, 4.6, 2e-7, [1], [1]),
        (1970, 4.6, 0.05, [1], [1]),
        (1940, 4.6, 2e-7, [2], [2]),
        (1940, 4.6, 0.05, [1, 2], [2, 1]),
        (1970, 4.4, 0.05, [1, 2], [1]),
        (2100, 4.4, 2e-7, [1, 2], [1, 2]),
    ],
)
def test_a_saving_counts_only_beyond_the_noise(tmp_path, mib, seconds, error, standing, to_run):
    record(tmp_path, mib=2000, seconds=5, summary={ENTROPY: 1e-7})
    record(tmp_path, TOPK, mib, seconds, {ENTROPY: error})
    analysis = analyse(tmp_path)
    assert (frontier(analysis), picks(analysis)) == (standing, [to_run])


def test_a_quieter_machine_can_claim_a_smaller_saving(tmp_path):
    record(tmp_path, seconds=5)
    record(tmp_path, TOPK, seconds=4.8)
    assert (frontier(analyse(tmp_path)), frontier(analyse(tmp_path, time=0.02))) == ([1], [2])


def test_steps_that_are_each_within_the_noise_do_not_add_up_to_a_lost_setting(tmp_path):
    for tokens, mib, seconds in (128, 1000, 5.9), (256, 1500, 5.4), (512, 2000, 5):
        record(tmp_path, {"train.micro_batch_tokens": tokens}, mib, seconds)
    assert picks(analyse(tmp_path)) == [[1, 3]]


def test_a_setting_without_a_metric_beats_none_that_has_it(tmp_path):
    record(tmp_path, mib=3000, summary={ENTROPY: 0})
    record(tmp_path, {"entropy.name": "none"}, mib=2000)
    assert frontier(analyse(tmp_path)) == [1, 2]


@pytest.mark.parametrize(("captured", "standing"), [(0, [1]), (4, [2])])
def test_graphs_get_credit_for_time_only_where_they_were_captured(tmp_path, captured, standing):
    counts = {"cuda_graph/planned": 4, "cuda_graph/captured": captured}
    record(tmp_path, seconds=10)
    record(tmp_path, {"cuda_graph.name": "linear"}, seconds=8, summary=counts)
    analysis = analyse(tmp_path)
    assert frontier(analysis) == standing
    assert ("without a captured graph" in " ".join(caveats.of_section(analysis))) == (not captured)


def test_times_compare_when_every_run_has_the_same_uncaptured_graphs(tmp_path):
    for head, seconds in (("fused", 10), ("full", 8)):
        changes = {"cuda_graph.name": "linear", "head.name": head}
        record(tmp_path, changes, 2000, seconds, {"cuda_graph/planned": 4})
    assert frontier(analyse(tmp_path)) == [2]


@pytest.mark.parametrize(
    ("status", "seed", "outcome"),
    [("oom", 0, "oom"), ("crashed", 1, "crashed"), ("crashed", 0, "ok"), ("interrupted", 1, "ok")],
)
def test_a_failed_seed_fails_a_setting_unless_it_was_made_good(tmp_path, status, seed, outcome):
    record(tmp_path)
    record(tmp_path, {"seed": seed}, end={"status": status})
    assert [s.trial.status for s in analyse(tmp_path).section.settings] == [outcome]


def test_a_sweeps_own_objective_has_a_say_in_the_frontier(tmp_path):
    speed = "rollout/tokens_per_s"
    made = [setting({}, 2000, summary={speed: 100}), setting(TOPK, 3000, summary={speed: 150})]
    assert frontier(analyse(sweep(tmp_path / "plain", made))) == [0]
    aims = {MEMORY: "minimize", speed: "maximize"}
    assert picks(analyse(sweep(tmp_path / "aimed", made, aims))) == [[0, 1]]


def test_on_a_gpu_offloading_is_charged_for_its_host_memory(tmp_path):
    for away, mib, host in (True, 6000, 5000), (False, 9000, 2000):
        changes = {"offload.reference": away, "algo.beta": 0.1}
        record(tmp_path, changes, mib, summary={"memory/host_peak_mib": host}, hardware=GPU)
    assert frontier(analyse(tmp_path)) == [1, 2]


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


def test_a_lone_setting_is_named_by_what_makes_it_lossy(tmp_path):
    record(tmp_path, LORA | ADAM_8BIT)
    assert analyse(tmp_path).section.settings[0].label.startswith("LoRA r=16, adamw_8bit, fused")


def test_runs_on_edited_data_are_not_averaged(tmp_path):
    for digest in ("before", "before", "after"):
        record(tmp_path, effective={"task.data_hash": digest})
    analysis = analyse(tmp_path)
    assert [len(setting.runs) for setting in analysis.section.settings] == [2, 1]
    assert "may not all do the same work" in next(caveats.of_section(analysis))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return accuracy_study(tmp_path_factory.mktemp("study") / "accuracy")


def table_of(folder, *folders):
    assert Lab(folder, scripted=False).call("report", *folders, "--to", folder).code == 0
    left_out = ("number", "folders", "outcome", "reward_baseline")
    return {row["name"]: row | dict.fromkeys(left_out) for row in csv_rows(folder)}


@pytest.mark.usefixtures("no_plots")
class TestAStudy:
    def test_the_page_the_terminal_and_the_tables_say_the_same(self, study):
        done = Lab(study, scripted=False).call("report", study)
        for shown in (page_text(study), done.out):
            assert "Run this in 1,100 to 1,400 MiB" in shown
            assert "and #5 minimal (−0.145 ± 0.099)." in shown
            assert (
                "Learns later than the baseline: #4 QLoRA (−0.025 ± 0.036 at the end, and" in shown
            )
            assert "−0.025 ± 0.036, learns later (curve −0.035 ± 0.025)." in shown
            assert "A loss of up to 0.24 is possible, with #3 LoRA." in shown
            assert "The control, the baseline on other seeds, finds nothing" in shown
            assert "The best train.lr of #5 minimal lies at the edge" in shown
        rows = {row["name"]: row for row in csv_rows(study)}
        worse = [name for name, row in rows.items() if row["reward_verdict"] == "worse"]
        on = [name for name, row in rows.items() if row["frontier"] == "true"]
        assert rows["QLoRA"]["reward_verdict"] == "learns later"
        assert (worse, on) == (
            ["minimal", "low-rate"],
            ["AdamW-disk", "LoRA", "QLoRA", "minimal"],
        )
        assert [float(row["train.lr"]) for row in rows.values()] == [s[-1] for s in STUDY.values()]

        runs = csv_rows(study, "report-runs.csv")
        base, own = ([float(r[REWARD]) for r in runs if r["name"] == n] for n in ("AdamW", "LoRA"))
        gaps = [mine - theirs for mine, theirs in zip(own, base, strict=True)]
        interval = Design(7 * 2, range(3, 13)).paired(gaps)
        listed = [float(rows["LoRA"][f"reward_{part}"]) for part in ("difference", "margin")]
        assert listed == pytest.approx([interval.gap, interval.margin])

    def test_its_parts_give_the_same_intervals_alone_and_together(self, study, tmp_path):
        names, whole = list(STUDY), table_of(tmp_path, study)
        first = accuracy_study(tmp_path / "first", names[:4])
        second = accuracy_study(tmp_path / "second", [names[0], *names[4:]])
        assert table_of(tmp_path, first, second) == whole
        assert table_of(tmp_path, first)["LoRA"]["reward_margin"] == whole["LoRA"]["reward_margin"]
        assert "has 4 settings still to run" in page_text(tmp_path)

    def test_its_record_alone_gives_the_same_table(self, study, tmp_path):
        (kept := tmp_path / "kept").mkdir()
        shutil.copy(study / "sweep.json", kept)
        tables = [table_of(tmp_path, folder) for folder in (study, kept)]
        for name in ("reward_difference", "reward_margin", "curve_margin", "frontier", "seeds"):
            was, now = ([row[name] for row in rows.values()] for rows in tables)
            assert now == was


def test_a_control_that_differs_is_a_warning_and_is_never_recommended(tmp_path):
    base = setting({}, 2000, (0.5, 0.51, 0.5), name="a")
    fields, runs = setting({}, 1500, (0.9, 0.9, 0.91), name="control")
    runs = [run | {"changes": {"seed": 1000 + n}} for n, run in enumerate(runs)]
    analysis = analyse(sweep(tmp_path, [base, (fields, runs)], control=True))
    assert (said(analysis).startswith("The control differs"), frontier(analysis)) == (True, [0])


@pytest.mark.parametrize(
    ("rewards", "to_run"),
    [((0.62, 0.66, 0.64), [0, 1]), ((0.9,), [0, 1]), ((0.9, 0.89, 0.93), [0])],
)
def test_a_lossy_setting_displaces_an_exact_one_only_if_found_better(tmp_path, rewards, to_run):
    made = [setting(LORA, 1400, rewards), setting({}, 2900, (0.6, 0.58, 0.62))]
    assert picks(analyse(sweep(tmp_path, made))) == [to_run]


@pytest.mark.parametrize(
    ("rewards", "to_run"), [((0.62, 0.64, 0.6), [0]), ((0.9, 0.88, 0.91), [0, 1])]
)
def test_more_memory_is_not_advised_for_an_exact_settings_luck(tmp_path, rewards, to_run):
    made = [setting({}, 2000, (0.6, 0.58, 0.61)), setting(FULL, 2900, rewards)]
    assert picks(analyse(sweep(tmp_path, made))) == [to_run]


def test_a_wide_interval_does_not_let_a_lean_setting_displace_one_that_scored_far_higher(tmp_path):
    made = [setting({}, 2900, (0.8, 0.8, 0.8)), setting(ADAM_8BIT, 2000, (0.8, 0.79, 0.81))]
    analysis = analyse(sweep(tmp_path, [*made, setting(LORA, 1400, (0.8, 0.1, 0.4))]))
    assert analysis.reward.verdict(analysis.section.settings[2]) is Verdict.TOO_FEW
    assert picks(analysis) == [[2, 1, 0]]


@pytest.mark.parametrize(
    ("changes", "standing", "to_run"),
    [
        ({"train.lr": 3e-5}, [0, 1], [0, 1]),
        ({"algo.beta": 0.1}, [0, 1], [0, 1]),
        ({"model.dtype": "bfloat16"}, [0, 1], [0]),
        ({"train.micro_batch_tokens": 64} | DISK | FULL, [0], [0]),
        ({"probe.tokens": 8} | TOPK, [0], [0]),
    ],
)
def test_a_higher_score_is_kept_unless_the_two_train_alike(tmp_path, changes, standing, to_run):
    analysis = analyse(sweep(tmp_path, [setting({}, 2000, [0.1]), setting(changes, 2100, [0.8])]))
    assert (frontier(analysis), picks(analysis)) == (standing, [to_run])


def test_a_noisy_baseline_does_not_let_the_worse_of_two_rates_beat_the_better(tmp_path):
    made = [setting({}, 2900, (0.5, 0.8, 0.3, 0.7, 0.4, 0.9)), setting(LORA, 1400, [0.7] * 6)]
    made.append(setting(LORA | {"train.lr": 1e-6}, 1300, [0.5] * 6))
    assert picks(analyse(sweep(tmp_path, made, LEAN_AND_GOOD))) == [[2, 1, 0]]


def test_on_one_seed_no_difference_is_claimed_and_a_search_still_gets_its_best(tmp_path):
    made = [setting({"train.lr": lr}, 2000, [r]) for lr, r in ((1e-5, 0.2), (1e-4, 0.9), (1, 0.88))]
    analysis = analyse(sweep(tmp_path, made, {REWARD: "maximize"}))
    assert "Too few seeds to tell #2 train.lr=1 and #1 train.lr=0.0001 from it." in said(analysis)
    assert (frontier(analysis), analysis.differing) == ([1], [])


def test_the_first_of_named_settings_is_the_baseline_even_if_lossy(tmp_path):
    named = [setting(LORA, 1400, (0.5, 0.6), name="a,b"), setting({}, 2900, (0.5, 0.6), name="a")]
    text = said(analyse(sweep(tmp_path, named)))
    assert ("The baseline is #0 a,b." in text, "not measured" in text) == (True, False)


@pytest.mark.parametrize("status", ["crashed", "diverged", "interrupted"])
def test_a_setting_with_a_failed_seed_is_not_judged_by_its_lucky_ones(tmp_path, status):
    fields, runs = setting(LORA, 1400, (0.9, 0.9, 0.9))
    runs[-1]["end"] = {"status": status}
    analysis = analyse(sweep(tmp_path, [setting({}, 2900, (0.5, 0.6, 0.5)), (fields, runs)], COSTS))
    assert f"Not ranked: #1 LoRA r=16 ({status})." in said(analysis)
    assert frontier(analysis) == [0]
    assert table.runs_csv([analysis]).decode().count("lora.rank=16") == 3


def test_the_price_of_a_setting_that_collapses_is_its_mean_and_the_seeds_are_named(tmp_path):
    lean = [0.02 if seed in (3, 11) else 0.7 for seed in range(16)]
    made = [setting({}, 2900, [0.7] * 16), setting(LORA, 1400, lean)]
    analysis = analyse(sweep(tmp_path, made, resolution=0.05))
    assert (
        "A loss of up to 0.22 is possible. #1 LoRA r=16 has 2 outlying seeds of 16, at −0.68"
        in said(analysis)
    )
    assert "Not yet known to ± 0.05: #1" in said(analysis)
    assert table.settings_csv([analysis]).decode().endswith('"not known to differ",2\r\n')


def test_a_loss_that_only_a_typical_seed_shows_is_still_priced_by_the_mean(tmp_path):
    lean = [0.1 if seed == 3 else 0.68 for seed in range(8)]
    many = {"summary": {"eval/prompts": 256}}
    made = [setting({}, 2900, [0.7] * 8, **many), setting(LORA, 1400, lean, **many)]
    analysis = analyse(sweep(tmp_path, made))
    assert "(−0.09 ± 0.18 at the end, and lower on a typical seed)." in said(analysis)
    assert "−0.09 ± 0.18, worse on a typical seed" in answer.cards(analysis)[1].facts[0]


@pytest.mark.parametrize("has_folders", [True, False])
@pytest.mark.parametrize(("finished", "verdict"), [(4, Verdict.WORSE), (0, Verdict.TOO_FEW)])
def test_no_setting_takes_the_place_of_a_baseline_that_failed(
    tmp_path, finished, verdict, has_folders
):
    _, runs = setting({}, 2900, [*(0.7, 0.8, 0.6, 0.7)[:finished], None])
    runs[-1]["end"] = {"status": "diverged"}
    others = [setting(LORA, 1400, (0.5, 0.61, 0.4, 0.5)), setting(FULL, 3000, (0.7, 0.8, 0.6, 0.7))]
    sweep(tmp_path, [({"key": "a"}, runs), *others], baseline="a")
    for folder in () if has_folders else list(tmp_path.glob("0*")):
        shutil.rmtree(folder)
    analysis = analyse(tmp_path)
    base, lora, _ = analysis.section.settings
    assert set(analysis.reward.baselines.values()) == ({base} if finished else set())
    assert (analysis.reward.verdict(lora), frontier(analysis)) == (verdict, [1, 2])
    then = "on the 4 seeds that it finished" if finished else "with no other"
    assert next(answer.warnings(analysis)).endswith(f"(diverged), so rewards are compared {then}.")
    assert said(analysis).startswith("The baseline #0")
    assert table.columns(analysis)["held-out reward"][1].lines[1] == "4 seeds"


def test_no_setting_takes_the_place_of_a_baseline_that_never_ran(tmp_path):
    made = [setting(LORA, 1400, (0.5, 0.6)), setting(FULL, 3000, (0.7, 0.8))]
    analysis = analyse(sweep(tmp_path, made, baseline="skipped"))
    assert said(analysis).startswith("No run of the sweep's baseline")
    assert analysis.reward.baselines == {}


def test_each_amount_of_training_has_its_own_baseline(tmp_path):
    made = [
        setting(changes | {"train.steps": steps}, mib, [reward + 0.01 * n for n in range(4)])
        for steps, changes, mib, reward in [
            (20, {}, 2900, 0.4),
            (20, LORA, 1400, 0.4),
            (80, {}, 2900, 0.8),
            (80, LORA, 1400, 0.7),
        ]
    ]
    reward = analyse(sweep(tmp_path, made)).reward
    assert {s.number: (b.number, reward.verdict(s).side) for s, b in reward.baselines.items()} == {
        0: (0, 0),
        1: (0, 0),
        2: (2, 0),
        3: (2, -1),
    }


@pytest.mark.parametrize(("aims", "to_run"), [({}, [1]), (LEAN_AND_GOOD, [1, 0])])
def test_one_seed_ranks_only_an_objective_and_the_answer_says_so(tmp_path, aims, to_run):
    made = [setting({}, 2900, [0.8]), setting(DISK, 1600, [0.66])]
    analysis = analyse(sweep(tmp_path, made, aims))
    assert (picks(analysis), "ranks as measured" in said(analysis)) == ([to_run], bool(aims))


def test_a_record_from_before_trials_had_seeds_gives_its_means_alone(tmp_path):
    made = [setting({}, 2900, (0.8, 0.7, 0.75)), setting(LORA, 1400, (0.5, 0.41, 0.45))]
    sweep(tmp_path / "a", [({"seeds": []}, runs) for _, runs in made], seeds=[0, 1, 2])
    shutil.move(tmp_path / "a" / "sweep.json", tmp_path)
    analysis = analyse(tmp_path)
    lora = analysis.section.settings[1]
    assert answer.against_baseline(analysis, analysis.reward, lora) == [
        "−0.3",
        "too few seeds to tell",
    ]


def test_rewards_on_other_prompts_or_scales_are_not_compared(tmp_path):
    other = setting({"task.rewards": ["number", "r1_format"]}, 2000, (1.5, 1.6))
    analysis = analyse(sweep(tmp_path, [setting({}, 2000, (0.5, 0.6)), other]))
    assert (frontier(analysis), "baseline" in said(analysis)) == ([0, 1], False)


def test_models_that_were_only_scored_need_no_seeds_and_get_no_advice_on_training(tmp_path):
    for name, reward in ("org/base", 0.1), ("runs/a/model", 0.8), ("runs/b/model", 0.15):
        changes = {"model.name": name, "model.dtype": "bfloat16", "eval.only": True}
        record(tmp_path, changes, steps=(), summary={REWARD: reward, "eval/reward_se": 0.05})
    analysis = analyse(tmp_path)
    assert "Better than the baseline: #2 a/model (+0.70 ± 0.16)." in said(analysis)
    assert "Not known to differ from it: #3 b/model. A loss of up to 0.11" in said(analysis)
    assert [card.title for card in answer.cards(analysis)] == ["The best score"]
    assert answer.unmeasured(analysis) == []


@pytest.mark.parametrize("key", ["temperature", "top_p"])
def test_settings_scored_as_they_sample_get_a_caveat(tmp_path, key):
    for scored_at, expected in (None, True), (0.9, False):
        made = [
            setting({f"rollout.{key}": value, f"eval.{key}": scored_at}, 2000, [0.5])
            for value in (0.5, 1.0)
        ]
        text = " ".join(caveats.of_section(analyse(sweep(tmp_path / str(expected), made))))
        assert (f"Set eval.{key}" in text) is expected


def test_memory_and_time_are_ranked_within_an_amount_of_work_and_reward_across(tmp_path):
    grid = [(4, {}, 2000, 0.2), (48, {}, 2100, 0.9), (4, FULL, 2500, 0.2), (48, FULL, 2900, 0.9)]
    made = [setting({"train.prompts": n} | head, mib, [reward]) for n, head, mib, reward in grid]
    assert [card.title for card in answer.cards(analyse(sweep(tmp_path / "a", made, COSTS)))] == [
        f"Run this, for train.prompts={prompts}" for prompts in (4, 48)
    ]
    assert frontier(analyse(sweep(tmp_path / "b", made, {REWARD: "maximize"}))) == [1]


SIGNS = {MEMORY: 1, TIME: 1, GRADIENT: 1, REWARD: -1}
SPECS = {
    (n, lossy, prompts, seed): RunSpec().with_values(
        {"probe.tokens": n + 1, "lora.rank": 16 * lossy, "train.prompts": prompts, "seed": seed}
    )
    for n, lossy, prompts, seed in itertools.product(range(3), (0, 1), (4, 48), range(2))
}
DRAWN = st.dictionaries(
    st.sampled_from(sorted({key[:3] for key in SPECS})),
    st.tuples(
        st.sampled_from([1000, 1010, 1030, 2000, 2030]),
        st.sampled_from([5, 5.3, 5.7, 9]),
        st.sampled_from([0, 1e-7, 0.3, 0.31]),
        st.lists(st.sampled_from([0, 0.45, 0.5, 0.55, 0.9]), min_size=1, max_size=2),
    ),
    min_size=2,
    max_size=6,
)


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(DRAWN, st.lists(st.sampled_from(list(SIGNS)), unique=True))
def test_the_frontier_the_answer_and_the_table_follow_from_the_verdicts(drawn, asked):
    objectives = {name: "minimize" if SIGNS[name] > 0 else "maximize" for name in asked}
    runs = []
    for number, (key, (*costs, rewards)) in enumerate(drawn.items()):
        for seed, reward in enumerate(rewards):
            spec, metrics = SPECS[(*key, seed)], dict(zip(SIGNS, (*costs, reward), strict=True))
            result = RunResult("ok", spec.to_dict(), metrics, hardware=CPU)
            runs.append(sources.Run(Path(f"{number:03d}-{seed}"), spec, result, [], spec.budget))
    analysis = Analysis(sections(runs)[0], objectives, Noise(), Design())
    opposite = {Verdict.BETTER: Verdict.WORSE, Verdict.WORSE: Verdict.BETTER}
    for one, other in itertools.permutations(analysis.section.settings, 2):
        for measure in analysis.aims:
            verdict = measure.verdict(one, other)
            assert measure.verdict(other, one) is opposite.get(verdict, verdict)

    for loser, winner in analysis.beaten.items():
        assert winner in analysis.frontier
        assert not analysis.gains(loser, winner)
        is_better = analysis.reward.verdict(winner, loser) is Verdict.BETTER
        assert is_better or bool(winner.lossy) <= bool(loser.lossy)
    cards = answer.cards(analysis)
    assert {card.setting for card in cards} == set(analysis.frontier)
    assert all(table.outcome(analysis, card.setting) == card.title for card in cards)
    for group in analysis.picks:
        peaks = [setting.metrics[MEMORY] for setting in group]
        assert peaks
        assert all(high > 1.02 * low for low, high in itertools.pairwise(peaks))
