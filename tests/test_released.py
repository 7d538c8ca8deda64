"""What has been released keeps working: names, commands, flags, keys and metrics."""

import json
import math
import re
import subprocess
import sys

import pytest
import torch
import yaml

from grpo_frontier import cli, ops, rewards
from grpo_frontier.errors import BadInput
from grpo_frontier.lab.sweep.record import SweepRecord
from grpo_frontier.records import Event, RunFolder, RunResult, append_lines, write_json
from grpo_frontier.spec import RunSpec, flatten
from tests.tensors import head_inputs, reference_logits, reference_stats, relative

DEFAULTS = {
    "model": {
        "name": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "dtype": "float32",
        "init": "pretrained",
        "trust_remote_code": False,
    },
    "lora": {"rank": 0, "alpha": 32.0, "targets": []},
    "task": {
        "name": "arithmetic",
        "path": None,
        "eval_path": None,
        "dataset": None,
        "subset": None,
        "split": "train",
        "eval_split": None,
        "prompt_column": None,
        "answer_column": None,
        "encoding": None,
        "delimiter": None,
        "decimal_mark": "auto",
        "skip_bad_rows": False,
        "eval_size": 64,
        "max_prompt_tokens": 256,
        "system_prompt": None,
        "chat_template": None,
        "prompt_format": "auto",
        "rewards": ["number"],
        "reward_weights": [],
        "require_finished": True,
        "free_tokens": 0,
    },
    "algo": {
        "name": "dapo",
        "normalize": "token",
        "ratio": "token",
        "clip_low": 0.2,
        "clip_high": 0.28,
        "scale_rewards": "group",
        "mask_truncated": False,
        "beta": 0.0,
        "kl_times_ratio": True,
        "entropy_coef": 0.0,
        "top_entropy_quantile": 1.0,
    },
    "head": {"name": "fused", "chunk_tokens": 0, "k": 256},
    "entropy": {"name": "exact", "k": 256},
    "offload": {
        "name": "none",
        "zero_stage": 0,
        "optimizer_to_cpu": False,
        "params_to_cpu": False,
        "cpu_adam": False,
        "force_ds_cpu_optimizer": False,
        "pin_memory": True,
        "reduce_bucket_mib": 64,
        "gather_bucket_mib": 64,
        "moments_to_disk": False,
        "disk_dir": None,
        "disk_buffer_mib": 16,
        "reference": False,
        "activations": False,
    },
    "cuda_graph": {
        "name": "none",
        "count": 4,
        "max_requests": 0,
        "max_tokens": 512,
        "sizes": [],
        "mixed_prefill_count": 16,
    },
    "train": {
        "steps": 20,
        "prompts": 4,
        "group_size": 8,
        "updates_per_batch": 1,
        "micro_batch_tokens": 384,
        "lr": 1e-05,
        "schedule": "constant",
        "warmup_steps": 0,
        "adam_beta1": 0.9,
        "adam_beta2": 0.999,
        "weight_decay": 0.0,
        "max_grad_norm": 1.0,
        "activation_checkpointing": False,
        "share_prefixes": True,
        "processes": 1,
        "checkpoint_every": 0,
        "save_model": True,
    },
    "rollout": {
        "max_new_tokens": 16,
        "temperature": 1.0,
        "top_p": 1.0,
        "top_k": 0,
        "stop": [],
        "max_sequences": 0,
        "keep_cache": None,
    },
    "rollout_is": {"level": "none", "mode": "truncate", "threshold": 2.0, "veto": 0.0001},
    "probe": {"every": 5, "tokens": 256},
    "budget": {"device_gib": None, "host_gib": None, "minutes": None},
    "seed": 0,
    "device": "auto",
    "output_dir": "outputs",
    "resume": None,
}
# The changelog has these, and tests/lab/config/test_defaults.py their values.
NEW_DEFAULTS = {
    "train.lr",
    "rollout.max_new_tokens",
    "task.max_prompt_tokens",
    "task.require_finished",
}
OPTIONS = {
    "algo=dapo": {},
    "algo=dr_grpo": {
        "algo.name": "dr_grpo",
        "algo.normalize": "constant",
        "algo.clip_high": 0.2,
        "algo.scale_rewards": "none",
    },
    "algo=grpo": {"algo.name": "grpo", "algo.normalize": "sequence", "algo.clip_high": 0.2},
    "algo=gspo": {
        "algo.name": "gspo",
        "algo.normalize": "sequence",
        "algo.ratio": "sequence",
        "algo.clip_low": 0.0003,
        "algo.clip_high": 0.0004,
    },
    "cuda_graph=exponential": {"cuda_graph.name": "exponential"},
    "cuda_graph=linear": {"cuda_graph.name": "linear"},
    "cuda_graph=none": {},
    "entropy=exact": {},
    "entropy=none": {"entropy.name": "none"},
    "entropy=topk": {"entropy.name": "topk"},
    "entropy=topk_tail": {"entropy.name": "topk_tail"},
    "head=chunked": {"head.name": "chunked"},
    "head=full": {"head.name": "full"},
    "head=fused": {},
    "head=sparse": {"head.name": "sparse"},
    "lora=none": {},
    "lora=r16": {"lora.rank": 16},
    "model=qwen3_0_6b": {"model.name": "Qwen/Qwen3-0.6B"},
    "model=smollm2_135m": {},
    "model=smollm2_360m": {"model.name": "HuggingFaceTB/SmolLM2-360M-Instruct"},
    "model=tiny": {"model.name": "tiny", "model.init": "random"},
    "offload=disk": {"offload.name": "disk", "offload.moments_to_disk": True},
    "offload=none": {},
    "offload=optimizer": {
        "offload.name": "optimizer",
        "offload.zero_stage": 2,
        "offload.optimizer_to_cpu": True,
        "offload.cpu_adam": True,
        "offload.force_ds_cpu_optimizer": True,
    },
    "offload=optimizer_torch": {
        "offload.name": "optimizer_torch",
        "offload.zero_stage": 2,
        "offload.optimizer_to_cpu": True,
    },
    "offload=params": {
        "offload.name": "params",
        "offload.zero_stage": 3,
        "offload.optimizer_to_cpu": True,
        "offload.params_to_cpu": True,
        "offload.cpu_adam": True,
        "offload.force_ds_cpu_optimizer": True,
    },
    "preset=lean": {
        "head.chunk_tokens": 128,
        "offload.name": "disk",
        "offload.moments_to_disk": True,
        "train.micro_batch_tokens": 256,
        "train.activation_checkpointing": True,
    },
    "preset=none": {},
    "task=arithmetic": {},
    "task=file": {
        "task.name": "file",
        "task.max_prompt_tokens": 512,
        "task.require_finished": False,
    },
    "task=gsm8k": {
        "task.name": "gsm8k",
        "task.max_prompt_tokens": 512,
        "task.require_finished": False,
        "rollout.max_new_tokens": 256,
    },
    "task=synthetic": {"task.name": "synthetic", "task.eval_size": 0},
}
SWEEPER = {
    "name": None,
    "params": {},
    "sampler": "grid",
    "sampler_seed": 0,
    "n_trials": None,
    "minimize": [],
    "maximize": [],
    "constraints": [],
    "seeds": [],
    "prune": None,
    "headroom": 0.03,
    "parallel": 1,
    "storage": None,
}
SWEEPS = ["cuda_graph", "entropy", "fit", "frontier", "offload", "reward"]
FLAGS = {
    "run": "-cn --config-name -cd --config-dir -m --multirun -c --cfg",
    "preview": "-cn --config-name -cd --config-dir",
    "report": "--to --output-dir --memory-noise --time-noise",
    "ui": "--output-dir --port",
    "sync": "--output-dir",
    "gate": "--memory --time --error --reward",
}

# Of a run on a CPU that turns everything on.
BY_STEP_AND_IN_SUMMARY = """
    memory/peak_mib memory/host_peak_mib memory/rollout_peak_mib memory/reference_peak_mib
    memory/update_peak_mib memory/optimizer_peak_mib time/step_s gradient/error entropy/error_mean
    entropy/error_p50 entropy/error_p95 entropy/error_p99 entropy/error_max entropy/bias
    entropy/kept_mass entropy/mask_mismatch update/largest_micro_batch rollout/tokens_per_s
    rollout/padding_share cuda_graph/planned cuda_graph/captured cuda_graph/eager_fallbacks
"""
IN_SUMMARY = "memory/load_peak_mib memory/save_peak_mib reward/eval_before reward/eval_after"
BY_STEP = """
    time/rollout_s time/reference_s time/update_s time/optimizer_s reward/mean reward/std
    reward/by_function/random reward/missing_share reward/flat_group_share completion/length_mean
    completion/length_min completion/length_max completion/truncated_share entropy/mean kl loss
    grad_norm lr update/clipped_share update/skipped_share rollout/kept_mass cuda_graph/steps/d8
    cuda_graph/steps/t128_p4 rollout_is/mean rollout_is/std rollout_is/min rollout_is/max
    rollout_is/p25 rollout_is/p50 rollout_is/p75 rollout_is/p95 rollout_is/p99
    rollout_is/above_share rollout_is/below_share rollout_is/veto_share rollout_is/ess
    rollout_is/kl rollout_is/k3 rollout_is/chi2
"""
EFFECTIVE = """
    device memory.measure model.parameters model.trained_parameters train.processes
    train.share_prefixes entropy.name offload.activations head.chunk_tokens head.kernel reference
    task.eval_rows task.data_hash rollout.end_ids engine offload.moments_to_disk rollout.sampler
    rollout.max_sequences rollout.keep_cache cuda_graph.planned cuda_graph.captured
"""
EVERYTHING_ON = {
    "model.name": "tiny",
    "device": "cpu",
    "task.name": "synthetic",
    "task.max_prompt_tokens": 8,
    "task.eval_size": 2,
    "train.steps": 2,
    "train.group_size": 2,
    "train.checkpoint_every": 2,
    "rollout.max_new_tokens": 4,
    "probe.every": 1,
    "entropy.name": "topk",
    "algo.beta": 0.1,
    "algo.top_entropy_quantile": 0.5,
    "cuda_graph.name": "linear",
    "cuda_graph.max_tokens": 128,
    "cuda_graph.mixed_prefill_count": 4,
}


@pytest.fixture
def settings(capsys):
    """What `run --cfg` prints, by dotted key."""

    def printed(*words, part="job"):
        assert cli.main(["run", "--cfg", part, *words]) == 0
        return flatten(yaml.safe_load(capsys.readouterr().out))

    return printed


def test_keys_keep_their_defaults(settings):
    assert flatten(DEFAULTS).items() <= settings().items()
    assert flatten(DEFAULTS).items() <= flatten(RunSpec().to_dict()).items()
    assert flatten(SWEEPER, "hydra.sweeper.").items() <= settings(part="hydra").items()


def test_each_groups_options_set_what_they_set(settings):
    for option, changes in OPTIONS.items():
        wanted = {k: v for k, v in (flatten(DEFAULTS) | changes).items() if k not in NEW_DEFAULTS}
        assert wanted.items() <= settings(option).items(), option


def test_the_shipped_sweeps_keep_their_names(settings):
    for name in SWEEPS:
        sweeper = settings("-cn", name, part="hydra")
        assert sweeper["hydra.sweeper.minimize"] or sweeper["hydra.sweeper.maximize"], name


@pytest.mark.parametrize("command", FLAGS)
def test_commands_keep_their_flags(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help"])
    options = capsys.readouterr().out.partition("options:")[2].partition("examples:")[0]
    offered = set(re.findall(r"(?<![\w-])--?[a-z-]+", options))
    assert {"-h", "--help", "--version", *FLAGS[command].split()} <= offered


def test_a_spec_is_built_changed_named_and_refused():
    spec = RunSpec.from_dict(DEFAULTS).with_values({"seed": 3, "entropy.name": "topk"})
    assert (spec.seed, spec.entropy.name, spec.active()["entropy.k"]) == (3, "topk", 256)
    assert spec.hash() == "5aa6d718f985"  # stored sweeps find their runs by it
    with pytest.raises(BadInput, match=r"train\.steps") as refusal:
        spec.with_values({"train.steps": 0})
    assert isinstance(refusal.value, ValueError)


def test_the_worker_leaves_the_same_files_fields_and_metrics(tmp_path):
    folder = RunFolder(tmp_path)
    folder.write_spec(RunSpec().with_values(EVERYTHING_ON))
    subprocess.run([sys.executable, "-m", "grpo_frontier.worker", folder.spec_file], check=True)

    files = "spec.json events.jsonl samples.jsonl result.json model/config.json checkpoints/step-2"
    assert [name for name in files.split() if not (tmp_path / name).exists()] == []
    result = RunResult.read(tmp_path)
    assert result == RunResult.read(folder.result_file) == folder.result() == folder.conclude()
    assert (result.status, result.steps, result.format) == ("ok", 2, 1)
    assert (result.phase, result.message, result.bad_input) == (None, None, False)
    assert result.spec == folder.read_spec().to_dict()
    assert result.notices
    assert {"device", "cpu", "cores"} <= result.hardware.keys()
    assert {"grpo-frontier", "python", "torch", "transformers"} <= result.versions.keys()
    assert set(EFFECTIVE.split()) - result.effective.keys() == set()
    assert set((BY_STEP_AND_IN_SUMMARY + IN_SUMMARY).split()) - result.summary.keys() == set()
    assert set((BY_STEP_AND_IN_SUMMARY + BY_STEP).split()) - folder.curves()[2].keys() == set()

    events, _ = folder.read_events()
    kinds = "start setup phase peaks step summary notice checkpoint end"
    assert set(kinds.split()) <= {event.kind for event in events}
    phases = "load rollout reference probe update optimizer save"
    assert set(phases.split()) <= {event.info.get("phase") for event in events}
    sample = json.loads(folder.samples_file.read_text().splitlines()[0])
    assert {"step", "split", "prompt", "completion", "reward", "truncated"} <= sample.keys()


def test_records_are_written_and_read_from_python(tmp_path):
    from grpo_frontier.records import FORMAT, OVER_THE_RUN

    folder = RunFolder(tmp_path)
    folder.write_spec(RunSpec())
    folder.emit("step", 1, {"reward/mean": 0.5})
    append_lines(folder.events_file, [vars(Event("end", info={"status": "ok"}))])
    events, offset = folder.read_events(offset=0)
    assert (events[0].step, events[0].metrics) == (1, {"reward/mean": 0.5})
    assert (offset, folder.result().status) == (folder.events_file.stat().st_size, "ok")
    write_json(folder.result_file, {"status": "oom", "spec": {}, "format": FORMAT})
    assert RunResult.read(tmp_path).status == "oom"
    assert (folder.log_file.name, folder.model_dir.name) == ("worker.log", "model")
    assert OVER_THE_RUN["cuda_graph/replays"]([2, 3]) == 5


def test_a_sweeps_record_keeps_its_fields(pytestconfig):
    (folder,) = (pytestconfig.rootpath / "tests/stored/format-1/sweeps").iterdir()
    record, stored = SweepRecord.read(folder), json.loads((folder / "sweep.json").read_text())
    trials = stored.pop("trials")
    assert {name: getattr(record, name) for name in stored} == stored
    for trial, was in zip(record.trials, trials, strict=True):
        assert {name: getattr(trial, name) for name in was} == was
        assert (trial.feasible, trial.pruned) == (True, False)


def test_ops_keep_their_arguments():
    hidden, weight, bias, targets = head_inputs()
    logits = {"bias": bias, "logit_scale": 0.5, "softcap": 9.0, "temperature": 0.7}
    options = {"head": "fused", "entropy": "exact", "k": 8, "head_k": 8, "chunk_tokens": 5}
    expected = reference_stats(reference_logits(hidden, weight, **logits), targets)
    inputs = {"hidden": hidden, "weight": weight, "targets": targets, **logits, **options}

    stats = ops.token_stats(**inputs)
    assert isinstance(stats, ops.TokenStats)
    assert max(map(relative, (stats.logp, stats.entropy), expected)) < 1e-5
    assert {"entropy_low", "entropy_high"} <= set(dir(stats))

    token_loss: ops.TokenLoss = lambda logp, entropy, rows: logp  # noqa: E731
    total = torch.zeros_like(weight)
    ops.head_loss(**inputs, token_loss=token_loss, weight_grad=total)[0].backward()
    assert relative(total, torch.autograd.grad(expected[0].sum(), weight)[0]) < 1e-5

    values = torch.arange(10.0)
    assert ops.quantiles(values=values, qs=[0.5], mask=values < 5).tolist() == [2]


def test_the_modules_of_ops_keep_what_another_trainer_would_use():
    from grpo_frontier.ops.advantages import flat_groups, group_advantages
    from grpo_frontier.ops.entropy import Estimator
    from grpo_frontier.ops.heads import logit_stats
    from grpo_frontier.ops.link import Link
    from grpo_frontier.ops.mismatch import mismatch
    from grpo_frontier.ops.objective import Objective, k3, token_weights

    scores, zeros, two = torch.tensor([[0.0, 1.0]]), torch.zeros(2), torch.tensor([2])
    assert group_advantages(scores, "none").tolist() == [[-0.5, 0.5]]
    assert flat_groups(scores).tolist() == [False]
    stats = logit_stats(zeros[None], two - 1, link=Link(), estimator=Estimator("exact", 0, 2))
    assert stats.entropy.item() == pytest.approx(math.log(2))
    assert mismatch(zeros, zeros, two).figures["mean"] == 1
    assert token_weights(two, two > 0, "token", 9).tolist() == [0.5, 0.5]
    assert Objective(scores[0], zeros)(zeros, None, torch.arange(2)).tolist() == [0, -1]
    assert k3(zeros).tolist() == [0, 0]


def test_rewards_keep_trls_keywords():
    given = {"completions": ["#### 4", "#### 5"], "answer": ["4", "4"], "prompts": ["?", "?"]}
    assert [judge(**given) for judge in (rewards.number, rewards.exact, rewards.math)] == [
        [1, 0]
    ] * 3
    assert rewards.r1_format(completions=["<think>a</think><answer>4</answer>", "4"]) == [1, 0]
    lengths = {"completion_ids": [[1], [1] * 4], "max_new_tokens": 4, "free_tokens": 2}
    assert rewards.length_penalty(**lengths) == [0, -1]
