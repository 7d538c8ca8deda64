"""Everything that needs a GPU, on a host with only the worker's dependencies and no network.

Runs tests/gpu, the head benchmark, and a head x graph grid at Qwen3-0.6B's shape with random
weights. The grid leaves run folders for `grpo-frontier sync`.
"""

import argparse
import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

from benchmarks.harness import print_table, run_worker
from grpo_frontier.spec import RunSpec

ROOT = Path(__file__).parents[1]

GRID = {
    "model.name": "Qwen/Qwen3-0.6B",
    "model.init": "random",
    "model.dtype": "bfloat16",
    "task.name": "synthetic",
    "task.max_prompt_tokens": 128,
    "task.eval_size": 0,
    "train.steps": 3,
    "train.micro_batch_tokens": 2048,
    "train.save_model": False,
    "rollout.max_new_tokens": 64,
}
HEADS = ("fused", "full")
GRAPHS = ("none", "linear", "exponential")
METRICS = (
    "memory/peak_mib",
    "time/step_s",
    "rollout/tokens_per_s",
    "cuda_graph/captured",
    "cuda_graph/pool_mib",
)


def run_grid(changes: dict[str, object], output: Path) -> bool:
    rows = []
    for head, graph in itertools.product(HEADS, GRAPHS):
        spec = RunSpec().with_values(GRID | changes | {"head.name": head, "cuda_graph.name": graph})
        result = run_worker(spec, output / f"{head}-{graph}").result()
        status = result.status
        if spec.device == "cuda" and status == "ok":
            if graph != "none" and not result.summary["cuda_graph/captured"]:
                status = "captured no graph"
            if head == "fused" and result.effective["head.kernel"] != "triton":
                status = "did not use the kernel"
        metrics = [
            f"{result.summary[name]:,.1f}" if name in result.summary else "" for name in METRICS
        ]
        rows.append([head, graph, status, *metrics])
        print(head, graph, status, result.message or "", *result.notices, flush=True)
    print_table(["head", "graphs", "status", *METRICS], rows)
    return all(row[2] == "ok" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument(
        "--output", type=Path, default=ROOT / "outputs" / time.strftime("gpu-check-%Y%m%d-%H%M%S")
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="try this script at a tiny size on a CPU"
    )
    args = parser.parse_args()
    if not args.rehearse and not torch.cuda.is_available():
        sys.exit("gpu-check needs a GPU, and torch finds none. ARGS=--rehearse tries it on a CPU.")
    os.environ["HF_HUB_OFFLINE"] = "1"
    small = (
        ["--device=cpu", "--dtype=float32", "--tokens=128", "--hidden=32", "--vocab=2000"]
        if args.rehearse
        else []
    )
    changes = (
        {"model.name": "tiny", "device": "cpu", "rollout.max_new_tokens": 4}
        if args.rehearse
        else {"device": "cuda"}
    )

    def passes(*arguments: str) -> bool:
        return subprocess.run([sys.executable, *arguments], cwd=ROOT).returncode == 0

    cases = "floor,fused,fused-topk_tail,sparse,full,trl,liger,error"
    outcomes = {
        "tests": passes("-m", "pytest", "-q", "tests/gpu"),
        "head benchmark": passes("benchmarks/head.py", "--rounds=1", f"--only={cases}", *small),
        "grid": run_grid(changes, args.output),
    }
    print(f"\nTo compare these runs in MLflow, on any machine: grpo-frontier sync {args.output}")
    if failed := [name for name, passed in outcomes.items() if not passed]:
        sys.exit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
