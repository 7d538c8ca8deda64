"""What long completions cost in memory and time, and how close `predict` is on them.

python -m benchmarks.length update    a split update beside activation checkpointing
python -m benchmarks.length cache     a third of the KV cache beside the whole
python -m benchmarks.length whole     a real step on 32,000 tokens, with two layers
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.harness import be_the_worker, measure, print_table
from grpo_frontier.records import RunFolder
from grpo_frontier.spec import RunSpec

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = 64
COMMON = {
    "model.name": MODEL,
    "device": "cpu",
    "task.name": "synthetic",
    "task.max_prompt_tokens": PROMPT,
    "task.eval_size": 0,
    "train.steps": 1,
    "train.prompts": 1,
    "train.group_size": 2,
    "train.save_model": False,
    "probe.every": 0,
}
SPLIT = {"train.micro_batch_tokens": 512, "offload.activations": True}
CHECKPOINTING = {"train.micro_batch_tokens": 8192, "train.activation_checkpointing": True}
UPDATE_PEAK, PEAK = "memory/update_peak_mib", "memory/peak_mib"


def one_long_completion() -> None:
    """Nothing is sampled. A short completion goes first, so the long one finds gradients there."""
    from grpo_frontier.worker.rollout.samplers.native.sampler import NativeSampler
    from grpo_frontier.worker.types import Completion

    def generate(self: Any, requests: Any) -> list[Completion]:
        long = [10 + token % 200 for token in range(requests[0].max_new_tokens)]
        return [Completion(ids, [0.0] * len(ids), "", False) for ids in ([9] * PROMPT * 2, long)]

    NativeSampler.generate = generate


def lengths_of_a_quarter(limit: int) -> None:
    """Completions end at lengths that are exponential, as if each token could be the last."""
    from grpo_frontier.worker.rollout.samplers.requests import RequestState

    def done(state: Any) -> bool:
        drawn = random.Random(state.request.seed).expovariate(4 / limit)
        return len(state.ids) >= min(limit, max(1, drawn))

    RequestState.done = property(done)


def job(values: dict[str, Any], lengths: str) -> None:
    spec = RunSpec().with_values(values)
    if lengths == "one":
        one_long_completion()
    elif lengths == "quarter":
        lengths_of_a_quarter(spec.rollout.max_new_tokens)
    be_the_worker(spec, values["output_dir"])


def run(values: dict[str, Any], lengths: str = "full") -> dict[str, Any]:
    """The first step's metrics."""
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        given = COMMON | values | {"output_dir": str(Path(scratch).absolute())}
        started = measure(__file__, {"values": given, "lengths": lengths})
        if not (curves := RunFolder(scratch).curves()):
            raise SystemExit(started.get("problem") or RunFolder(scratch).result().message)
        return curves[1]


def predicted(values: dict[str, Any], metric: str, measured: float) -> str:
    from grpo_frontier.lab.predict.client import Predictor

    with Predictor() as predict:
        mib = predict(RunSpec().with_values(COMMON | values)).summary[metric]
    return f"{mib:,.0f} ({mib / measured - 1:+.1%})"


def update(tokens: list[int]) -> None:
    rows, peaks = [], {}
    for count in tokens:
        for name, values in (("checkpointing", CHECKPOINTING), ("split", SPLIT)):
            values = values | {"rollout.max_new_tokens": count - PROMPT}
            found = run(values, "one")
            peaks.setdefault(name, []).append(peak := found[UPDATE_PEAK])
            figures = f"{peak:,.0f}", predicted(values, UPDATE_PEAK, peak)
            rows.append([f"{count:,}", name, *figures, f"{found['time/update_s']:.1f}"])
    print_table(["tokens", "update", "peak MiB", "predicted", "seconds"], rows)
    for name, (first, *_, last) in peaks.items():
        print(f"{name}: {1024 * (last - first) / (tokens[-1] - tokens[0]):.1f} KiB a token")


def cache(limit: int, rounds: int) -> None:
    """No sequence has a gradient, and LoRA leaves no room for copies of the weights."""
    values = {"rollout.max_new_tokens": limit, "train.prompts": 4, "train.group_size": 8}
    values |= {"lora.rank": 16, "algo.mask_truncated": True}
    third = {"rollout.cache_tokens": (32 * (limit - 1) + 4 * PROMPT) // 3}
    rows, ratios = [], []
    for seed in range(rounds):
        whole = run(values | {"seed": seed}, "quarter")
        small = run(values | third | {"seed": seed}, "quarter")
        speeds = [found["rollout/tokens_per_s"] for found in (whole, small)]
        peaks = [found["memory/rollout_peak_mib"] for found in (whole, small)]
        ratios.append(speeds[1] / speeds[0])
        counts = small["completion/length_mean"], small["rollout/recomputed_tokens"]
        rows.append([f"{x:,.0f}" for x in (seed, *counts, *speeds, *peaks)])
    header = [
        "seed",
        "mean length",
        "recomputed",
        "whole, tokens/s",
        "third",
        "whole, MiB",
        "third",
    ]
    print_table(header, rows)
    print(f"A third of the cache keeps {statistics.median(ratios):.2f} of the tokens a second.")


def whole(tokens: int) -> None:
    from transformers import AutoConfig, AutoTokenizer

    with tempfile.TemporaryDirectory(dir=".") as folder:
        sizes = {"num_hidden_layers": 2, "max_position_embeddings": tokens + PROMPT}
        AutoConfig.from_pretrained(MODEL, **sizes).save_pretrained(folder)
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
        values = SPLIT | {"model.name": str(Path(folder).absolute()), "model.init": "random"}
        values |= {"rollout.max_new_tokens": tokens, "rollout.cache_tokens": tokens + PROMPT}
        found = run(values)
        rows = [
            [
                phase,
                f"{(peak := found[f'memory/{phase}_peak_mib']):,.0f}",
                predicted(values, f"memory/{phase}_peak_mib", peak),
                f"{found[f'time/{phase}_s']:.0f}",
            ]
            for phase in ("rollout", "update")
        ]
    print_table(["phase", "peak MiB", "predicted", "seconds"], rows)
    ratios = (found[f"rollout_is/{name}"] for name in ("min", "max"))
    print("The trainer's probabilities are {:.5f} to {:.5f} of the sampler's.".format(*ratios))


def main() -> None:
    if sys.argv[1:2] == ["--job"]:
        return job(**json.loads(sys.argv[2]))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=("update", "cache", "whole"))
    parser.add_argument("--tokens", type=int, nargs="+")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    if given.part == "update":
        return update(given.tokens or [2048, 8192])
    if given.part == "cache":
        return cache((given.tokens or [512])[0], given.rounds)
    return whole((given.tokens or [32_000])[0])


if __name__ == "__main__":
    main()
