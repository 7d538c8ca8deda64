"""A key that a spec calls inert is left out of its identity, so a sweep runs only one value of it.

Each is therefore tried in real runs, with and without it.
"""

import hashlib
import itertools
from contextlib import suppress
from dataclasses import fields, is_dataclass
from unittest.mock import Mock

import pytest
import torch

from grpo_frontier.errors import BadInput
from grpo_frontier.records import RunFolder
from grpo_frontier.spec import RunSpec, flatten
from grpo_frontier.worker import build, train
from grpo_frontier.worker.engines.deepspeed_setup import deepspeed_config
from grpo_frontier.worker.measure.meters import Meters
from grpo_frontier.worker.optim import storage
from grpo_frontier.worker.runtime.run_logger import RunLogger
from grpo_frontier.worker.runtime.world import World
from grpo_frontier.worker.types import Completion
from tests import runs
from tests.models import quick_spec

# For each key, a value that would show if it had any effect.
OTHER = {
    "model.master_weights": False,
    "optimizer.rounding": "nearest",
    "train.adam_beta1": 0.5,
    "train.adam_beta2": 0.5,
    "lora.alpha": 3.0,
    "lora.targets": ["q_proj"],
    "head.k": 3,
    "head.chunk_tokens": 5,
    "entropy.k": 3,
    "algo.name": "mine",
    "algo.kl_times_ratio": False,
    "offload.name": "mine",
    "offload.pin_memory": False,
    "offload.reduce_bucket_mib": 1,
    "offload.gather_bucket_mib": 1,
    "offload.disk_dir": "scratch",
    "offload.disk_buffer_mib": 1,
    "offload.reference": True,
    "offload.resident_layers": 0,
    "cuda_graph.name": "linear",
    "cuda_graph.count": 1,
    "cuda_graph.max_requests": 3,
    "cuda_graph.max_tokens": 20,
    "cuda_graph.sizes": [3],
    "cuda_graph.mixed_prefill_count": 1,
    "rollout_is.mode": "mask",
    "probe.tokens": 2,
    "eval.every": 1,
    "eval.samples": 3,
    "eval.temperature": 0.5,
    "eval.top_p": 0.5,
    "eval.keep_best": True,
    "task.subset": "other",
    "task.split": "test",
    "task.prompt_column": "other",
    "task.answer_column": "other",
    "task.encoding": "utf-16",
    "task.delimiter": ";",
    "task.decimal_mark": "comma",
    "task.skip_bad_rows": True,
    "task.system_prompt": "Be brief.",
    "task.chat_template": "{% for m in messages %}Q: {{ m.content }}{% endfor %}",
    "task.chat_template_kwargs": {"enable_thinking": False},
    "task.prompt_template": "Q: {question}",
    "task.prompt_format": "chat",
    "task.rewards": ["exact"],
    "task.reward_weights": [1.0],
    "task.require_finished": False,
    "task.free_tokens": 2,
    "task.main_reward": "number",
    "task.join_columns": True,
    "task.distinct_prompts": True,
    "algo.max_sampling_rounds": 2,
    "rollout.window": 3,
    "rollout.max_turns": 2,
    "rollout.max_tool_tokens": 1,
    "rollout.tool_timeout": 1e-9,
    "rollout.tool_concurrency": 1,
    "sampler.memory_share": 1e-9,
}
# Inert only where any value but the default is refused.
REFUSED_TOOLS = {"task.tools": ["calculator"], "task.environment": "my.py:Mine"}
REFUSED = {"task.path", "task.eval_path", "task.dataset", "task.eval_split", *REFUSED_TOOLS}

BASE = {"train.prompts": 2, "train.updates_per_batch": 2, "rollout.max_new_tokens": 4}
SUMS = {"task.name": "arithmetic", "task.max_prompt_tokens": 64}
OWN_REWARD = {"task.rewards": ["tests.worker.engines.checksum_reward:checksum"]}
TWO_REWARDS = {"task.rewards": [*OWN_REWARD["task.rewards"], "length_penalty"]}
CONTEXTS = {
    "default": {},
    "lora": SUMS
    | {"lora.rank": 2, "algo.beta": 0.1, "head.name": "full", "entropy.name": "none"}
    | {"task.rewards": [*OWN_REWARD["task.rewards"], "number"], "probe.every": 0}
    | {"cuda_graph.name": "linear", "cuda_graph.sizes": [2, 8]},
    "reference": SUMS
    | OWN_REWARD
    | {"algo.beta": 0.1, "head.name": "chunked", "entropy.name": "topk", "entropy.k": 0}
    | {"cuda_graph.name": "exponential", "cuda_graph.mixed_prefill_count": 0},
    "disk": SUMS
    | TWO_REWARDS
    | {"offload.moments_to_disk": True, "head.name": "sparse", "entropy.name": "topk"}
    | {"cuda_graph.name": "linear", "cuda_graph.sizes": [8], "cuda_graph.mixed_prefill_count": 0}
    | {"rollout_is.level": "token", "rollout_is.threshold": 1.0},
    "graphs": {"cuda_graph.name": "exponential", "algo.beta": 0.1, "offload.reference": True},
    "layers": {"offload.stream_layers": True, "lora.rank": 2},
    "sgd": {"rollout.window": 5, "optimizer.name": "sgd", "model.dtype": "bfloat16"},
}
UNDER_DEEPSPEED = [{"train.processes": 2}, {"offload.zero_stage": 1}, {"offload.zero_stage": 3}]


def with_inert_keys_changed(context):
    spec = quick_spec(BASE | context)
    changes = {key: OTHER[key] for key in spec.inert().keys() - REFUSED if key not in context}
    if "task.reward_weights" in changes:
        changes["task.reward_weights"] = [1.0] * len(changes.get("task.rewards", spec.task.rewards))
    if "task.main_reward" in changes:
        changes["task.main_reward"] = changes.get("task.rewards", spec.task.rewards)[0]
    if spec.cuda_graph.name == "exponential" and spec.cuda_graph.mixed_prefill_count:
        changes["cuda_graph.mixed_prefill_count"] = 3  # only whether it is 0 counts
    assert spec.with_values(changes).hash() == spec.hash()
    return BASE | context | changes


def measured(folder):
    """All that a run recorded, but for memory and time."""
    result = folder.result()
    metrics = {(s, k): v for s, step in folder.curves().items() for k, v in step.items()}
    metrics |= {(0, name): value for name, value in result.summary.items()}
    steady = {key: value for key, value in metrics.items() if not is_a_cost(key[1])}
    return steady | result.effective | {"samples": folder.samples_file.read_text()}


def rewards_of_right_answers(task):
    """Random weights write none, and never stop early."""
    (prompt,) = task.prompts(0, 1)
    text = prompt.columns.get("answer", "")
    written = [Completion([1] * n, [0.0] * n, text, truncated=n == 4) for n in (1, 3, 4)]
    return task.score([prompt] * 3, written).total


def is_a_cost(name):
    return name.startswith(("time/", "memory/")) or name.endswith(("_s", "_mib"))


@pytest.fixture
def outcome(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(build.gc, "collect", lambda: None)  # most of a tiny run's time
    on_disk = Mock(wraps=storage.StreamedStorage)  # a tiny model's state fits any buffer
    monkeypatch.setattr(storage, "StreamedStorage", on_disk)
    numbers = itertools.count()

    def run(changes):
        spec, folder = quick_spec(changes), RunFolder(tmp_path / str(next(numbers)))
        folder.write_spec(spec)
        cpu = torch.device("cpu")
        one = train.Run(
            spec, World(cpu), RunLogger(folder, writes=True), Meters(cpu, lambda _: None)
        )
        one.run()
        weights = torch.cat([p.detach().float().flatten() for p in one.trainer.policy.parameters()])
        assert all(step["grad_norm"] > 0 for step in folder.curves().values())
        return measured(folder) | {
            "weights": hashlib.sha256(weights.numpy()).hexdigest(),
            "rewards": rewards_of_right_answers(one.trainer.task),
            "disk buffer": on_disk.call_args.args[3] if spec.offload.moments_to_disk else None,
        }

    return run


@pytest.mark.parametrize("name", CONTEXTS)
def test_inert_keys_change_no_weight_metric_or_effective_setting(outcome, name):
    assert outcome(with_inert_keys_changed(CONTEXTS[name])) == outcome(BASE | CONTEXTS[name])


def test_the_comparison_sees_a_key_that_changes_only_a_metric(outcome):
    context = BASE | {"entropy.name": "topk"}
    assert outcome(context | {"entropy.k": OTHER["entropy.k"]}) != outcome(context)


def test_tools_that_run_one_at_a_time_have_no_timeout_but_keep_their_turns():
    idle = quick_spec(SUMS | {"task.tools": ["calculator"], "rollout.tool_concurrency": 0}).inert()
    assert idle.keys() & {"rollout.tool_timeout", "rollout.max_turns"} == {"rollout.tool_timeout"}


def neighbours(spec):
    """Each valid spec that differs in one choice, one switch, or one number's being 0."""
    for group in (item for item in fields(spec) if is_dataclass(item.type)):
        for item in fields(group.type):
            usual = {bool: [True, False], int: [0, 2], float: [0.0, 0.5]}.get(item.type, [])
            for value in item.metadata.get("choices", usual):
                with suppress(BadInput):
                    yield spec.with_values({f"{group.name}.{item.name}": value})


def test_every_key_that_any_spec_calls_inert_is_tried():
    specs = [quick_spec(BASE | context) for context in CONTEXTS.values()]
    called = set().union(*(other.inert() for spec in specs for other in neighbours(spec)))
    tried = set().union(*(spec.inert() for spec in specs))
    assert called == tried == OTHER.keys() | REFUSED
    assert [key for key in OTHER if OTHER[key] == flatten(RunSpec().to_dict())[key]] == []
    for key in REFUSED:
        with pytest.raises(BadInput, match="would ignore"):
            quick_spec({key: REFUSED_TOOLS.get(key, "other")})


@pytest.mark.parametrize(
    "context", [*UNDER_DEEPSPEED, {"offload.zero_stage": 2, "offload.optimizer_to_cpu": True}]
)
def test_inert_keys_change_nothing_that_deepspeed_is_told_on_a_gpu(context):
    """Buckets and pinning change memory and time, which no tiny run on a CPU would show."""
    stage, gpu = context.get("offload.zero_stage", 2), torch.device("cuda")
    told = deepspeed_config(quick_spec(BASE | context), stage, gpu)
    assert deepspeed_config(quick_spec(with_inert_keys_changed(context)), stage, gpu) == told
    smaller = quick_spec(BASE | context | {"offload.reduce_bucket_mib": 1})
    assert deepspeed_config(smaller, stage, gpu) != told


@pytest.mark.slow
@pytest.mark.parametrize("context", UNDER_DEEPSPEED)
def test_inert_keys_change_no_run_under_deepspeed(tmp_path, context):
    context = context | {"train.checkpoint_every": 2}
    start = runs.run_two_ranks if "train.processes" in context else runs.run
    changes = with_inert_keys_changed(context) | {"offload.disk_dir": str(tmp_path / "scratch")}
    usual, changed = start(tmp_path / "a", BASE | context), start(tmp_path / "b", changes)
    assert measured(changed) == measured(usual)
    assert (runs.stored(changed, "weight") == runs.stored(usual, "weight")).all()
