"""A GPU's defaults, and `preset=gpu` alone and beside a lean preset."""

import pytest

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config import gpus
from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.config.space import as_overrides, split
from grpo_frontier.lab.runs.resume import changes_of
from grpo_frontier.lab.sweep.fit.plan import as_tried
from grpo_frontier.spec import RunSpec, levers
from grpo_frontier.spec.cards import Card
from grpo_frontier.spec.defaults import resolve

BOTH = "preset=[gpu,minimal]"
FOR_A_GPU = {"model.dtype": "auto", "cuda_graph.name": "linear"}


@pytest.fixture(scope="module")
def composer():
    return Composer.open()


@pytest.mark.parametrize(
    "words", [[], ["model=qwen3_4b", "lora=r16"], ["preset=none", "task=gsm8k"]]
)
def test_with_no_flags_a_gpu_gets_what_its_preset_gives(composer, words, monkeypatch):
    on_cpu, preset = composer.spec(words), composer.spec([*words, "preset=gpu"])
    assert composer.spec([*words, "device=cuda"]) == preset.with_values({"device": "cuda"})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(gpus, "_installed", list)
    assert composer.spec(words) == on_cpu
    monkeypatch.setattr(gpus, "_installed", lambda: ["GPU-0"])
    assert composer.spec(words) == preset != on_cpu
    assert composer.spec([*words, "device=cpu"]) == on_cpu.with_values({"device": "cpu"})
    assert composer.spec(composer.repeating(on_cpu, words)) == on_cpu


def test_a_gpus_defaults_give_way_to_what_a_user_sets_or_needs(composer):
    typed = ["model.dtype=float32", "cuda_graph=none", "train.micro_batch_tokens=384"]
    assert composer.spec(["device=cuda", *typed]) == composer.spec([]).with_values(
        {"device": "cuda"}
    )
    for repeats in ("deterministic=true", "optimizer.in_backward=true"):
        spec = composer.spec(["device=cuda", repeats])
        assert spec.train.micro_batch_tokens == RunSpec().train.micro_batch_tokens
    t4, two = Card(14.56, (7, 5)), composer.spec(["device=cuda", "train.processes=2"])
    assert [resolve(x, t4).model.dtype for x in (spec, two)] == ["float16", "float32"]


def test_fit_can_shrink_an_automatic_micro_batch_and_fixes_the_one_that_it_tried(composer):
    spec = composer.spec(["preset=gpu"])
    assert spec == composer.spec([]).with_values(FOR_A_GPU | {"train.micro_batch_tokens": 0})
    key = "train.micro_batch_tokens"
    lever = levers.table(spec, 100, on_gpu=True)[key]
    one_sequence = 100 + spec.rollout.max_new_tokens - 1  # its last token is never fed back
    assert (lever.leaner, lever.faster) == ([one_sequence], [])
    assert as_tried(["preset=gpu"], spec, {"update/largest_micro_batch": 900})[1:] == [f"{key}=900"]


@pytest.mark.parametrize("lean", ["lean", "minimal"])
def test_a_lean_presets_choices_hold_in_either_order(composer, lean):
    expected = composer.spec([f"preset={lean}"]).with_values(FOR_A_GPU)
    for text in (f"preset=[gpu,{lean}]", f"preset=[{lean},gpu]"):
        assert composer.spec([text]) == expected
        assert composer.on_base([text]) == [text]  # which names the run


def test_a_sweep_takes_combinations_as_its_values(composer):
    _, (dimension,) = split(["preset=gpu,[gpu,lean],[minimal,gpu]"], composer.loader)
    specs = [composer.spec(as_overrides({"preset": value})) for value in dimension.values]
    assert [spec.train.micro_batch_tokens for spec in specs] == [0, 256, 1024]


def test_a_resume_may_repeat_its_presets_and_keeps_what_one_does_not_set(composer):
    stored = composer.spec([BOTH])
    assert changes_of(stored, [BOTH], composer, ["preset=[minimal,gpu]"]) == {}
    with pytest.raises(BadInput, match=r"would change train.micro_batch_tokens \(it was 1024\)\."):
        changes_of(stored, [BOTH], composer, ["preset=gpu"])  # each is a step of preset=minimal
    first = ["preset=[gpu,lean]"]
    changes = changes_of(composer.spec(first), first, composer, ["preset=gpu"])
    assert changes == {"train.micro_batch_tokens": 0}


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("preset=gpu,minimal", "write a list as preset=[a,b]"),
        ("preset=gpu+minimal", BOTH),
        ("+preset=minimal", "Multiple values for preset"),
        ("preset=[gpu,minmal]", "Did you mean minimal"),
    ],
)
def test_other_spellings_are_refused(composer, text, hint):
    with pytest.raises(BadInput) as refusal:
        composer.spec([text])
    assert hint in str(refusal.value)


@pytest.mark.slow
def test_a_fits_lossy_trial_keeps_the_gpu_preset(bare_lab):
    sized = ("task=synthetic", "train.micro_batch_tokens=384", "budget.host_gib=0.9")
    done = bare_lab.run("-cn", "fit", "preset=gpu", *sized)
    assert BOTH in done.out.partition("These lossy settings do fit.")[2]
    specs = [folder.read_spec() for folder in bare_lab.folders()]
    assert {spec.cuda_graph.name for spec in specs} == {"linear"}
    assert any(spec.optimizer.in_backward for spec in specs)
