"""The measurements of `step.py` that need a process of their own."""

import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, TrainerCallback

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.harness import report
from benchmarks.trl_peer import trl_adapter, trl_config, trl_model
from grpo_frontier.records import RunFolder
from grpo_frontier.spec import RunSpec
from grpo_frontier.spec.defaults import resolve
from grpo_frontier.worker.build import assemble
from grpo_frontier.worker.measure.meters import clock
from grpo_frontier.worker.model.source import open_source
from grpo_frontier.worker.runtime.machine import MIB, resident_peak_mib
from grpo_frontier.worker.runtime.run_logger import RunLogger
from grpo_frontier.worker.runtime.world import World, join_world
from grpo_frontier.worker.tasks import load_task
from grpo_frontier.worker.types import Completion


def run_trl(spec: RunSpec, job: dict[str, Any]) -> None:
    try:
        from datasets import Dataset
        from trl import GRPOTrainer
    except ImportError as error:
        return report(problem=f"missing: {error.name}")
    device, tokenizer = join_world(spec).device, open_source(spec.model).tokenizer
    spec = resolve(spec, World(device).card)
    task = load_task(spec, tokenizer)
    asked = task.prompts(0, spec.train.steps * spec.train.prompts)
    record: dict[str, list[float]] = {"seconds": [], "rewards": [], "lengths": []}

    def reward(completions: Any, completion_ids: Any, index: list[int], **_: Any) -> Any:
        texts = [c if isinstance(c, str) else c[0]["content"] for c in completions]
        ended = [
            Completion(ids, [], text, truncated=ids[-1] != tokenizer.eos_token_id)
            for ids, text in zip(completion_ids, texts, strict=True)
        ]
        rewards: Any = task.score([asked[i] for i in index], ended).total
        record["rewards"].append(statistics.fmean(rewards))
        record["lengths"].append(statistics.fmean(map(len, completion_ids)))
        return rewards

    class Stopwatch(TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            self.start = clock(device)

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            record["seconds"].append(clock(device) - self.start)

    rows = [{"prompt": prompt.content, "index": i} for i, prompt in enumerate(asked)]
    with tempfile.TemporaryDirectory() as folder:
        GRPOTrainer(
            trl_model(spec),
            reward,
            trl_config(
                spec, folder, job["micro_batch"], job["checkpointing"], device.type == "cpu"
            ),
            Dataset.from_list(rows),
            processing_class=tokenizer,
            callbacks=[Stopwatch()],
            peft_config=trl_adapter(spec),
        ).train()
    mib = torch.cuda.max_memory_reserved() / MIB if device.type == "cuda" else resident_peak_mib()
    return report(**record, mib=mib)


def run_sampling(spec: RunSpec, scratch: str) -> None:
    """Completion tokens per second from the untrained model, batch by batch in turn."""
    world, folder = join_world(spec), RunFolder(Path(scratch))
    folder.write_spec(spec)
    trainer = assemble(spec, world, RunLogger(folder, writes=True))
    policy, task, collector = trainer.policy, trainer.task, trainer.collector
    tokenizer, size = trainer.source.tokenizer, spec.train.group_size
    plain = AutoModelForCausalLM.from_pretrained(spec.model.name, dtype=policy.model.dtype)
    plain.to(world.device)
    speeds: dict[str, list[float]] = {"ours": [], "generate": []}
    for step in range(1, spec.train.steps + 1):
        prompts = task.prompts((step - 1) * spec.train.prompts, spec.train.prompts)
        speeds["ours"].append(
            collector.collect(prompts, size, str(step))[1]["rollout/tokens_per_s"]
        )

        rows = {"input_ids": [prompt.ids for prompt in prompts for _ in range(size)]}
        inputs = tokenizer.pad(rows, padding_side="left", return_tensors="pt").to(world.device)
        start = clock(world.device)
        settings = {"do_sample": True, "top_k": 0, "temperature": spec.rollout.temperature}
        output = plain.generate(**inputs, **settings, max_new_tokens=spec.rollout.max_new_tokens)
        seconds = clock(world.device) - start
        ends = output[:, inputs["input_ids"].shape[1] :] == tokenizer.eos_token_id
        speeds["generate"].append(int((ends.cumsum(1) - ends.int() == 0).sum()) / seconds)
    report(**{name: statistics.median(values) for name, values in speeds.items()})


if __name__ == "__main__":
    job = json.loads(sys.argv[2])
    spec = RunSpec.from_dict(job["spec"])
    with tempfile.TemporaryDirectory() as scratch:
        run_trl(spec, job) if job["kind"] == "trl" else run_sampling(spec, scratch)
