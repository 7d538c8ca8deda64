"""How far `grpo-frontier predict` is from measured peaks, and what it says fits on common cards.

python -m benchmarks.predict cpu --count 32    predict random settings, then run each
python -m benchmarks.predict a100              the tracer against published measurements
python -m benchmarks.predict cards             the manual's table of what fits
"""

import argparse
import itertools
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import a100
from benchmarks.harness import print_table, run_worker
from benchmarks.predict_cases import draw
from grpo_frontier.lab.predict.client import Predictor
from grpo_frontier.spec.prediction import PEAK, RUNTIME, SLACK

MODELS = ("qwen3_0_6b", "qwen3_4b", "qwen3_8b")
WAYS = {
    "AdamW": ["preset=gpu"],
    "`preset=[gpu,minimal]`": ["preset=[gpu,minimal]"],
    "LoRA": ["preset=gpu", "lora=r16"],
    "QLoRA": ["preset=gpu", "lora=r16", "model.quantize=nf4"],
}
LENGTHS = ["task=synthetic", "task.max_prompt_tokens=256", "rollout.max_new_tokens=512"]
CARDS = ("16GB", "24GB", "80GB")


def on_cpu(first: int, count: int, plot: Path | None) -> None:
    """A setting counts if its tensors are predicted to be at least half of its peak."""
    rows = []
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        for seed in itertools.count(first):
            spec = draw(seed, Path(scratch).absolute())
            with Predictor() as predict:
                prediction = predict(spec)
            predicted = prediction.summary[PEAK]
            if prediction.parts[RUNTIME] + prediction.parts[SLACK] > predicted / 2:
                continue
            folder = run_worker(spec, Path(scratch, str(seed)))
            result = folder.result()
            shutil.rmtree(folder.path)
            if result.status != "ok":
                raise SystemExit(f"Seed {seed} ended as {result.status}: {result.message}")
            config = Path(spec.model.name, "config.json")
            kind = json.loads(config.read_text())["model_type"] if config.exists() else "llama"
            rows.append((seed, kind, predicted, result.summary[PEAK]))
            print("{} {}: predicted {:,.0f}, measured {:,.0f} MiB".format(*rows[-1]), flush=True)
            if len(rows) == count:
                break
    errors = [predicted / measured - 1 for *_, predicted, measured in rows]
    print(
        f"\n{count} settings of {len({row[1] for row in rows})} architectures: mean error "
        f"{statistics.fmean(map(abs, errors)):.1%}, from {min(errors):+.1%} to {max(errors):+.1%}."
    )
    if plot:
        draw_plot([row[3] for row in rows], [row[2] for row in rows], plot)


def draw_plot(measured: list[float], predicted: list[float], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    level, relative = figure.subplots(1, 2)
    level.axline((measured[0],) * 2, slope=1, color="0.7", zorder=0)
    level.scatter(measured, predicted, s=18)
    level.set(xlabel="measured peak (MiB)", ylabel="predicted peak (MiB)")
    errors = [100 * (mine / real - 1) for mine, real in zip(predicted, measured, strict=True)]
    relative.axhline(0, color="0.7", zorder=0)
    relative.scatter(measured, errors, s=18)
    reach = max(5, 1.2 * max(map(abs, errors)))
    relative.set(xlabel="measured peak (MiB)", ylabel="error (%)", ylim=(-reach, reach))
    figure.suptitle(f"Predicted against measured resident peaks, {len(measured)} random settings")
    figure.savefig(path, dpi=110)


def on_a100() -> None:
    rows = []
    for case, size, measured in a100.MEASURED:
        mib = a100.allocated_peak_mib(case, size)
        figures = [f"{measured:,.2f}", f"{mib:,.2f}", f"{mib / measured - 1:+.2%}"]
        rows.append([case.__name__, f"{size:,}", *figures])
    print_table(["case", "size", "measured MiB", "traced MiB", "error"], rows)


def on_cards() -> None:
    rows = [
        [f"`{model}`", way, *(_cell([f"model={model}", *own, *LENGTHS], card) for card in CARDS)]
        for model in MODELS
        for way, own in WAYS.items()
    ]
    print_table(["Model", "Training", *CARDS], rows)


def _cell(overrides: list[str], card: str) -> str:
    command = [Path(sys.executable).with_name("grpo-frontier"), "predict", *overrides]
    command += ["--gpu", card, "--json", "--exact"]
    answer = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    if answer["fits"]:
        return f"{answer['summary'][PEAK] / 1024:.1f}"
    for change in answer["changes"]:
        peak, host = (change["summary"][name] / 1024 for name in (PEAK, "memory/host_peak_mib"))
        on_host = f" (host {host:.0f})" if "offload" in str(change["overrides"]) else ""
        return f"{peak:.1f} with `{' '.join(change['overrides'])}`{on_host}"
    return "no"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=("cpu", "a100", "cards"))
    parser.add_argument("--seed", type=int, default=0, help="of the first setting")
    parser.add_argument("--count", type=int, default=32)
    parser.add_argument("--plot", type=Path, help="a PNG to write")
    given = parser.parse_args()
    if given.part == "cpu":
        on_cpu(given.seed, given.count, given.plot)
    else:
        on_a100() if given.part == "a100" else on_cards()


if __name__ == "__main__":
    main()
