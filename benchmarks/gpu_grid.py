"""A head x graph grid at Qwen3-0.6B's shape with random weights, for `make gpu-check`.

It leaves run folders for `grpo-frontier sync`.
"""

import argparse
import itertools
import sys
from pathlib import Path

from benchmarks.harness import print_table, run_worker
from grpo_frontier.spec import RunSpec

GRID = {
    "device": "cuda",
    "model.name": "Qwen/Qwen3-0.6B",
    "model.init": "random",
    "model.dtype": "auto",
    "task.name": "synthetic",
    "task.max_prompt_tokens": 128,
    "task.eval_size": 0,
    "train.steps": 3,
    "train.micro_batch_tokens": 2048,
    "train.save_model": False,
    "rollout.max_new_tokens": 64,
}
REHEARSAL = {"model.name": "tiny", "device": "cpu", "rollout.max_new_tokens": 4}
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
    """On a small card some runs do not fit. That is a result, as long as one does."""
    rows = []
    for head, graph in itertools.product(HEADS, GRAPHS):
        spec = RunSpec().with_values(GRID | changes | {"head.name": head, "cuda_graph.name": graph})
        result = run_worker(spec, output / f"{head}-{graph}").result()
        status: str = result.status
        if spec.device == "cuda" and status == "ok":
            if graph != "none" and not result.summary.get("cuda_graph/captured"):
                status = "captured no graph"
            if head == "fused" and result.effective["head.kernel"] != "triton":
                status = "did not use the kernel"
        metrics = [
            f"{result.summary[name]:,.1f}" if name in result.summary else "" for name in METRICS
        ]
        rows.append([head, graph, status, *metrics])
        print(head, graph, status, result.message or "", *result.notices, flush=True)
    print_table(["head", "graphs", "status", *METRICS], rows)
    return {row[2] for row in rows} - {"oom"} == {"ok"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--rehearse", action="store_true", help="a tiny model on a CPU")
    args = parser.parse_args()
    sys.exit(not run_grid(REHEARSAL if args.rehearse else {}, args.output))


if __name__ == "__main__":
    main()
