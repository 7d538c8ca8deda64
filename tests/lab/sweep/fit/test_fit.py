"""`-cn fit` over the scripted worker and predictor, whose memory in each phase is known."""

import pytest

from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.report import answer, sources, table
from grpo_frontier.lab.report.analysis import analyses
from grpo_frontier.lab.report.noise import Noise
from grpo_frontier.lab.sweep.fit.plan import worst_case
from tests.lab.harness import printed_commands

FIT = ("-cn", "fit", "task=synthetic", "task.max_prompt_tokens=48", "train.steps=500")
WHOLE_BATCH = {"train.micro_batch_tokens": 4 * 48 + 32 * 15}


@pytest.fixture
def lab(bare_lab):
    return bare_lab


def points(lab):
    return [trial.point for trial in lab.sweep().trials]


def chosen(lab):
    (best,) = [trial for trial in lab.sweep().trials if trial.frontier]
    return best.point


def test_only_settings_that_are_predicted_to_fit_are_run_and_a_repeat_runs_none(lab):
    done = lab.run(*FIT, "budget.host_gib=2.2")
    assert points(lab) == [{"offload": "disk"} | WHOLE_BATCH, {"offload": "disk"}]
    assert "2,136 MiB against budget.host_gib=2.2: 117 MiB (5%) of headroom" in done.out
    assert lab.sweep().trials[0].predicted["memory/peak_mib"] == 2136
    (command,) = printed_commands(done.out)
    spec = Composer.open().spec(command)
    assert (spec.offload.name, spec.train.steps, spec.budget.host_gib) == ("disk", 500, 2.2)
    tried = [folder.read_spec() for folder in lab.folders()]
    assert [(spec.train.steps, spec.budget.host_gib) for spec in tried] == [(3, 2.134)] * 2

    assert printed_commands(lab.run(*FIT, "budget.host_gib=2.2").out) == [command]
    assert len(lab.starts()) == 2


def test_a_costlier_lever_is_tried_first_where_it_is_predicted_to_be_faster(lab):
    assert lab.run(*FIT, "budget.host_gib=1.72").code == 0
    recomputing = {"offload": "disk", "train.activation_checkpointing": True} | WHOLE_BATCH
    assert points(lab) == [recomputing, {"offload": "disk", "train.micro_batch_tokens": 168}]
    assert chosen(lab) == recomputing


def test_spare_memory_buys_the_whole_batch_and_noise_in_sampling_does_not_undo_that(lab):
    lab.run(*FIT, "budget.host_gib=16", SCRIPTED_NOISE='{"672": 0.5}')
    assert (points(lab), chosen(lab)) == ([WHOLE_BATCH, {}], WHOLE_BATCH)


@pytest.mark.parametrize(
    ("gib", "statuses"), [(2.2, ["ok", "oom", "oom"]), (1.9, ["oom", "ok", "ok"])]
)
def test_a_prediction_that_is_too_low_costs_trials_and_never_gives_a_wrong_answer(
    lab, gib, statuses
):
    assert lab.run(*FIT, f"budget.host_gib={gib}", SCRIPTED_PREDICTED="0.8").code == 0
    assert [trial.status for trial in lab.sweep().trials] == statuses
    assert chosen(lab)["offload"] == "disk"


def test_a_cpu_fit_may_split_sequences_at_a_size_that_a_gpu_would_not(lab):
    long = ("rollout.max_new_tokens=300", "train.activation_checkpointing=false")
    assert lab.run(*FIT, *long, "budget.host_gib=1.62").code == 0
    assert chosen(lab)["train.micro_batch_tokens"] == 128


def test_a_setting_that_is_predicted_just_over_the_budget_is_still_tried(lab):
    assert lab.run(*FIT, "budget.host_gib=1.5", SCRIPTED_PREDICTED="1.06").code == 0
    assert len(lab.starts()) == 1


def test_without_a_prediction_it_tries_the_given_settings_and_then_the_leanest(lab):
    done = lab.run(*FIT, "budget.host_gib=2.2", SCRIPTED_CANNOT="its experts")
    assert "fit cannot model its experts" in done.out + done.err
    assert (points(lab)[0], len(points(lab)), chosen(lab)["offload"]) == ({}, 2, "disk")


def test_without_a_prediction_a_gpu_gets_its_own_levers_and_no_verdict_on_lossy_settings(lab):
    done = lab.run(*FIT, "sampler=vllm", "budget.device_gib=0.2", SCRIPTED_GPU="A")
    assert (points(lab)[1]["offload"], points(lab)[1]["offload.activations"]) == ("params", True)
    assert "No lossy setting was tried." in done.out


def test_when_nothing_exact_fits_the_lossy_settings_that_do_are_named_and_not_chosen(lab):
    done = lab.run(*FIT, "budget.host_gib=0.85")
    named = done.out.partition("These lossy settings do fit.")[2]
    assert ("preset=minimal" in named, "lora" in named) == (True, False)
    assert (done.code, printed_commands(done.out)) == (1, [])
    assert "; it fits, but is lossy" in done.out
    assert "predicted at 2,848 MiB, of which 1,000 MiB is the optimizer state" in done.out
    assert not any(trial.feasible or trial.frontier for trial in lab.sweep().trials)

    (page,) = analyses(sources.read([lab.outputs]), Noise())
    (offer, *_), said = answer.cards(page), [*answer.warnings(page), *answer.sentences(page)]
    assert (page.frontier, page.named) == ([], [])
    assert (offer.title, table.outcome(page, offer.setting)) == ("Fits, but is lossy",) * 2
    assert offer.setting.name.endswith("preset=minimal")
    assert said[0].startswith("No exact setting fits.")
    assert said[-1].endswith("was not measured. -cn accuracy shows how to measure it.")


def test_only_levers_that_are_exact_and_allowed_under_the_users_optimizer_are_pulled(lab):
    lean = ("optimizer=adamw_8bit", "optimizer.in_backward=true")
    assert lab.run(*FIT, *lean, "budget.device_gib=0.6", SCRIPTED_GPU="A").code == 0
    assert points(lab) == [{"offload": "host", "cuda_graph": "linear"}, {"offload": "host"}]


def test_a_model_that_is_far_too_large_gets_no_run(lab):
    done = lab.run(*FIT, "budget.host_gib=0.2")
    assert (done.code, lab.folders(), printed_commands(done.out)) == (1, [], [])
    assert "Nothing exact is predicted to fit." in done.out


def test_the_command_allows_no_larger_micro_batch_than_the_trial_filled(lab):
    # One full-length sequence leaves room in a micro-batch, which shorter ones would take up.
    done = lab.run(
        *FIT, "budget.host_gib=16", "train.micro_batch_tokens=384", SCRIPTED_LARGEST="231"
    )
    (command,) = printed_commands(done.out)
    assert [word for word in command if "micro_batch" in word] == ["train.micro_batch_tokens=231"]


def test_a_key_that_the_user_set_in_the_command_or_a_file_is_not_a_lever(lab):
    (lab.path / "mine.yaml").write_text("defaults: [config, _self_]\nhead: {chunk_tokens: 512}")
    fit = "-cn", "mine.yaml", "-m", "hydra.sweeper.sampler=fit", *FIT[2:]
    aim = "hydra.sweeper.minimize=[time/step_s]"
    assert lab.run(*fit, aim, "budget.host_gib=2.6", "offload=none").code == 0
    assert {"offload", "head.chunk_tokens"} & set(lab.sweep().space) == set()
    assert "train.activation_checkpointing" in lab.sweep().space


def test_a_crash_is_not_taken_for_lack_of_memory(lab):
    done = lab.run(*FIT, "budget.host_gib=16", SCRIPTED_FAULTS='{"0": "exit"}')
    assert (done.code, len(lab.starts())) == (1, 1)
    assert "not for lack of memory" in done.out


@pytest.mark.parametrize("gpu", ["", "H100"])
def test_a_gpus_budget_met_on_a_cpu_is_said_first_to_mean_nothing_for_a_gpu(lab, gpu):
    fit = ("-cn", "fit", "task=synthetic", "train.micro_batch_tokens=384", "budget.device_gib=16")
    out = lab.run(*fit, "cuda_graph=none", SCRIPTED_GPU=gpu).out
    before_any_number, _, answer = out.partition("[1]")
    warning = "This measured a CPU, and says nothing of what fits on a GPU"
    assert (warning in before_any_number, warning in answer.partition("setting")[0]) == (
        not gpu,
    ) * 2
    assert ("of headroom" in answer, "--gpu 16GB" in answer) == (bool(gpu), not gpu)


def test_a_trial_has_the_lengths_that_the_users_own_task_has_by_default():
    words, composer = ["task=file", "task.path=rows.csv"], Composer.open()
    trial = composer.spec([*words, *worst_case(composer.spec(words), longest=700, headroom=0)])
    assert (trial.task.max_prompt_tokens, trial.rollout.max_new_tokens) == (700, 512)
