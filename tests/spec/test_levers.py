import pytest

from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.spec import levers


@pytest.mark.parametrize(
    "given", [["algo.beta=0.1", "rollout.max_new_tokens=9000"], ["head=full", "cuda_graph=linear"]]
)
def test_a_lever_is_exact_if_and_only_if_its_values_keep_the_update(given):
    composer = Composer.open()
    spec = composer.spec(given)
    for lever in levers.table(spec, 100, on_gpu=True).values():
        adapter = ["lora=r16"] if lever.key == "model.quantize" else []
        for value in (*lever.faster[:1], *lever.leaner[-1:]):
            moved = composer.spec([*given, *adapter, f"{lever.key}={value}"])
            assert moved.hash() != spec.hash(), lever.key
            assert moved.is_lossier_than(spec) != lever.is_exact, lever.key
