"""Everything that needs a GPU, on a host with only the worker's dependencies and no network.

It ends with one table, and leaves one file to attach to a bug report. The most telling checks come
first, and take at most ten minutes. Ctrl-C keeps the results so far.
"""

import argparse
import contextlib
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import torch

from benchmarks.checks import ROOT, Check, Outcome, run_check
from benchmarks.harness import table
from grpo_frontier.spec.redact import redact
from grpo_frontier.worker.runtime import machine

REHEARSAL_VARIABLE = "GRPO_FRONTIER_REHEARSAL"
# By the name of a file in tests/gpu: what it covers, and its limit in seconds.
FIRST = {
    "presets": ("whole runs of preset=gpu at Qwen3-0.6B's shape", 130),
    "kernels": ("the head's Triton kernel, quantiles, TF32", 100),
    "sampler": ("attention, cache types, host syncs, micro-batches", 160),
    "graphs": ("graph capture and replay", 70),
    "update": ("optimizers, rounding, in_backward, float16", 110),
}
LATER = {
    "runs": ("determinism, checkpoints, resuming, evaluation", 900),
    "length": ("split sequences, a small cache, a window", 600),
    "layers": ("streamed layers, and the order of their copies", 900),
    "memory": ("each offload lever, budgets, pinned memory", 900),
    "predict": ("predicted peaks and times against measured ones", 900),
    "nf4": ("a 4-bit base under LoRA", 300),
    "deepspeed": ("ZeRO, CPUAdam, bfloat16, two ranks", 1500),
}
_MOST_LINES = 400  # of one check's output in the file


def list_checks(output: Path, rehearse: bool) -> list[Check]:
    known = FIRST | LATER
    files = {file.stem.removeprefix("test_"): file for file in ROOT.glob("tests/gpu/test_*.py")}
    names = [name for name in known if name in files] + sorted(files.keys() - known.keys())
    if rehearse:
        sizes = ("--device=cpu", "--dtype=float32", "--tokens=128", "--hidden=32", "--vocab=2000")
        cases = "fused,error"
    else:
        is_old = torch.cuda.get_device_capability() < (8, 0)
        sizes = (f"--dtype={'float16' if is_old else 'bfloat16'}",)
        cases = "floor,fused,fused-topk_tail,sparse,full,trl,liger,error"
    head = ("benchmarks/head.py", "--rounds=1", f"--only={cases}", *sizes)
    grid = ("-m", "benchmarks.gpu_grid", str(output), *(["--rehearse"] if rehearse else []))
    return [
        *(Check(name, *known.get(name, ("", 600)), tests=files[name]) for name in names),
        Check("head", "time, memory and error of each head", 900, command=head),
        Check("grid", "head x graph runs, for MLflow", 1200, command=grid),
    ]


def describe_host(rehearse: bool) -> list[str]:
    versions = machine.describe_versions() | {"CUDA": str(torch.version.cuda)}
    with contextlib.suppress(metadata.PackageNotFoundError):
        versions["bitsandbytes"] = metadata.version("bitsandbytes")
    lines = [platform.platform(), ", ".join(f"{name} {v}" for name, v in versions.items())]
    if rehearse:
        return ["A rehearsal on a CPU. It says nothing about a GPU.", *lines]
    for gpu in map(torch.cuda.get_device_properties, range(torch.cuda.device_count())):
        gib = gpu.total_memory / 2**30
        lines.append(f"{gpu.name}, {gib:.1f} GiB, compute capability {gpu.major}.{gpu.minor}")
    with contextlib.suppress(OSError, subprocess.SubprocessError, IndexError):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        lines.append(f"Driver {subprocess.check_output(query, text=True, timeout=20).split()[0]}")
    return lines


def summary(checks: Sequence[Check], outcomes: Mapping[str, Outcome]) -> str:
    rows = [
        [check.name, check.covers, done.verdict, f"{done.seconds:.0f}", done.details]
        if (done := outcomes.get(check.name))
        else [check.name, check.covers, "not run"]
        for check in checks
    ]
    return table(["check", "covers", "result", "seconds", "details"], rows)


def report(host: Sequence[str], checks: Sequence[Check], outcomes: Mapping[str, Outcome]) -> str:
    parts = ["# gpu-check", "\n".join(f"- {line}" for line in host), summary(checks, outcomes)]
    for name, outcome in outcomes.items():
        lines, half = outcome.output.splitlines(), _MOST_LINES // 2
        if len(lines) > _MOST_LINES:  # the first failure is often the cause of the others
            lines[half:-half] = [f"[{len(lines) - _MOST_LINES} lines left out]"]
        parts += [f"## {name}: {outcome.verdict}", "\n".join(["````", *lines, "````"])]
    return redact("\n\n".join(parts) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument(
        "--output", type=Path, default=ROOT / "outputs" / time.strftime("gpu-check-%Y%m%d-%H%M%S")
    )
    parser.add_argument("--rehearse", action="store_true", help="run what a CPU can, tiny")
    parser.add_argument("--only", help="checks by name, as in runs,memory; or `first`")
    parser.add_argument("--patience", type=float, default=1, help="multiplies every time limit")
    args = parser.parse_args()
    if not args.rehearse and not torch.cuda.is_available():
        sys.exit("gpu-check needs a GPU, and torch finds none. ARGS=--rehearse tries it on a CPU.")
    if not 0 < args.patience <= 1000:
        parser.error("--patience must be above 0, and at most 1000")
    output = args.output.absolute()
    checks = list_checks(output, args.rehearse)
    if args.only is not None:
        names, wanted = [check.name for check in checks], set(args.only.split(","))
        if unknown := wanted - {"first", *names}:
            parser.error(f"unknown check {unknown.pop()!r}; choose from first, {', '.join(names)}")
        wanted |= FIRST.keys() if "first" in wanted else set()
        checks = [check for check in checks if check.name in wanted]
    os.environ |= {"HF_HUB_OFFLINE": "1", REHEARSAL_VARIABLE: "1" if args.rehearse else ""}

    output.mkdir(parents=True, exist_ok=True)
    host, file = describe_host(args.rehearse), output / "gpu-check.md"
    outcomes: dict[str, Outcome] = {}
    print(*host, sep="\n")
    file.write_text(report(host, checks, outcomes), "utf-8")
    with contextlib.suppress(KeyboardInterrupt):
        for check in checks:
            print(f"{check.name}: {check.covers} ... ", end="", flush=True)
            with tempfile.TemporaryDirectory(dir=output, ignore_cleanup_errors=True) as scratch:
                limited = replace(check, seconds=check.seconds * args.patience)
                outcomes[check.name] = run_check(limited, Path(scratch))
            print(outcomes[check.name].verdict, flush=True)
            file.write_text(report(host, checks, outcomes), "utf-8")

    print(f"\n{summary(checks, outcomes)}\n\nFor a bug report, attach {file}")
    if "grid" in outcomes:
        print(f"To compare the grid's runs in MLflow, on any machine: grpo-frontier sync {output}")
    if failed := [name for name, outcome in outcomes.items() if outcome.is_bad]:
        sys.exit(f"Failed: {', '.join(failed)}.")
    if len(outcomes) < len(checks):
        sys.exit(130)


if __name__ == "__main__":
    main()
