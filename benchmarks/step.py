"""A whole GRPO step beside TRL's and Unsloth's: the same model, prompts, lengths and precision.

    python benchmarks/step.py default
    python benchmarks/step.py default lora=r16
    python benchmarks/step.py gsm8k --gsm8k train.jsonl
    python benchmarks/step.py gsm8k lora=r16 --only ours,unsloth-micro-8 --unsloth ENV/bin/python
    python benchmarks/step.py default --only ours,released --peer OTHER_CLONE/src
    python benchmarks/step.py sampling

TRL gets its own version of the optimizer, precision, adapter and 4-bit base that the overrides
select. Every run is a fresh process. Step time is the median without the first step. The peak is
the process's resident peak on a CPU, and the allocator's reserved peak on CUDA.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.harness import measure, print_table, run_worker
from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.runtime.machine import tune_allocator

HERE = Path(__file__).parent
JOBS, PEER_JOB = str(HERE / "step_jobs.py"), str(HERE / "peer_job.py")

# Trainers by name: this project's by their overrides, TRL's by their settings.
OURS = {
    "ours": [],
    "ours-disk": ["offload=disk"],
    "ours-lean": ["preset=lean"],
    "released": [],  # the worker in --peer
}
TRL = {
    "trl-fastest": {"micro_batch": 32, "checkpointing": False},
    "trl-micro-16": {"micro_batch": 16, "checkpointing": False},
    "trl-micro-4": {"micro_batch": 4, "checkpointing": False},
    "trl-micro-8": {"micro_batch": 8, "checkpointing": False},
    "trl-leanest": {"micro_batch": 2, "checkpointing": True},
}
PEERS = TRL | {name.replace("trl", "unsloth"): settings for name, settings in TRL.items()}


def compose(overrides: list[str]) -> RunSpec:
    only_steps = ["task.eval_size=0", "probe.every=0", "train.save_model=false"]
    only_steps += ["train.keep_checkpoint=false", "train.checkpoint_minutes=0"]
    return Composer.open().spec([*overrides, *only_steps])


def run_ours(spec: RunSpec, source: Path | None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=".") as path:
        folder = run_worker(spec, Path(path).absolute(), source)
        result, curves = folder.result(), folder.curves().values()
    if result.status != "ok":
        return {"problem": f"{result.status}: {result.message}"}
    return {
        "seconds": [step["time/step_s"] for step in curves],
        "rollouts": [step["time/rollout_s"] for step in curves],
        "rewards": [step["reward/mean"] for step in curves],
        "lengths": [step["completion/length_mean"] for step in curves],
        "mib": result.summary["memory/peak_mib"],
    }


def compare_steps(names: list[str], overrides: list[str], args: argparse.Namespace) -> None:
    """Each seed is a round, in which every trainer runs once."""
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in names}
    for seed in args.seeds.split(","):
        for name, runs in results.items():
            spec = compose([*OURS.get(name, []), *overrides, f"seed={seed}"])
            job = {"kind": name.partition("-")[0], "spec": spec.to_dict(), **PEERS.get(name, {})}
            if name in OURS:
                runs.append(run_ours(spec, args.peer if name == "released" else None))
            elif job["kind"] == "unsloth":
                runs.append(measure(PEER_JOB, job, HERE.parent / "src", args.unsloth))
            else:
                runs.append(measure(PEER_JOB, job))
            print(name, seed, json.dumps(runs[-1]), file=sys.stderr)

    rows, first = [], None
    for name, runs in results.items():
        if problems := [run["problem"] for run in runs if "problem" in run]:
            rows.append([name, problems[0]])
            continue
        seconds, rollout = (
            statistics.median(s for run in runs for s in run[part][1:])
            for part in ("seconds", "rollouts")
        )
        mib = max(run["mib"] for run in runs)
        length = statistics.fmean(x for run in runs for x in run["lengths"][1:])
        first = first or (seconds, mib, length)
        rewards = " ".join(f"{statistics.fmean(run['rewards']):.2f}" for run in runs)
        memory = f"{mib:,.0f}", f"{mib / first[1]:.2f}"
        times = _times(rollout, seconds, first[0])
        rows.append([name, *times, *memory, f"{length:.1f}", rewards])
    if first and args.floor:
        least = measure(JOBS, {"kind": "floor", "spec": spec.to_dict(), "length": first[2]})
        rows.append(["floor", *_times(least["rollout"], sum(least.values()), first[0])])
    times = "rollout s", "the rest s", "step s", "x first"
    print_table(["trainer", *times, "peak MiB", "x first", "length", "reward by seed"], rows)
    sys.exit(any("problem" in run for runs in results.values() for run in runs))


def _times(rollout: float, step: float, first: float) -> list[str]:
    return [f"{x:.2f}" for x in (rollout, step - rollout, step, step / first)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", choices=["default", "gsm8k", "sampling"])
    parser.add_argument("overrides", nargs="*", help="as for run.py; they apply to every trainer")
    parser.add_argument("--gsm8k", help="GSM8K's train.jsonl; without it, the hub's copy")
    parser.add_argument(
        "--only", default="ours,trl-fastest,trl-leanest", help=", ".join([*OURS, *PEERS])
    )
    parser.add_argument("--unsloth", help="the Python of an environment that has Unsloth")
    parser.add_argument("--peer", type=Path, help="the source folder of another release")
    parser.add_argument("--floor", action="store_true", help="add the products' least time")
    parser.add_argument("--seeds", default="0")
    parser.add_argument("--steps", type=int, help="12 by default, and 3 for gsm8k")
    args = parser.parse_intermixed_args()
    names = args.only.split(",")
    if unknown := set(names) - {*OURS, *PEERS}:
        parser.error(f"unknown trainer {', '.join(unknown)}")
    if "unsloth" in args.only and not args.unsloth:
        parser.error("Unsloth needs --unsloth")
    if "released" in names and not args.peer:
        parser.error("released needs --peer")
    if args.steps is not None and args.steps < 2:
        parser.error("--steps must be at least 2, since the first step is not timed")

    tune_allocator()  # inherited by every trainer
    gsm8k = [
        "task=gsm8k",
        "rollout.max_new_tokens=128",
        f"task.rewards=['{HERE / 'noise.py'}:reward']",
    ]
    gsm8k += [f"task.path='{args.gsm8k}'"] if args.gsm8k else []
    if args.workload == "sampling":
        rows = []
        for name, overrides in (("default", []), ("gsm8k", gsm8k)):
            spec = compose([*overrides, f"train.steps={args.steps or 3}", *args.overrides])
            got = measure(JOBS, {"kind": "sampling", "spec": spec.to_dict()})
            speeds = (
                []
                if "problem" in got
                else [got["ours"], got["generate"], got["ours"] / got["generate"]]
            )
            rows.append([name, *([f"{speed:.2f}" for speed in speeds] or [got["problem"]])])
        print_table(["workload", "ours, tokens/s", "generate, tokens/s", "ratio"], rows)
        return
    steps = f"train.steps={args.steps or (3 if args.workload == 'gsm8k' else 12)}"
    overrides = [*(gsm8k if args.workload == "gsm8k" else []), steps, *args.overrides]
    compare_steps(names, overrides, args)


if __name__ == "__main__":
    main()
