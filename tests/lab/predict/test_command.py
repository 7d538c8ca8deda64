"""`predict` and its uses, over the scripted predictor, whose answers are known."""

import json
import sys
from pathlib import Path

import pytest

from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.config.space import as_overrides
from grpo_frontier.lab.predict.command import _checked
from grpo_frontier.lab.predict.remedies import Remedies
from grpo_frontier.spec import levers
from grpo_frontier.spec.prediction import HOST_PEAK, PEAK, Prediction
from tests.lab.harness import finished, printed_commands

TASK = ("task=synthetic", "task.max_prompt_tokens=48")


def test_the_fewest_exact_changes_come_before_the_lossy_ones(bare_lab):
    done = bare_lab.call("predict", *TASK, "budget.host_gib=2", "--json")
    answer = json.loads(done.out)
    assert (done.code, answer["predicted"], answer["fits"]) == (0, True, False)
    assert answer["summary"]["memory/peak_mib"] == sum(answer["parts"].values()) == 2848
    changes = [(change["overrides"], change["lossy"]) for change in answer["changes"]]
    assert changes == [(["offload=disk"], False), (["lora=r16"], True)]
    assert "Nothing was measured." in done.err
    assert [Composer.open().spec(x).lora.rank for x in printed_commands(done.err)] == [0, 16]
    assert not bare_lab.outputs.exists()


def test_a_gpus_prediction_says_that_no_gpu_has_checked_it(bare_lab):
    done = bare_lab.call("predict", "--gpu", "l4", "--json", SCRIPTED_GPU="L4")
    assert json.loads(done.out)["checked_on_a_gpu"] is False
    assert "It has not been checked on a GPU." in done.err


def test_a_named_card_gets_a_gpus_defaults_and_what_a_users_file_sets(tmp_path, capsys):
    (file := tmp_path / "mine.yaml").write_text(
        "defaults: [config, _self_]\nmodel: {dtype: float32}"
    )
    overrides = _checked(Composer.open(str(file)), ["cuda_graph.count=2"], "L4")
    spec = Composer.open().spec(overrides)
    assert (spec.model.dtype, spec.cuda_graph.name) == ("float32", "linear")
    assert "no effect" not in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("variables", "part"),
    [
        ({"SCRIPTED_CANNOT": "its experts"}, "its experts"),
        ({"SCRIPTED_PREVIEW": "kill"}, "SIGKILL"),
    ],
)
def test_what_cannot_be_modelled_is_named_and_gets_no_total(bare_lab, variables, part):
    done = bare_lab.call("predict", "--json", **variables)
    answer = json.loads(done.out)
    assert (done.code, answer["summary"], part in answer["not_modelled"][0]) == (1, {}, True)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--gpu", "A100"], "A100-40GB or A100-80GB"),
        (["--gpu", "T4", "device=cpu"], "contradict"),
        (["lora=none,r16"], "one value of each key"),
    ],
)
def test_bad_input_is_refused_by_name(bare_lab, words, cause):
    done = bare_lab.call("predict", *words)
    assert (done.code, cause in done.err) == (2, True)


def test_a_run_out_of_memory_names_the_largest_part_and_the_change_that_fits(bare_lab):
    done = bare_lab.run(*TASK, "budget.host_gib=2", "train.steps=2")
    assert "The largest part is the optimizer state, at 1,000 MiB." in done.out
    command = next(words for words in printed_commands(done.out) if "offload=disk" in words)
    assert (done.code, bare_lab.run(*command).code) == (1, 0)


def test_a_setting_predicted_far_over_budget_is_recorded_as_predicted_and_not_run(bare_lab):
    space = ("train.micro_batch_tokens=64,700,4000", "offload=disk", "budget.host_gib=2")
    done = bare_lab.run("-m", *space, "train.steps=2", "hydra.sweeper.skip_predicted=1.2")
    *_, skipped = trials = bare_lab.sweep().trials
    assert [trial.status for trial in trials] == ["ok", "oom", "predicted"]
    assert (skipped.summary, skipped.runs, len(bare_lab.folders())) == ({}, {}, 2)
    assert skipped.predicted["memory/peak_mib"] == 5464
    assert "predicted not to fit" in done.out


def test_on_a_gpu_offload_is_ordered_by_what_it_frees_and_micro_batches_reach_the_whole_batch():
    spec = Composer.open().spec(["rollout.max_new_tokens=256"])
    by_key = levers.table(spec, 256, on_gpu=True)
    assert by_key["offload"].leaner == ["host", "disk", "optimizer", "params"]
    assert by_key["cuda_graph"].faster == ["linear"]
    assert by_key["train.micro_batch_tokens"].faster[:3] == [9184, 4592, 2296]


@pytest.mark.slow
def test_an_8b_model_is_predicted_offline(real_lab):
    words = ("predict", "model=qwen3_8b", "preset=gpu", "--gpu", "RTX 4090", "--json")
    program = [Path(sys.executable).with_name("grpo-frontier")]
    done = finished(real_lab.spawn(*words, program=program, HF_HUB_OFFLINE="1"))
    answer = json.loads(done.out)
    assert answer["parts"]["weights"] == pytest.approx(8_190_735_360 * 2 / 2**20, rel=1e-3)
    assert [change["lossy"] for change in answer["changes"]] == [False, True]


def test_with_activations_on_the_host_checkpointing_may_bring_the_host_within_its_budget():
    def predict(spec):
        host = 2000 if spec.train.activation_checkpointing else 9000
        parts, limits = {"update": {"weights": 100}}, {PEAK: 1000, HOST_PEAK: 4000}
        over, longest = [HOST_PEAK] * (host > 4000), {"task.longest_prompt": 8}
        return Prediction(
            {PEAK: 100, HOST_PEAK: host}, "update", parts, {}, "L4", limits, over, longest
        )

    def spec_of(point):
        return Composer.open().spec(["offload.activations=true", *as_overrides(point)])

    assert Remedies(predict, spec_of, []).exact().point["train.activation_checkpointing"]
