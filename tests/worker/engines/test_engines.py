"""Every engine makes the plain engine's update, on the real DeepSpeed."""

import functools
import ipaddress
import os
import signal
import socket
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.records import RunFolder, RunResult
from grpo_frontier.spec import flatten
from grpo_frontier.worker.engines import checkpoint, deepspeed_setup
from tests.models import plain_model, quick_spec, save_tiny
from tests.runs import as_rank, curve, finish, run, run_two_ranks, start, stored, wait_for
from tests.worker.model.test_hybrids import HYBRIDS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed needs Linux")

# Clipping acts, each update takes several micro-batches, and later steps sample from new weights.
COMMON = {
    "task.name": "arithmetic",
    "task.rewards": [f"{Path(__file__).with_name('checksum_reward.py')}:checksum"],
    "train.steps": 3,
    "train.checkpoint_every": 3,
    "train.micro_batch_tokens": 40,
    "train.max_grad_norm": 0.3,
    "train.weight_decay": 0.1,
    "algo.beta": 0.05,
    "probe.every": 2,
    # Among 4,000 nearly equal tokens, the last bit of a weight would now and then change a draw.
    "rollout.top_k": 2,
}
PRESETS = ["optimizer", "optimizer_torch", "params", "disk"]
TWO = {"train.processes": 2}


@functools.cache
def preset(name):
    return flatten({"offload": Composer.open().spec([f"offload={name}"]).to_dict()["offload"]})


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """The settings of a run with some changes, and that run under the plain engine."""
    root = tmp_path_factory.mktemp("plain")
    # Wide enough that ZeRO-3 really empties the embeddings: it leaves small weights whole.
    models = {
        t: save_tiny(root / str(t), vocab_size=4000, tie_word_embeddings=t) for t in (True, False)
    }
    done = {}

    def with_changes(changes=None, tied=True):
        settings = COMMON | {"model.name": models[tied]} | (changes or {})
        key = quick_spec(settings).hash()
        if key not in done:
            done[key] = run(root / f"run{len(done)}", settings)
        return settings, done[key]

    return with_changes


def assert_same_run(got, expected, tolerance=1e-5):
    """Adam's first moment is a sum of the clipped gradients, and `grad_norm` is their raw size."""
    for key in ("weight", "exp_avg", "exp_avg_sq"):
        a, b = stored(got, key), stored(expected, key)
        assert np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b), key
    for name in ("grad_norm", "entropy/mean", "reward/mean", "rollout_is/max"):
        assert curve(got, name) == pytest.approx(curve(expected, name), rel=tolerance), name
    assert got.result().summary["update/error"] < 100 * tolerance
    assert curve(got, "kl") == pytest.approx(curve(expected, "kl"), rel=100 * tolerance, abs=1e-9)


def test_the_rewards_that_are_compared_depend_on_the_weights(plain):
    trained, untrained = (curve(plain({"train.lr": lr})[1], "reward/mean") for lr in (1e-3, 0))
    assert (trained[0] == untrained[0], trained[-1] == untrained[-1]) == (True, False)


def _extended(*values):
    return pytest.param(*values, marks=pytest.mark.extended)


def _slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("head", "tied"),
    [("fused", True), ("full", False), _extended("fused", False), _extended("full", True)],
)
@pytest.mark.parametrize("name", PRESETS)
def test_presets_give_the_plain_gradient_and_weights(name, head, tied, plain, tmp_path):
    settings, expected = plain({"head.name": head}, tied)
    assert min(curve(expected, "grad_norm")) > COMMON["train.max_grad_norm"]
    got = run(tmp_path, settings | preset(name))
    assert got.result().effective["engine"] == ("plain" if name == "disk" else "deepspeed")
    assert_same_run(got, expected)


QUICK_PRESETS = [_slow(name) if name == "optimizer_torch" else name for name in PRESETS]


@pytest.mark.parametrize(
    ("name", "head", "tied"),
    [
        ("none", "fused", True),
        ("params", "full", False),
        *(
            _slow(name, head, tied)
            for name in ("none", *PRESETS[:3])
            for head in ("fused", "full")
            for tied in (True, False)
        ),
        _slow("params", "sparse", True),
    ],
)
def test_two_processes_give_the_plain_gradient_and_weights(name, head, tied, plain, tmp_path):
    settings, expected = plain({"head.name": head}, tied)  # three prompts: one rank has two
    assert_same_run(run_two_ranks(tmp_path, settings | preset(name)), expected)


@pytest.mark.parametrize("stage", [_slow(2), 3])
def test_two_processes_call_a_hybrids_layers_unequally_often(stage, plain, tmp_path):
    family = "qwen3_5_text"
    wide = HYBRIDS[family] | {"hidden_size": 512, "linear_value_head_dim": 64}
    name = save_tiny(tmp_path / "model", family, initializer_range=0.05, **wide)
    once = {"train.steps": 1, "train.checkpoint_every": 1, "train.micro_batch_tokens": 384}
    settings, expected = plain({"model.name": name} | once)  # one process has two prompts
    got = run_two_ranks(tmp_path / "run", settings | {"offload.zero_stage": stage})
    assert got.result().effective["train.share_prefixes"]
    assert_same_run(got, expected, tolerance=1e-4)


@pytest.mark.parametrize(
    "name", ["params", _extended("optimizer"), _extended("disk"), _slow("optimizer_torch")]
)
@pytest.mark.parametrize(
    "changes",
    [
        {"head.name": "sparse"},
        {
            "train.activation_checkpointing": True,
            "algo.ratio": "sequence",
            "train.updates_per_batch": 2,
        },
        {
            "lora.rank": 4,
            "lora.targets": ["q_proj", "lm_head"],
            "cuda_graph.name": "linear",
            "train.activation_checkpointing": True,
        },
    ],
    ids=["sparse", "checkpointing", "lora"],
)
def test_other_settings_agree_across_engines(name, changes, plain, tmp_path):
    settings, expected = plain(changes)
    assert_same_run(run(tmp_path, settings | preset(name)), expected)


@pytest.mark.parametrize("name", [*QUICK_PRESETS, _slow("stage 1"), "stage 2", _slow("stage 3")])
def test_bfloat16_means_the_same_under_every_engine(name, plain, tmp_path):
    # One step, in many micro-batches: sums kept in bfloat16 would be off by about 1e-2.
    # A smaller rate would leave float32's own rounding at a hundredth of the step.
    once = {"train.steps": 1, "train.lr": 1e-5, "train.micro_batch_tokens": 9, "head.name": "full"}
    settings, expected = plain({"model.dtype": "bfloat16"} | once, tied=False)
    offload = preset(name) if name in PRESETS else {"offload.zero_stage": int(name[-1])}
    got = run(tmp_path, settings | offload)
    assert_same_run(got, expected, tolerance=1e-4)
    assert (
        np.count_nonzero(stored(got, "weight").view(np.uint32) & 0xFFFF)
        > 0.4 * stored(got, "weight").size
    )


@pytest.mark.parametrize("name", ["none", *QUICK_PRESETS, _slow("two")])
def test_three_steps_resumed_for_three_equal_six(name, plain, tmp_path):
    settings, expected = plain({"train.steps": 6, "train.save_model": True})
    settings = settings | (preset("params") | TWO if name == "two" else preset(name))
    run(tmp_path, settings | {"train.steps": 3})
    got = run(tmp_path, settings | {"resume": str(tmp_path)})
    assert_same_run(got, expected)
    assert got.samples_file.read_text() == expected.samples_file.read_text()
    saved, wanted = (plain_model(folder.model_dir) for folder in (got, expected))
    assert saved.lm_head.weight is saved.model.embed_tokens.weight
    assert (
        saved.lm_head.weight - wanted.lm_head.weight
    ).norm() < 1e-5 * wanted.lm_head.weight.norm()


@pytest.mark.parametrize("name", ["two", "optimizer_torch", _slow("stage 3")])
def test_sgd_under_deepspeed_is_the_plain_engines(name, plain, tmp_path):
    settings, expected = plain({"optimizer.name": "sgd", "train.lr": 0.03})
    engines = {"two": {}, "stage 3": {"offload.zero_stage": 3}}
    settings = settings | (engines[name] if name in engines else preset(name))
    begin = run_two_ranks if name == "two" else run
    if name != "two":
        run(tmp_path, settings | {"train.steps": 2})
        settings |= {"resume": str(tmp_path)}
    got = begin(tmp_path, settings)
    a, b = stored(got, "weight"), stored(expected, "weight")
    assert np.linalg.norm(a - b) <= 1e-6 * np.linalg.norm(b)
    for metric in ("update/error", "update/kept", "update/cosine"):
        values = [folder.result().summary[metric] for folder in (got, expected)]
        assert values[0] == pytest.approx(values[1], rel=1e-3)


@pytest.mark.parametrize(
    ("name", "changes"),
    [("none", {}), ("params", {"lora.rank": 4}), _extended("params", {"head.name": "full"})],
    ids=str,
)
def test_ranks_of_which_one_splits_its_sequences_give_the_unsplit_gradient(
    name, changes, plain, tmp_path
):
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(f'{{"prompt": "{text}"}}\n' for text in ("long " * 4, "a", "b")))
    data = {"task.name": "file", "task.path": str(rows), "train.steps": 1}
    settings, expected = plain(data | changes | {"train.checkpoint_every": 1})
    split = {"train.micro_batch_tokens": 11, "offload.activations": True}
    got = run_two_ranks(tmp_path / "run", settings | preset(name) | split)
    assert got.result().summary["update/largest_micro_batch"] == 11
    assert_same_run(got, expected)


@pytest.mark.parametrize(("ranks", "changes"), [(2, {}), _extended(1, {"lora.rank": 4})], ids=str)
def test_zero_3_samples_and_saves_from_streamed_layers(ranks, changes, plain, tmp_path):
    settings, expected = plain(changes | {"train.save_model": True}, tied=False)
    streamed = preset("params") | {"offload.resident_layers": 0, "train.processes": ranks}
    got = run(tmp_path, settings | streamed)
    assert min(curve(got, "offload/streamed_mib")) > 0
    assert_same_run(got, expected)
    saved = (plain_model(folder.model_dir).state_dict() for folder in (got, expected))
    torch.testing.assert_close(*saved, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["none", "params"])
def test_ranks_with_no_prompt_or_fewer_micro_batches_do_not_hang(name, plain, tmp_path):
    # One prompt leaves a rank nothing to sample, and three sequences split into one and two.
    uneven = {"train.prompts": 1, "train.group_size": 3, "train.micro_batch_tokens": 9}
    settings, expected = plain(uneven | {"task.eval_size": 1})
    assert_same_run(run_two_ranks(tmp_path, settings | preset(name)), expected)


@pytest.mark.parametrize("name", ["optimizer", "params"])
def test_deepspeed_applies_no_gradient_that_is_not_finite(name, tmp_path):
    folder = run(
        tmp_path, preset(name) | {"algo.entropy_coef": 1e38, "probe.every": 0}, status="diverged"
    )
    assert "gradient at step 1 is not finite" in folder.result().message


def on_a_full_card(record):
    """The budget is used up, and `record` is told where ZeRO makes its copy of the weights."""
    deepspeed_setup.import_deepspeed(torch.device("cpu"))
    from deepspeed.accelerator import get_accelerator
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

    get_accelerator().memory_reserved = lambda device_index=None: 64 * 2**30
    flatten_weights = DeepSpeedZeroOptimizer.flatten_dense_tensors_aligned

    def recorded(*arguments, **options):
        if "use_cpu_data" in options:
            record.write_text("host" if options["use_cpu_data"] else "device")
        return flatten_weights(*arguments, **options)

    DeepSpeedZeroOptimizer.flatten_dense_tensors_aligned = recorded


@pytest.mark.parametrize(("gib", "place"), [(64, "host"), _slow(65, "device")])
def test_zero_copies_the_weights_on_the_device_only_within_the_budget(gib, place, plain, tmp_path):
    settings, expected = plain()
    settings = settings | {"offload.zero_stage": 2, "budget.device_gib": gib}
    got = run(tmp_path, settings, functools.partial(on_a_full_card, tmp_path / "place"))
    assert (tmp_path / "place").read_text() == place
    assert_same_run(got, expected)


def as_slow_saver(rank, store):
    """torch's default timeout is short, and the first rank takes longer in mid-checkpoint."""
    as_rank(rank, store)
    torch.distributed.distributed_c10d.default_pg_timeout = timedelta(seconds=8)
    save = checkpoint.save

    def slowly(*arguments):
        time.sleep(0 if rank else 10)
        save(*arguments)  # it begins with a collective of DeepSpeed's
        time.sleep(0 if rank else 10)  # the next one is a gather of objects

    checkpoint.save = slowly


@pytest.mark.slow
def test_a_rank_waits_for_a_slow_one_beyond_torchs_default_timeout(tmp_path):
    changes = TWO | {"train.steps": 1, "train.checkpoint_every": 1}
    prepares = (functools.partial(as_slow_saver, rank, tmp_path / ".store") for rank in range(2))
    started = [start(tmp_path, changes, prepare) for prepare in prepares]
    assert [finish(process, 240) for _, process in started] == [0, 0]


@pytest.mark.extended
def test_ranks_listen_on_loopback_only_survive_a_reward_and_end_the_run_if_one_dies(tmp_path):
    reward = {"task.name": "arithmetic", "task.max_prompt_tokens": 256, "train.steps": 10**6}
    reward["task.rewards"] = ["tests.worker.process_rewards:kills_every_child"]
    folder, process = start(tmp_path, TWO | reward)
    try:
        wait_for(lambda: folder.curves() or not process.is_alive())
        (reaper,) = psutil.Process(process.pid).children()
        first, second = sorted(reaper.children(), key=lambda rank: rank.pid)
        listening = [
            c for p in (first, second) for c in p.net_connections() if c.status == "LISTEN"
        ]
        assert listening
        assert all(ipaddress.ip_address(c.laddr.ip).is_loopback for c in listening)
        os.kill(second.pid, signal.SIGKILL)
        assert finish(process, 60) == 1
    finally:
        process.kill()
    result = RunResult.read(tmp_path)
    assert result.status == "crashed"
    assert result.message.startswith("Rank 1: The worker was killed by SIGKILL.")


def test_a_lock_left_by_a_killed_build_does_not_hang_the_next(tmp_path):
    from filelock import FileLock
    from torch.utils.cpp_extension import _get_build_directory

    built = _get_build_directory("cpu_adam", verbose=False)
    with FileLock(f"{built}/grpo-frontier.lock"):
        open(f"{built}/lock", "w").close()
    assert run(tmp_path, preset("optimizer")).result().effective["optimizer"] == "DeepSpeedCPUAdam"


@pytest.mark.slow
def test_the_same_worker_runs_under_torchrun_as_two_machines(plain, tmp_path):
    settings, expected = plain()
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    nodes = []
    for rank in range(2):
        folder = RunFolder(tmp_path / str(rank))  # the machines share no files
        folder.write_spec(quick_spec(settings | TWO))
        where = [
            "--nnodes=2",
            f"--node-rank={rank}",
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
        ]
        command = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            *where,
            "-m",
            "grpo_frontier.worker",
            folder.spec_file,
        ]
        nodes.append(subprocess.Popen(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}))
    assert [node.wait(300) for node in nodes] == [0, 0]
    assert_same_run(RunFolder(tmp_path / "0"), expected)
