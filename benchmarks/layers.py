"""Real steps of a model whose layers are streamed, beside the resident model and `predict`.

python -m benchmarks.layers                                    Qwen3-4B's shape
python -m benchmarks.layers --model Qwen/Qwen3-8B --gib 4 --only streamed
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.harness import be_the_worker, measure, print_table
from grpo_frontier.records import RunFolder
from grpo_frontier.spec import RunSpec

COMMON = {
    "model.init": "random",
    "model.dtype": "bfloat16",
    "lora.rank": 16,
    "lora.alpha": 32.0,
    "device": "cpu",
    "task.name": "synthetic",
    "task.max_prompt_tokens": 32,
    "task.eval_size": 0,
    "train.steps": 2,
    "train.save_model": True,
    "probe.every": 0,
}
LAYERS = {  # as offload=layers sets them
    "offload.stream_layers": True,
    "train.micro_batch_tokens": 0,
    "train.activation_checkpointing": True,
}
CASES = ("resident", "streamed", "uncached")
PHASES = ("load", "rollout", "update", "optimizer", "save")
_MADV_PAGEOUT = 21


def bypass_the_page_cache() -> None:
    """A layer that is paged out leaves the system's cache too, as on a host that is too small."""
    from grpo_frontier.worker.model.weight_store import WeightStore

    page_out = WeightStore.page_out

    def evicting(store: WeightStore, tensors: Any = None) -> None:
        if tensors is None:
            os.sync()  # a page that is still to be written would stay
        for mapped, offset, size in store.extents(tensors or []):
            mapped.madvise(_MADV_PAGEOUT, offset, size)
        page_out(store, tensors)

    WeightStore.page_out = evicting


def run(values: dict[str, Any], case: str) -> list[str]:
    from grpo_frontier.lab.predict.client import Predictor

    with tempfile.TemporaryDirectory(dir=".") as scratch:
        job = {"values": values, "case": case, "path": str(Path(scratch).absolute())}
        started, folder = measure(__file__, job), RunFolder(scratch)
        if (result := folder.result()).status != "ok":
            raise SystemExit(f"{case}: {started.get('problem') or result.message}")
        last = folder.curves()[values["train.steps"]]
    with Predictor() as predict:
        predicted = predict(RunSpec().with_values(values)).summary["memory/peak_mib"]
    peaks = [result.summary[f"memory/{phase}_peak_mib"] for phase in PHASES]
    streamed = [last.get(f"offload/{name}", 0) for name in ("streamed_mib", "disk_read_mib")]
    seconds = [last.get(name, 0) for name in ("offload/wait_s", "time/rollout_s", "time/step_s")]
    return [
        case,
        *(f"{mib:,.0f}" for mib in peaks),
        f"{predicted:,.0f} ({predicted / max(peaks) - 1:+.1%})",
        *(f"{mib:,.0f}" for mib in streamed),
        *(f"{s:.1f}" for s in seconds),
    ]


def main() -> None:
    if sys.argv[1:2] == ["--job"]:
        job = json.loads(sys.argv[2])
        if job["case"] == "uncached":
            bypass_the_page_cache()
        return be_the_worker(RunSpec().with_values(job["values"]), job["path"])
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="Qwen/Qwen3-4B")
    parser.add_argument("--gib", type=float, help="a budget; without one, no layer is resident")
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    given = parser.parse_args()
    resident = COMMON | {"model.name": given.model}
    limit = {"budget.host_gib": given.gib} if given.gib else {"offload.resident_layers": 0}
    streamed = resident | LAYERS | limit
    rows = [run(resident if case == "resident" else streamed, case) for case in given.only]
    counts = ["predicted", "streamed MiB", "from disk", "waited s", "rollout s", "step s"]
    return print_table(["case", *(f"{phase} MiB" for phase in PHASES), *counts], rows)


if __name__ == "__main__":
    main()
