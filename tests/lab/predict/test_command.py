"""`predict` and its uses, over the scripted predictor, whose answers are known."""

import functools
import itertools
import json
import random
import sys
from pathlib import Path

import pytest

from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.config.space import as_overrides
from grpo_frontier.lab.predict.command import checked
from grpo_frontier.lab.predict.largest import TOKENS, Search
from grpo_frontier.lab.predict.remedies import Remedies
from grpo_frontier.spec import levers
from grpo_frontier.spec.prediction import HOST_PEAK, PEAK, STEP, CannotPredict, Prediction
from tests.lab.harness import finished, printed_commands

TASK = ("task=synthetic", "task.max_prompt_tokens=48")


def test_exact_changes_come_before_the_lossy_ones_and_each_has_its_time(bare_lab):
    done = bare_lab.call("predict", *TASK, "budget.host_gib=2", "--json")
    answer = json.loads(done.out)
    assert (done.code, answer["predicted"], answer["fits"]) == (0, True, False)
    assert answer["summary"]["memory/peak_mib"] == sum(answer["parts"].values()) == 2848
    changes = [(change["overrides"], change["lossy"]) for change in answer["changes"]]
    assert changes == [(["offload=disk"], False), (["lora=r16"], True)]
    assert "Nothing was run." in done.err
    assert "offload=disk: 1,848 MiB and 5.5 s a step, 1.10 times the time" in done.err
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
    overrides = checked(Composer.open(str(file)), ["cuda_graph.count=2"], "L4")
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
        (["--gpu", "T4,A100"], "A100-40GB or A100-80GB"),
        (["--max", "model", "preset=auto"], "Leave out preset=auto"),
        (["--gpu", "T4,L4", "--all"], "only exact changes"),
        (["train.lr=interval(0,1)"], "cannot cover"),
        (["--max", "train.prompts", "train.prompts=2"], "chooses train.prompts itself"),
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
    assert [answer["changes"][n]["lossy"] for n in (0, -1)] == [False, True]


def test_with_activations_on_the_host_checkpointing_may_bring_the_host_within_its_budget():
    def predict(spec):
        host = 2000 if spec.train.activation_checkpointing else 9000
        parts, limits = {"update": {"weights": 100}}, {PEAK: 1000, HOST_PEAK: 4000}
        over, longest = [HOST_PEAK] * (host > 4000), {"task.longest_prompt": 8}
        return Prediction(
            {PEAK: 100, HOST_PEAK: host, STEP: 1}, "update", parts, {}, "L4", limits, over, longest
        )

    def spec_of(point):
        return Composer.open().spec(["offload.activations=true", *as_overrides(point)])

    assert Remedies(predict, spec_of, []).exact()[0].point["train.activation_checkpointing"]


def test_exact_changes_are_ordered_by_their_time(bare_lab):
    done = bare_lab.call("predict", *TASK, "budget.host_gib=1.6", "--exact", "--json")
    changes = json.loads(done.out)["changes"]
    assert ["train.activation_checkpointing=true" in x["overrides"] for x in changes] == [
        True,
        False,
    ]
    assert changes[0]["summary"][STEP] < changes[1]["summary"][STEP]


def test_a_lossy_preset_names_all_that_it_changes(bare_lab):
    done = bare_lab.call("predict", *TASK, "lora=r16", "budget.host_gib=0.8", "--json")
    (change,) = json.loads(done.out)["changes"]
    assert change["lossy_settings"]["optimizer.name"] == "sgd"
    assert "optimizer.name=sgd" in done.err
    assert "lora.rank" not in change["lossy_settings"]


@pytest.mark.parametrize("gib", [2, 3.3, 7])
def test_the_longest_completion_is_within_5_percent_of_what_arithmetic_gives(bare_lab, gib):
    words = (*TASK, f"budget.host_gib={gib}", "--max", "rollout.max_new_tokens", "--json")
    done = bare_lab.call("predict", *words, SCRIPTED_LONG="1")
    most = json.loads(done.out)["max"]
    longest = int(1024 * gib) - 900 - 48 + 1  # weights and runtime, the prompt, the last token
    assert longest / 1.05 <= most["value"] <= longest
    assert printed_commands(done.err) == [most["overrides"]]
    assert bare_lab.run(*most["overrides"], "train.steps=2", SCRIPTED_LONG="1").code == 0
    reach = {" ".join(choice["overrides"]): choice["value"] for choice in most["lossy"]}
    assert reach["optimizer=adamw_8bit"] == most["value"]
    with_float8 = min(8192 - 48, 4 * longest)
    assert reach["rollout.cache_dtype=float8"] == pytest.approx(with_float8, rel=0.06)


@pytest.mark.parametrize(
    ("key", "words", "value", "bound"),
    [
        ("rollout.max_new_tokens", ["budget.host_gib=20"], 8192 - 48, "the model's context"),
        ("rollout.max_new_tokens", ["budget.host_gib=1"], None, "memory"),
        ("rollout.max_new_tokens", ["rollout.cache_tokens=1048"], 1001, "rollout.cache_tokens"),
        ("train.prompts", ["budget.host_gib=1", "train.mini_batches=16"], None, "memory"),
        ("train.prompts", ["budget.host_gib=2"], 128, "the end of the search"),
        ("train.prompts", ["budget.host_gib=2", "rollout.max_sequences=0"], 6, "memory"),
        ("train.group_size", ["budget.host_gib=2", "rollout.max_sequences=0"], 15, "memory"),
        (
            "model",
            ["budget.host_gib=2", "model=qwen3_8b,tiny"],
            "qwen3_8b",
            "the end of the search",
        ),
        ("model", ["budget.host_gib=1"], None, "memory"),
    ],
)
def test_the_most_says_what_limits_it(bare_lab, key, words, value, bound):
    done = bare_lab.call("predict", *TASK, *words, "--max", key, "--json", SCRIPTED_LONG="1")
    most = json.loads(done.out)["max"]
    assert (done.code, most["key"], most["value"], most["bound"]) == (0, key, value, bound)


@pytest.mark.parametrize("weights", [19_000, 21_800])
@pytest.mark.parametrize("slack", [(200, 200), (1000, 1000), (200, 3000)], ids=str)
@pytest.mark.parametrize("margin", [0, 0.02, 0.1, 0.6])
def test_the_search_ends_soon_wherever_the_allocators_slack_decides(weights, slack, margin):
    composer, lengths = Composer.open(), set()
    given = ["device=cuda", "rollout.max_sequences=1", "rollout.cache_tokens=0", "offload=none"]
    facts = {"task.longest_prompt": 256, "model.context": 40_960, "model.dtype": "bfloat16"}
    edge = (1 - margin) * (23_000 - weights - slack[0]) / 0.14

    def predict(spec):
        lengths.add(tokens := spec.rollout.max_new_tokens)
        parts = {"weights": weights, "KV cache": 0.14 * tokens}
        parts["allocator slack"] = slack[tokens > edge]
        summary = {
            PEAK: sum(parts.values()),
            HOST_PEAK: 0,
            STEP: 1,
            "update/largest_micro_batch": 512,
        }
        over, limits = [PEAK] * (tokens > edge), {PEAK: 23_000}
        return Prediction(summary, "rollout", {"rollout": parts}, {}, "L4", limits, over, facts)

    predict.outline = lambda spec: Prediction({}, "", {}, {}, "L4", {}, [], facts)
    search = Search(predict, lambda x: composer.spec([*given, *as_overrides(x)]), given, TOKENS)
    assert edge / 1.05 <= search.largest().value <= edge
    assert len(lengths) <= (4 if slack[0] == slack[1] and margin < 0.05 else 16)


def test_a_smaller_cache_takes_the_room_that_there_is(bare_lab):
    words = ("budget.host_gib=9", "rollout.max_new_tokens=1000", "offload=none", "--exact")
    done = bare_lab.call("predict", *TASK, *words, "--json", SCRIPTED_LONG="1")
    fastest = json.loads(done.out)["changes"][0]["summary"]
    assert 0.8 * 9216 < fastest["memory/rollout_peak_mib"] <= 9216


def test_lists_of_values_give_a_table(bare_lab):
    done = bare_lab.call("predict", *TASK, "budget.host_gib=0.5,2,3", "--json")
    rows = [(x["setting"], x["fits"], len(x["changes"])) for x in json.loads(done.out)["table"]]
    assert rows == [
        (["budget.host_gib=0.5"], False, 0),
        (["budget.host_gib=2"], False, 1),
        (["budget.host_gib=3"], True, 0),
    ]
    assert "1,848 MiB, 5.5 s with offload=disk" in done.err


@pytest.mark.parametrize(("share", "verdict"), [(0.25, "may fit"), (0.5, "not to fit")])
def test_vllm_gets_a_least_peak_from_its_share(bare_lab, share, verdict):
    words = ("sampler=vllm", f"sampler.memory_share={share}", "budget.host_gib=4", "--json")
    done = bare_lab.call("predict", *TASK, *words)
    least = json.loads(done.out)["at_least"]
    assert sum(least["update"].values()) == 500 + 500 + 1000 + 400 + share * 4096
    assert (done.code, verdict in done.err) == (1, True)


@pytest.mark.parametrize("seed", range(20))
def test_the_search_finds_a_setting_whenever_some_combination_of_levers_fits(seed):
    """On a GPU with a small host, where DeepSpeed may be missing. Every combination is tried."""
    rng = random.Random(seed)
    limits = {PEAK: rng.uniform(300, 2500), HOST_PEAK: rng.choice([200, 900, 5000])}
    has_deepspeed, composer = rng.random() < 0.5, Composer.open()

    @functools.cache
    def composed(changes):
        return composer.spec(["device=cuda", "cuda_graph=none", *changes])

    def predict(spec):
        offload = spec.offload
        if offload.zero_stage and not has_deepspeed:
            raise CannotPredict("DeepSpeed")
        state = 0 if offload.name != "none" else 800
        held = 200 if spec.train.activation_checkpointing else 900
        parts = {"weights": 0 if offload.name == "params" else 300, "optimizer state": state}
        parts |= {"activations": 50 if offload.activations else held}
        host = 100 + (800 - state) * (offload.name != "disk") + held * offload.activations
        summary = {PEAK: sum(parts.values()), HOST_PEAK: host, STEP: 1}
        over = [name for name in limits if summary[name] > limits[name]]
        facts = {"task.longest_prompt": 8, "model.dtype": "float32"}
        summary["update/largest_micro_batch"] = 384
        return Prediction(summary, "update", {"update": parts}, {}, "L4", limits, over, facts)

    pinned = frozenset(["cuda_graph", "train.micro_batch_tokens", "rollout.max_sequences"])
    remedies = Remedies(predict, lambda point: composed(tuple(as_overrides(point))), [], pinned)
    found = remedies.exact(), remedies.leanest()
    keys = [lever.key for lever in remedies.levers]
    every = itertools.product(*(lever.values for lever in remedies.levers))
    tried = filter(None, (remedies.at(dict(zip(keys, values, strict=True))) for values in every))
    assert bool(found[0]) == found[1].prediction.fits == any(x.prediction.fits for x in tried)
    assert all(remedy.prediction.fits for remedy in found[0])
