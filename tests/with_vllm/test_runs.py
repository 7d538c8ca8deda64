"""Whole runs that sample with the real vLLM."""

import ipaddress
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
import torch

from grpo_frontier.records import RunFolder
from tests import runs
from tests.models import quick_spec, save_tiny
from tests.processes import is_gone
from tests.tools import save_caller
from tests.with_vllm.conftest import SHAPE

VLLM = {"sampler.name": "vllm", "probe.every": 0}
SHARPER = {"rollout.temperature": 0.7, "rollout.top_p": 0.9}
LORA = {"lora.rank": 4, "train.lr": 1e-2}


def gap(folder):
    ratios = runs.curve(folder, "rollout_is/min") + runs.curve(folder, "rollout_is/max")
    assert all(norm > 0 for norm in runs.curve(folder, "grad_norm"))
    return max(abs(ratio - 1) for ratio in ratios)


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        ("tied", SHARPER),
        ("untied", {"cuda_graph.name": "linear", "train.micro_batch_tokens": 0}),
        ("untied", SHARPER | LORA | {"algo.beta": 0.1, "sampler.memory_share": 0.002}),
        ("tied", LORA | {"lora.targets": ["q_proj", "lm_head"]}),
    ],
    ids=["tied", "untied", "lora", "lora on a tied head"],
)
def test_sampler_and_trainer_agree_over_ten_updates(model, changes, request, tmp_path):
    settings = VLLM | {"model.name": request.getfixturevalue(model), "train.steps": 11} | changes
    folder = runs.run(tmp_path, settings)
    assert gap(folder) < 1e-3
    assert folder.result().effective["rollout.sampler"] == "vllm"


@pytest.mark.parametrize("kind", ["qwen3_moe", "gemma3_text", "qwen2"])
def test_other_architectures_sync(kind, tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    shape = SHAPE | {"hidden_size": 128}  # vLLM's Qwen2 takes a head's width from this
    name = save_tiny(tmp_path / "model", kind, **shape | (experts if "moe" in kind else {}))
    assert gap(runs.run(tmp_path / "run", VLLM | {"model.name": name})) < 1e-3


def test_later_turns_are_sampled_after_a_tools_output(tmp_path):
    folder = runs.run(tmp_path / "run", VLLM | save_caller(tmp_path / "model", **SHAPE))
    assert min(runs.curve(folder, "tools/turns_mean")) > 1.2
    assert gap(folder) < 1e-3


@pytest.mark.parametrize("cache", ["same", "float8"])
def test_16_bit_weights_sync_and_the_caches_type_shows_in_the_gap(untied, cache, tmp_path):
    changes = {"model.name": untied, "model.dtype": "bfloat16", "rollout.cache_dtype": cache}
    if cache == "float8" and torch.backends.cpu.get_cpu_capability() == "AVX2":
        assert "AVX-512" in runs.run(tmp_path, VLLM | changes, status="crashed").result().message
    else:
        assert 1e-3 < gap(runs.run(tmp_path, VLLM | changes)) < (0.1 if cache == "same" else 1)


def test_a_resumed_run_ends_in_the_weights_of_an_unbroken_one(tied, tmp_path):
    settings = VLLM | {"model.name": tied, "train.steps": 4, "train.checkpoint_every": 2}
    unbroken, path = runs.run(tmp_path / "unbroken", settings), tmp_path / "resumed"
    runs.run(path, settings | {"train.steps": 2})
    resumed = runs.run(path, settings | {"resume": str(path)})
    assert (runs.stored(resumed, "weight") == runs.stored(unbroken, "weight")).all()


@pytest.mark.parametrize("stage", [2, 3])
def test_two_processes_each_have_an_engine_and_sample_what_one_does(tied, stage, tmp_path):
    settings = VLLM | {"model.name": tied, "task.eval_size": 2}
    one = runs.run(tmp_path / "one", settings)
    two = runs.run_two_ranks(tmp_path / "two", settings | {"offload.zero_stage": stage})
    assert gap(two) < 1e-3
    assert runs.curve(two, "reward/mean") == runs.curve(one, "reward/mean")


def test_its_memory_is_in_the_peak_and_in_the_budget(tied, tmp_path):
    settings = VLLM | {"model.name": tied}
    gib = runs.run(tmp_path / "small", settings).result().summary["memory/peak_mib"] / 1024 + 0.3
    large = settings | {"budget.host_gib": gib, "sampler.memory_share": 0.9}
    assert runs.run(tmp_path / "large", large, status="oom").result().phase == "load"


@pytest.mark.parametrize("kind", ["narrow heads", "unknown to it"])
def test_a_model_that_it_cannot_run_is_refused_with_the_cause(kind, tmp_path):
    even = SHAPE | {"num_attention_heads": 2}
    name = "tiny" if kind == "narrow heads" else save_tiny(tmp_path / "model", "helium", **even)
    result = runs.run(tmp_path / "run", VLLM | {"model.name": name}, status="crashed").result()
    assert result.bad_input
    assert ("head_dim=8" if name == "tiny" else "HeliumForCausalLM") in result.message


# Python's own sockets are recorded, and any beyond loopback is refused before it is opened.
WATCHED = """
import json, sys
log = open(sys.argv.pop(), "a", buffering=1)
def watch(event, given):
    if event in ("socket.connect", "socket.bind", "socket.sendto") and type(given[1]) is tuple:
        print(json.dumps(given[1][0]), file=log)
        if given[1][0] not in ("127.0.0.1", "::1"):
            raise PermissionError(given[1])
sys.addaudithook(watch)
from grpo_frontier.worker.__main__ import main
main()
"""


def test_it_stays_on_loopback_and_no_process_outlives_a_killed_run(tied, tmp_path):
    folder, log = RunFolder(tmp_path / "run"), tmp_path / "addresses"
    folder.write_spec(quick_spec(VLLM | {"model.name": tied, "train.steps": 10**6}))
    plain = {
        key: value for key, value in os.environ.items() if not key.startswith(("VLLM", "GLOO"))
    }
    command = [sys.executable, "-c", WATCHED, folder.spec_file, log]
    started = subprocess.Popen(command, env=plain | {"VLLM_CONFIG_ROOT": str(tmp_path / "config")})
    try:
        runs.wait_for(lambda: folder.curves() or started.poll() is not None, 600)
        family = [psutil.Process(started.pid), *psutil.Process(started.pid).children(True)]
        sockets = [found for member in family for found in member.net_connections("inet")]
    finally:
        started.send_signal(signal.SIGKILL)
        started.wait()
    runs.wait_for(lambda: all(is_gone(member.pid) for member in family), 60)
    hosts = [end.ip for found in sockets for end in (found.laddr, found.raddr) if end]
    hosts += map(json.loads, log.read_text().splitlines())
    assert hosts
    assert [host for host in hosts if not ipaddress.ip_address(host).is_loopback] == []
    assert not list(tmp_path.rglob("usage_stats.json"))
