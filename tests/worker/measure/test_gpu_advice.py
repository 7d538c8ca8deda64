import re

import pytest
import torch

from grpo_frontier.spec import RunSpec
from grpo_frontier.spec.cards import OFFERED_GIB, Card
from grpo_frontier.worker.measure.gpu_advice import advice_for
from grpo_frontier.worker.runtime.world import World

T4, H200 = Card(14.56, (7, 5)), Card(139.8)
SUITED = {"model.dtype": "auto", "train.micro_batch_tokens": 0, "cuda_graph.name": "linear"}
OFFLOADED = {"offload.zero_stage": 2, "offload.optimizer_to_cpu": True}


def advice(changes, card=H200):
    return advice_for(RunSpec().with_values(changes), card)


def offered_budget(notice):
    return float(re.search(r"device_gib=([\d.]+) stands for", notice)[1])


def test_a_cpu_run_and_a_suited_gpu_run_get_no_advice():
    assert advice({"budget.device_gib": 16}, World(torch.device("cpu")).card) == []
    assert advice(SUITED | {"budget.device_gib": 13}, T4) == []


def test_only_a_run_with_all_of_a_cpus_defaults_is_told_how_to_get_a_gpus():
    (notice,) = advice({})
    assert "device=cuda" in notice
    assert advice(SUITED | {"model.dtype": "float32"}) == advice({"device": "cuda"}) == []


@pytest.mark.parametrize("sold_as", OFFERED_GIB)
def test_a_cards_nominal_size_is_told_a_budget_that_the_card_holds(sold_as):
    (notice,) = advice(SUITED | {"budget.device_gib": sold_as})
    budget = offered_budget(notice)
    assert 0.75 * sold_as < budget < OFFERED_GIB[sold_as] - 1
    assert advice(SUITED | {"budget.device_gib": budget}) == []


@pytest.mark.parametrize("gib", [15, 16, 80])
def test_a_budget_above_the_card_is_told_the_one_that_stands_for_it(gib):
    (notice,) = advice(SUITED | {"budget.device_gib": gib}, T4)
    assert "more than this GPU's 14.6 GiB" in notice
    assert offered_budget(notice) == 13.2


def test_a_gradient_that_offload_leaves_on_the_gpu_is_named():
    (notice,) = advice(SUITED | OFFLOADED)
    assert "offload.zero_stage=3" in notice
    assert advice(SUITED | OFFLOADED | {"offload.zero_stage": 3}) == []
    assert "ZeRO" not in "".join(advice(SUITED | OFFLOADED | {"model.dtype": "float32"}))


def test_deterministic_runs_are_told_to_fix_the_micro_batch():
    (notice,) = advice(SUITED | {"deterministic": True}, None)
    assert "give it a number" in notice
    assert advice(SUITED | {"deterministic": True, "train.micro_batch_tokens": 4096}) == []
