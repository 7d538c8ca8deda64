import multiprocessing

import pytest

import tests.runs  # noqa: F401 (or it would set its own list afterwards)
from grpo_frontier.worker.rollout.samplers.vllm.engine import import_vllm
from tests.models import save_tiny

import_vllm(on_cuda=False)  # without it these tests fail, and are not skipped
multiprocessing.get_context("forkserver").set_forkserver_preload(
    ["tests.with_vllm.preload", "tests.preload"]
)

# vLLM's attention for CPUs takes no head narrower than 32.
SHAPE = {"hidden_size": 64, "head_dim": 32, "initializer_range": 0.1}


@pytest.fixture(scope="session")
def tied(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True, **SHAPE)


@pytest.fixture(scope="session")
def untied(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("untied"), "qwen3", **SHAPE)
