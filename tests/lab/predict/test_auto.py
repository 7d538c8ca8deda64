"""`preset=auto`, over the scripted worker and predictor, and once over the real ones."""

import pytest
import torch
from safetensors.torch import load_file

from grpo_frontier.lab.predict.auto import CHOSEN
from tests.lab.harness import TINY

AUTO = ("preset=auto", "task=synthetic", "task.max_prompt_tokens=48", "train.steps=3")


@pytest.mark.parametrize("gib", [1.55, 1.7, 2, 2.6, 4])
def test_it_trains_within_the_budget_with_exact_settings_and_records_them(bare_lab, gib):
    done = bare_lab.run(*AUTO, f"budget.host_gib={gib}")
    (folder,) = bare_lab.folders()
    assert (done.code, len(bare_lab.starts()), folder.read_spec().lossy()) == (0, 1, {})
    assert folder.read_spec().offload.moments_to_disk == (gib < 4)
    assert f"preset=auto chose {folder.effective()[CHOSEN]}," in done.out


def test_if_nothing_exact_fits_it_lists_the_lossy_choices_and_starts_nothing(bare_lab):
    done = bare_lab.run(*AUTO, "budget.host_gib=1")
    assert (done.code, bare_lab.folders(), bare_lab.starts()) == (2, [], [])
    assert ("lora=r16" in done.err, "preset=minimal" in done.err) == (True, True)


def test_a_key_that_the_user_set_stays(bare_lab):
    done = bare_lab.run(*AUTO, "budget.host_gib=2", "offload=none")
    assert (done.code, "found no exact setting" in done.err) == (2, True)


def test_predict_gives_the_choice_or_the_refusal(bare_lab):
    fitting, refused = (bare_lab.call("predict", *AUTO, f"budget.host_gib={x}") for x in (2, 1))
    assert "preset=auto chose offload=disk" in fitting.out
    assert "found no exact setting" in refused.out


def test_a_setting_that_cannot_be_predicted_ends_only_its_own_trial(bare_lab):
    done = bare_lab.run("-m", *AUTO, "sampler=native,vllm")
    assert [trial.status for trial in bare_lab.sweep().trials] == ["ok", "crashed"]
    assert (done.code, "vLLM's working memory" in done.out) == (0, True)


def test_a_run_that_is_out_of_memory_goes_on_with_further_levers(bare_lab):
    done = bare_lab.run(*AUTO, "budget.host_gib=2", SCRIPTED_PREDICTED="0.6")
    (folder,) = bare_lab.folders()
    assert (done.code, folder.result().steps, folder.read_spec().lossy()) == (0, 3, {})
    assert len(bare_lab.starts()) > 1
    assert "offload=disk" in folder.effective()[CHOSEN]


def test_it_gives_up_when_no_lever_is_left(bare_lab):
    done = bare_lab.run(*AUTO, "budget.host_gib=1", SCRIPTED_PREDICTED="0.4")
    assert (done.code, bare_lab.folders()[0].read_spec().lossy()) == (1, {})
    assert "no exact change left" in done.out


def test_a_sweep_chooses_before_each_run_and_never_during_one(bare_lab):
    sweep = ("-m", *AUTO, "budget.host_gib=1,2,4")
    bare_lab.run(*sweep, SCRIPTED_PREDICTED="0.8")
    assert [trial.status for trial in bare_lab.sweep().trials] == ["predicted", "oom", "ok"]
    assert "train.micro_batch_tokens=672" in bare_lab.sweep().trials[2].overrides
    assert bare_lab.folders()[1].read_spec().train.micro_batch_tokens == 672
    bare_lab.run(*sweep, SCRIPTED_PREDICTED="0.8")
    assert len(bare_lab.starts()) == 2


def test_without_a_prediction_it_points_to_fit(bare_lab):
    done = bare_lab.run(*AUTO, SCRIPTED_CANNOT="its experts")
    assert (done.code, "its experts" in done.err, "-cn fit" in done.err) == (2, True, True)


REWARD = """
from pathlib import Path

calls = []

def f(completions):
    calls.append(1)
    if len(calls) == 2 and Path("fail").exists():
        Path("fail").unlink()
        raise MemoryError
    return [sum(map(ord, str(text))) % 7 for text in completions]
"""


@pytest.mark.extended
def test_a_step_that_runs_out_of_memory_is_repeated_and_the_weights_are_the_same(forked_lab):
    (forked_lab.path / "mine.py").write_text(REWARD)
    words = (*TINY, "train.steps=3", "task.eval_size=0", "task.rewards=[mine.py:f]")
    words += ("rollout.max_new_tokens=64", "train.lr=1e-3")
    assert forked_lab.run(*words).code == 0
    (forked_lab.path / "fail").touch()
    done = forked_lab.run(*words, "preset=auto")
    assert (done.code, "After 1 of 3 steps, the run ran out of memory" in done.out) == (0, True)
    plain, repeated = forked_lab.folders()
    assert repeated.read_spec().rollout != plain.read_spec().rollout
    weights = [load_file(folder.model_dir / "model.safetensors") for folder in (plain, repeated)]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-5)
