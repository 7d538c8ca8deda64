"""Programs that follow the released manual keep working. Only what that manual shows is here."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

from grpo_frontier.lab.sweep.record import SweepRecord
from grpo_frontier.ops import head_loss, quantiles
from grpo_frontier.ops.matmul import use_onednn
from grpo_frontier.records import RunFolder, RunResult
from grpo_frontier.spec import RunSpec, flatten
from tests.lab.harness import Lab
from tests.tensors import head_inputs, reference_logits, reference_stats, relative

# The release wrote this sweep, so its files hold every key and field that the manual lists.
RELEASED_SWEEP = Path(__file__).parent / "stored/format-2-grid/outputs/sweeps/grid-23880da1"
RELEASED_SPEC = RELEASED_SWEEP / "000-head-fused-ec20754c2b5f/spec.json"

MOST_METRICS_ON = """
    model=tiny device=cpu task=synthetic task.max_prompt_tokens=8 task.eval_size=2 train.steps=2
    train.group_size=2 train.checkpoint_every=2 rollout.max_new_tokens=4 probe.every=1 entropy=topk
    algo.beta=0.1 algo.top_entropy_quantile=0.5 cuda_graph=linear cuda_graph.max_tokens=128
    cuda_graph.mixed_prefill_count=4 eval.keep_best=true
"""
IN_SUMMARY = """
    memory/peak_mib memory/host_peak_mib memory/load_peak_mib memory/rollout_peak_mib
    memory/reference_peak_mib memory/update_peak_mib memory/optimizer_peak_mib memory/save_peak_mib
    memory/state_bytes_per_parameter time/step_s gradient/error entropy/error_mean
    entropy/error_p50 entropy/error_p95 entropy/error_p99 entropy/error_max entropy/bias
    entropy/kept_mass entropy/mask_mismatch reward/eval_before reward/eval_after reward/area
    eval/reward eval/reward_se eval/prompts eval/best_reward eval/best_step
    update/largest_micro_batch rollout/tokens_per_s rollout/padding_share cuda_graph/planned
    cuda_graph/captured cuda_graph/eager_fallbacks
"""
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


def missing(names, found):
    return [name for name in names.split() if name not in found]


def lines_of(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path, scripted=True, mirrors=False)


@pytest.fixture
def settings(lab):
    def printed(*words, part="job"):
        done = lab.run("--cfg", part, "--json", *words)
        assert done.code == 0, done.err
        return flatten(json.loads(done.out))

    return printed


def test_a_script_trains_reads_the_run_folder_and_gates_it(tmp_path):
    lab = Lab(tmp_path, scripted=False, forked=True, mirrors=False)
    printed = json.loads(lab.run("--json", *MOST_METRICS_ON.split()).out)
    result = RunResult.read(printed["folder"])
    run = result.folder
    assert (result.format, result.status, result.steps) == (1, "ok", 2)
    assert (result.phase, result.message, result.bad_input) == (None, None, False)
    assert missing(IN_SUMMARY, result.summary) == []
    effective = "memory.measure head.kernel rollout.cache_tokens cuda_graph.planned"
    assert missing(effective, result.effective) == []
    assert (result.hardware["device"], result.versions["torch"]) == ("cpu", torch.__version__)

    assert printed["summary"] == result.summary
    assert missing(BY_STEP, RunFolder(str(run)).curves()[2]) == []
    rewards = {step: m["eval/reward"] for step, m in RunFolder(run).evaluations().items()}
    assert list(rewards) == [0, 2]
    assert result.summary["eval/best_reward"] == max(rewards.values())

    files = {path.relative_to(run).as_posix() for path in run.rglob("*")}
    assert missing("model/config.json best_model/evaluation.json checkpoints/step-2", files) == []
    assert json.loads((run / "spec.json").read_text()) == {"format": 1, **result.spec}
    label = json.loads((run / "run.json").read_text())
    assert missing("format name overrides id identity inputs sweep trial tuning", label) == []
    sample, *_ = lines_of(run / "samples.jsonl")
    assert missing("step split prompt completion reward truncated", sample) == []
    events = lines_of(run / "events.jsonl")
    kinds = "start setup phase peaks step eval summary notice checkpoint end"
    assert missing(kinds, [event["kind"] for event in events]) == []
    assert missing("time step metrics info", events[0]) == []
    assert result.notices == [e["info"]["message"] for e in events if e["kind"] == "notice"]

    shutil.copy(run / "result.json", tmp_path / "baseline.json")
    gate = json.loads(lab.call("gate", "baseline.json", run, "--error", "inf", "--json").out)
    checks = {check["metric"]: check for check in gate["checks"]}
    assert (gate["passed"], gate["status"]) == (True, "ok")
    peak, check = result.summary["memory/peak_mib"], checks["memory/peak_mib"]
    assert [check[name] for name in ("baseline", "run", "limit", "verdict")] == pytest.approx(
        [peak, peak, 1.1 * peak, "ok"]
    )
    assert "--error" in checks["gradient/error"]["why_skipped"]


def test_every_key_takes_the_value_that_it_had(settings):
    released = flatten(json.loads(RELEASED_SPEC.read_text()))
    del released["format"]
    words = [f"{key}={json.dumps(value)}" for key, value in released.items()]
    assert released.items() <= settings(*words).items()


def test_what_an_absent_key_means_is_the_released_default():
    """Stored runs and sweeps are named by how they differ from these values."""
    defaults = flatten(RunSpec().to_dict()) | {"format": 1}
    released = flatten(json.loads(RELEASED_SPEC.read_text()))
    assert {key for key, value in released.items() if defaults[key] != value} == {
        *("model.name", "model.init", "task.eval_size"),  # what that run was given
        *("train.steps", "train.prompts", "train.save_model"),
    }


@pytest.mark.parametrize(
    ("options", "values"),
    [
        (
            "model=smollm2_360m algo=grpo head=full entropy=none offload=host task=gsm8k",
            "algo.normalize=sequence algo.clip_high=0.2 offload.moments_to_host=true",
        ),
        (
            "model=qwen3_0_6b algo=dr_grpo head=chunked offload=optimizer task=digits",
            "algo.normalize=constant algo.scale_rewards=none offload.zero_stage=2 "
            "offload.cpu_adam=true",
        ),
        (
            "model=qwen3_4b algo=gspo head=sparse offload=optimizer_torch task=calculator",
            "algo.ratio=sequence algo.clip_low=0.0003 algo.clip_high=0.0004 "
            "offload.optimizer_to_cpu=true offload.cpu_adam=false",
        ),
        (
            "model=qwen3_8b lora=r16 entropy=topk_tail offload=params cuda_graph=exponential",
            "lora.rank=16 offload.zero_stage=3 offload.params_to_cpu=true",
        ),
        (
            "preset=lean optimizer=adamw_8bit sampler=vllm task=file",
            "offload.moments_to_disk=true train.activation_checkpointing=true "
            "train.micro_batch_tokens=256 head.chunk_tokens=128",
        ),
        (
            "preset=[gpu,minimal] task=environment",
            "optimizer.name=sgd optimizer.in_backward=true model.master_weights=false "
            "cuda_graph.name=linear",
        ),
    ],
)
def test_options_set_what_the_manual_says(settings, options, values):
    found = {f"{key}={value}".lower() for key, value in settings(*options.split()).items()}
    assert missing(values, found) == []


def test_the_shipped_sweeps_keep_their_names_and_the_sweeper_its_keys(lab, settings):
    offered = lab.call("-sc", "query=bash", COMP_LINE="grpo-frontier run -cn ").out.split()
    assert missing("fit entropy offload cuda_graph reward accuracy state frontier", offered) == []
    sweeper = settings("-cn", "accuracy", "+hydra.sweeper.params={seed:0}", part="hydra")
    found = {key.split(".")[2] for key in sweeper if key.startswith("hydra.sweeper.")}
    keys = """params compare sampler sampler_seed n_trials minimize maximize constraints seeds tune
        tune_runs prune headroom skip_predicted name parallel storage"""
    assert missing(keys, found) == []


def test_a_script_reads_every_field_of_a_sweep():
    stored = json.loads((RELEASED_SWEEP / "sweep.json").read_text())
    record = asdict(SweepRecord.read(str(RELEASED_SWEEP)))
    for trial, was in zip(record["trials"], stored.pop("trials"), strict=True):
        assert was.items() <= trial.items()
    assert stored.items() <= record.items()


def test_a_script_asks_predict_for_exact_changes_or_for_all(lab):
    exact, every = (
        json.loads(lab.call("predict", "budget.host_gib=2", flag, "--json").out)
        for flag in ("--exact", "--all")
    )
    fields = "predicted summary phase parts parts_by_phase host_by_phase gpu not_modelled effective"
    assert missing(f"{fields} notices", exact) == []
    assert (exact["fits"], exact["over"]) == (False, ["memory/host_peak_mib"])
    assert exact["limits"] == {"memory/host_peak_mib": 2048}
    assert [change["lossy"] for change in exact["changes"]] == [False]
    assert sum(change["lossy"] for change in every["changes"]) > 1
    assert all(change["summary"]["memory/host_peak_mib"] <= 2048 for change in every["changes"])


def test_another_trainer_calls_ops_by_the_manuals_keywords():
    use_onednn()
    hidden, weight, bias, targets = head_inputs()
    logp, _ = reference_stats(reference_logits(hidden, weight, bias), targets)
    summed = torch.zeros_like(weight)
    loss, _ = head_loss(
        hidden=hidden,
        weight=weight,
        targets=targets,
        token_loss=lambda logp, entropy, rows: logp,
        bias=bias,
        sync_free=True,
        weight_grad=summed,
    )
    loss.backward()
    assert relative(summed, torch.autograd.grad(logp.sum(), weight)[0]) < 1e-5

    values = torch.arange(10.0)
    assert quantiles(values=values, qs=[0.5], mask=values < 5).tolist() == [2]
