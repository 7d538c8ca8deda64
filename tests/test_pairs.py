"""Every pair of options from two groups trains, resumes and is predicted, or is refused by name."""

import itertools
import multiprocessing
import os
import random
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import pytest

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.config.space import as_overrides
from grpo_frontier.spec import RunSpec, flatten
from grpo_frontier.spec.prediction import PEAK
from grpo_frontier.spec.run import distinguishing
from grpo_frontier.worker.predict.predictor import Predictor
from tests import runs
from tests.lab.harness import ROOT, Lab
from tests.models import QUICK, quick_spec
from tests.tools import save_caller

pytestmark = pytest.mark.slow

# The first option of each is the default.
GROUPS = {
    "optimizer": ["", "optimizer=adamw_8bit", "optimizer=adafactor", "optimizer=sgd"],
    "in backward": ["", "optimizer.in_backward=true"],
    "precision": [
        "",
        "model.dtype=bfloat16",
        "model.dtype=float16",
        "model.dtype=bfloat16 model.master_weights=false",
    ],
    "lora": ["", "lora=r16", "lora=r16 model.quantize=nf4"],
    "head": ["", "head=full", "head=chunked", "head=sparse"],
    "entropy": ["", "entropy=topk", "entropy=topk_tail", "entropy=none"],
    "offload": [
        *("", "offload=disk", "offload=host", "offload=optimizer_torch", "offload=params"),
        "offload=layers lora=r16",
    ],
    "activations": [
        "",
        "train.activation_checkpointing=true",
        "train.micro_batch_tokens=24 offload.activations=true",  # shorter than a sequence
    ],
    "cache size": ["", "rollout.cache_tokens=40", "rollout.max_sequences=3", "rollout.window=4"],
    "graphs": ["", "cuda_graph=linear", "cuda_graph=exponential"],
    "cache": ["", "rollout.cache_dtype=bfloat16", "rollout.cache_dtype=float8"],
    "tools": ["", "tools"],
    "mini-batches": ["", "train.mini_batches=2"],
    "processes": ["", "train.processes=2"],
}
NOT_ALONE = {
    "model.quantize=nf4": {"model.quantize": "nf4"},
    "offload=layers": {"offload.stream_layers": True, "offload.resident_layers": 0},
    "tools": {"task.tools": ["calculator"]},
}
PAIRS = [
    frozenset({(one, first), (other, second)})
    for one, other in itertools.combinations(GROUPS, 2)
    for first, second in itertools.product(GROUPS[one], GROUPS[other])
]


@cache
def values_of(option):
    """Each word is composed alone, so that only `refusal` finds out whether they go together."""
    values = {}
    for word in option.split():
        alone = NOT_ALONE.get(word)
        values |= alone or distinguishing(flatten(Composer.open().spec([word]).to_dict()))
    return values


def settings(choices):
    return {key: value for _, option in choices for key, value in values_of(option).items()}


def refusal(choices):
    try:
        RunSpec().with_values(settings(choices))
    except BadInput as error:
        return str(error)
    return None


@cache
def covering_rows():
    """Each row starts from a pair that is left, and takes the options that cover most others."""
    rng, rows = random.Random(0), []
    left = [pair for pair in PAIRS if not refusal(pair)]
    while left:
        row, uncovered = set(left[0]), set(left)
        for group in rng.sample(list(GROUPS), len(GROUPS)):
            if group not in dict(row):
                allowed = [(group, x) for x in GROUPS[group] if not refusal(row | {(group, x)})]
                gains = [sum(frozenset({x, y}) in uncovered for y in row) for x in allowed]
                row.add(allowed[gains.index(max(gains))])
        rows.append(sorted(row))
        left = [pair for pair in left if not pair <= row]
    return rows


@cache
def rows_with_every_option():
    rows, left = [], {choice for row in covering_rows() for choice in row}
    while left:
        rows.append(max(covering_rows(), key=lambda row: len(left.intersection(row))))
        left -= set(rows[-1])
    return rows


def predicted_peak(spec):
    return Predictor(spec, None).predict(spec).summary[PEAK]


def test_a_pair_that_cannot_run_is_refused_with_a_name_from_each_side():
    refused = {pair: message for pair in PAIRS if (message := refusal(pair))}
    assert refused
    for pair, message in refused.items():
        for _, option in pair:
            names = [word.partition("=")[0] for word in option.split()]
            assert any(name in message for name in names), (option, message)


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    return save_caller(tmp_path_factory.mktemp("caller"))


ROWS, FEW_ROWS = 35, 7


def test_there_is_a_test_for_each_row():
    assert (len(covering_rows()), len(rows_with_every_option())) == (ROWS, FEW_ROWS)


def changes_of(row, caller, more):
    print(*(option for _, option in row))
    changes = (caller if ("tools", "tools") in row else {}) | settings(row) | more
    if changes.get("task.name") == "arithmetic" and "rollout.cache_tokens" in changes:
        changes["rollout.cache_tokens"] = 1000  # for the longer prompts
    return changes | {"train.prompts": 2}


@pytest.mark.parametrize("number", range(ROWS))
def test_every_other_pair_trains_resumes_exactly_and_is_predicted(number, caller, tmp_path):
    changes = changes_of(covering_rows()[number], caller, {"train.checkpoint_every": 1})
    run = runs.run_two_ranks if changes.get("train.processes") == 2 else runs.run
    whole, broken = run(tmp_path / "whole", changes), tmp_path / "broken"
    run(broken, changes | {"train.steps": 1})
    (broken / ".store").unlink(missing_ok=True)
    resumed = run(broken, changes | {"resume": str(broken)})
    assert max(runs.curve(whole, "grad_norm")) > 0
    assert runs.curve(resumed, "grad_norm") == runs.curve(whole, "grad_norm")
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as fresh:
        assert fresh.submit(predicted_peak, quick_spec(changes)).result() > 0


@pytest.mark.parametrize("number", range(FEW_ROWS))
def test_every_option_goes_with_auto_memory_epochs_and_the_trackers(number, caller, tmp_path):
    """The command carries those out, and not the worker alone."""
    sums = {"task.name": "arithmetic", "task.max_prompt_tokens": 2000, "train.epochs": 0.01}
    changes = QUICK | changes_of(rows_with_every_option()[number], caller, sums)
    del changes["train.steps"]
    lab = Lab(tmp_path, scripted=False)
    words = "preset=auto", "report_to=[tensorboard,wandb]", *as_overrides(changes)
    done = lab.run(*words, PYTHONPATH=os.pathsep.join(map(str, (ROOT, ROOT / "src"))))
    assert done.code == 0, done.err
    (folder,) = lab.folders()
    stored = flatten(folder.result().spec)
    assert {key: stored[key] for key in changes} == changes
    assert "train.auto_memory.chosen" in folder.effective()
    assert len(folder.curves()) > 1
    assert list(tmp_path.rglob("events.out.tfevents.*"))
    assert list(tmp_path.rglob("*.wandb"))
