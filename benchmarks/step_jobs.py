"""Sampling alone and the floor for `step.py`, each in a process of its own."""

import json
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from transformers import AutoModelForCausalLM

from benchmarks.floor import floors
from benchmarks.harness import report
from grpo_frontier.records import RunFolder
from grpo_frontier.spec import RunSpec
from grpo_frontier.spec.defaults import resolve
from grpo_frontier.worker.build import assemble
from grpo_frontier.worker.measure.meters import clock
from grpo_frontier.worker.runtime.run_logger import RunLogger
from grpo_frontier.worker.runtime.world import join_world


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
    if job["kind"] == "floor":
        report(**floors(resolve(spec, None), job["length"]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            run_sampling(spec, scratch)
