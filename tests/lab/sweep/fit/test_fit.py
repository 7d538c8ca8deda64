"""`-cn fit` over the scripted worker, whose memory in each phase is known."""

import pytest

from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.report import sources, summary, table
from grpo_frontier.lab.report.analysis import analyses
from grpo_frontier.lab.report.noise import Noise
from tests.lab.harness import printed_commands

FIT = ("-cn", "fit", "task=synthetic", "task.max_prompt_tokens=48", "train.steps=500")


@pytest.fixture
def lab(bare_lab):
    return bare_lab


def points(lab):
    return [trial.point for trial in lab.sweep().trials]


def test_only_the_lever_for_the_phase_that_failed_is_pulled(lab):
    done = lab.run(*FIT, "budget.host_gib=2.2")
    assert points(lab) == [
        {},
        {"offload": "disk"},
        {"offload": "disk", "train.micro_batch_tokens": 768},
    ]
    assert "1,848 MiB against budget.host_gib=2.2: 405 MiB (18%) of headroom" in done.out
    (command,) = printed_commands(done.out)
    spec = Composer.open().spec(command)
    assert (spec.offload.name, spec.train.steps, spec.budget.host_gib) == ("disk", 500, 2.2)
    assert {folder.read_spec().train.steps for folder in lab.folders()} == {3}


def test_levers_that_turn_out_not_to_be_needed_are_released(lab):
    assert lab.run(*FIT, "budget.host_gib=1.72").code == 0
    trials = lab.sweep().trials
    assert any(trial.point.get("train.activation_checkpointing") for trial in trials)
    (best,) = [trial for trial in trials if trial.frontier]
    assert best.point == {"offload": "disk", "train.micro_batch_tokens": 192}
    assert len(trials) <= 9  # of the 2 × 2 × 3 × 6 × 2 combinations


def test_spare_memory_buys_larger_micro_batches_until_they_stop_paying(lab):
    lab.run(*FIT, "budget.host_gib=16")
    assert points(lab) == [
        {},
        {"train.micro_batch_tokens": 768},
        {"train.micro_batch_tokens": 1536},
    ]


def test_when_nothing_fits_it_says_how_near_the_leanest_came(lab):
    done = lab.run(*FIT, "budget.host_gib=1.25")
    assert done.code == 1
    assert "Nothing fits." in done.out
    assert "1,432 MiB against budget.host_gib=1.25: 152 MiB (12%) too much" in done.out
    assert printed_commands(done.out) == []


def test_when_nothing_exact_fits_the_lossy_settings_that_do_are_named_and_not_chosen(lab):
    done = lab.run(*FIT, "budget.host_gib=0.9")
    named = done.out.partition("These lossy settings do fit.")[2]
    assert ("preset=minimal" in named, "lora" in named) == (True, False)
    assert (done.code, printed_commands(done.out)) == (1, [])
    assert "1,432 MiB against budget.host_gib=0.9" in done.out
    assert not any(trial.feasible or trial.frontier for trial in lab.sweep().trials)

    (page,) = analyses(sources.read([lab.outputs]), Noise())
    (offer, _), said = summary.cards(page), summary.sentences(page)
    assert (page.frontier, page.named) == ([], [])
    assert (offer.title, table.outcome(page, offer.setting)) == ("Fits, but is lossy",) * 2
    assert offer.setting.name.endswith("preset=minimal")
    assert said[0].startswith("No exact setting fits.")
    assert said[-1].endswith("was not measured.")


def test_only_levers_that_are_exact_and_allowed_under_the_users_optimizer_are_pulled(lab):
    lean = ("optimizer=adamw_8bit", "optimizer.in_backward=true")
    assert lab.run(*FIT, *lean, "budget.device_gib=0.6", SCRIPTED_GPU="A").code == 0
    assert {point.get("offload") for point in points(lab)} == {None, "host", "disk"}
    assert not any("train.micro_batch_tokens" in point for point in points(lab))


def test_a_model_too_large_to_load_is_not_tried_lever_by_lever(lab):
    done = lab.run(*FIT, "budget.host_gib=0.2")
    # As given, on disk, with the budget lifted, and the three leanest lossy settings.
    assert [trial.status for trial in lab.sweep().trials] == ["oom", "oom", "ok", *["oom"] * 3]
    assert "Nothing fits." in done.out
    assert "Nor does any lossy setting" in done.out


def test_optimizer_state_that_does_not_fit_at_load_is_offloaded_and_nothing_else(lab):
    assert lab.run(*FIT, "budget.host_gib=2.2", SCRIPTED_STATE_AT_LOAD="2000").code == 0
    assert lab.sweep().trials[0].phase == "load"
    assert [trial.point for trial in lab.sweep().trials if trial.frontier] == [{"offload": "disk"}]


def test_the_command_allows_no_larger_micro_batch_than_the_trial_filled(lab):
    # One full-length sequence leaves room in a micro-batch, which shorter ones would take up.
    done = lab.run(
        *FIT, "budget.host_gib=16", "train.micro_batch_tokens=384", SCRIPTED_LARGEST="231"
    )
    (command,) = printed_commands(done.out)
    assert [word for word in command if "micro_batch" in word] == ["train.micro_batch_tokens=231"]


def test_a_key_that_the_user_set_is_not_a_lever(lab):
    assert lab.run(*FIT, "budget.host_gib=2.6", "offload=none").code == 0
    assert not any("offload" in point for point in points(lab))


def test_offload_to_the_host_is_tried_on_a_gpu(lab):
    lab.run(*FIT, "budget.device_gib=2.2", SCRIPTED_GPU="A")
    assert points(lab)[:3] == [{}, {"offload": "optimizer"}, {"offload": "disk"}]


def test_a_crash_is_not_taken_for_lack_of_memory(lab):
    done = lab.run(*FIT, "budget.host_gib=16", SCRIPTED_FAULTS='{"0": "exit"}')
    assert (done.code, len(lab.starts())) == (1, 1)
    assert "not for lack of memory" in done.out


def test_the_same_command_answers_again_without_a_run(lab):
    first = lab.run(*FIT, "budget.host_gib=2.2")
    again = lab.run(*FIT, "budget.host_gib=2.2")
    assert len(lab.starts()) == 3
    (command,) = printed_commands(first.out)
    assert printed_commands(again.out) == [command]


@pytest.mark.parametrize("gpu", ["", "H100"])
def test_a_gpus_budget_met_on_a_cpu_is_said_first_to_mean_nothing_for_a_gpu(bare_lab, gpu):
    fit = ("-cn", "fit", "task=synthetic", "train.micro_batch_tokens=384", "budget.device_gib=16")
    out = bare_lab.run(*fit, SCRIPTED_GPU=gpu).out
    before_any_number, _, answer = out.partition("[1]")
    warning = "This measured a CPU, and says nothing of what fits on a GPU"
    assert (warning in before_any_number, warning in answer.partition("setting")[0]) == (
        not gpu,
    ) * 2
    assert ("of headroom" in answer) == bool(gpu)
