"""The steps of TRL or of Unsloth for `step.py`, in a process of their own."""

import importlib
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

if __name__ == "__main__" and json.loads(sys.argv[2])["kind"] == "unsloth":
    os.environ |= {"UNSLOTH_FORCE_CPU": "1", "UNSLOTH_DISABLE_STATISTICS": "1"}
    os.environ |= {"USE_HUB_KERNELS": "NO", "HF_HUB_OFFLINE": "1"}
    os.environ["UNSLOTH_COMPILE_LOCATION"] = str(Path(sys.prefix, "unsloth_compiled_cache"))
    importlib.import_module("unsloth")  # it patches transformers and TRL, so it comes first

import torch
from transformers import AutoTokenizer, TrainerCallback

from benchmarks.harness import report
from benchmarks.trl_peer import trl_adapter, trl_config, trl_model, unsloth_model
from grpo_frontier.spec import RunSpec
from grpo_frontier.spec.defaults import resolve
from grpo_frontier.worker.measure.meters import clock
from grpo_frontier.worker.runtime.machine import MIB, resident_peak_mib
from grpo_frontier.worker.runtime.world import World, join_world
from grpo_frontier.worker.tasks import load_task
from grpo_frontier.worker.types import Completion


def run_trl(spec: RunSpec, job: dict[str, Any]) -> None:
    try:
        from datasets import Dataset
        from trl import GRPOTrainer
    except ImportError as error:
        return report(problem=f"missing: {error.name}")
    device, tokenizer = join_world(spec).device, AutoTokenizer.from_pretrained(spec.model.name)
    spec = resolve(spec, World(device).card)
    task = load_task(spec, tokenizer)
    asked = task.prompts(0, spec.train.steps * spec.train.prompts)
    record: dict[str, list[float]] = {"seconds": [], "rewards": [], "lengths": [], "rollouts": []}
    starts: list[float] = []

    def reward(completions: Any, completion_ids: Any, index: list[int], **_: Any) -> Any:
        record["rollouts"].append(clock(device) - starts[-1])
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
            starts.append(clock(device))

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            record["seconds"].append(clock(device) - starts[-1])

    rows = [{"prompt": prompt.content, "index": i} for i, prompt in enumerate(asked)]
    is_unsloth = job["kind"] == "unsloth"
    with tempfile.TemporaryDirectory() as folder:
        GRPOTrainer(
            unsloth_model(spec, job["checkpointing"]) if is_unsloth else trl_model(spec),
            reward,
            trl_config(
                spec, folder, job["micro_batch"], job["checkpointing"], device.type == "cpu"
            ),
            Dataset.from_list(rows),
            processing_class=tokenizer,
            callbacks=[Stopwatch()],
            peft_config=None if is_unsloth else trl_adapter(spec),
        ).train()
    mib = torch.cuda.max_memory_reserved() / MIB if device.type == "cuda" else resident_peak_mib()
    return report(**record, mib=mib)


if __name__ == "__main__":
    job = json.loads(sys.argv[2])
    run_trl(RunSpec.from_dict(job["spec"]), job)
