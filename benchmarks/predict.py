"""How far `grpo-frontier predict` is from measured peaks and step times.

python -m benchmarks.predict cpu --count 32    predict random settings, then run each
python -m benchmarks.predict a100              the tracer against published measurements
"""

import argparse
import itertools
import json
import shutil
import statistics
import tempfile
from pathlib import Path

from benchmarks import a100
from benchmarks.harness import print_table, run_worker
from benchmarks.predict_cases import draw
from grpo_frontier.lab.predict.client import Predictor
from grpo_frontier.spec.prediction import PEAK, RUNTIME, SLACK, STEP

_TITLES = {PEAK: "Resident peak (MiB)", STEP: "Step time (s)"}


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
            result, last = folder.result(), folder.curves().get(spec.train.steps, {})
            shutil.rmtree(folder.path)
            if result.status != "ok":
                raise SystemExit(f"Seed {seed} ended as {result.status}: {result.message}")
            config = Path(spec.model.name, "config.json")
            kind = json.loads(config.read_text())["model_type"] if config.exists() else "llama"
            rows.append((kind, prediction.summary, result.summary))
            shown = (
                f"{name} {prediction.summary[name]:.4g} / {(last | result.summary)[name]:.4g}"
                for name in prediction.summary
                if name == PEAK or name.startswith("time/")
            )
            print(f"{seed} {kind}, predicted / measured: {', '.join(shown)}", flush=True)
            if len(rows) == count:
                break
    print(f"\n{count} settings of {len({row[0] for row in rows})} architectures:")
    pairs = {name: [(real[name], mine[name]) for _, mine, real in rows] for name in _TITLES}
    for name, some in pairs.items():
        errors = [predicted / measured - 1 for measured, predicted in some]
        mean = statistics.fmean(map(abs, errors))
        print(f"{name}: mean error {mean:.1%}, from {min(errors):+.1%} to {max(errors):+.1%}.")
    if plot:
        draw_plot(pairs, plot)


def draw_plot(pairs: dict[str, list[tuple[float, float]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.2), layout="constrained")
    for axes, (name, some) in zip(figure.subplots(1, 2), pairs.items(), strict=True):
        axes.axline((some[0][0],) * 2, slope=1, color="0.7", zorder=0)
        axes.scatter(*zip(*some, strict=True), s=18)
        axes.set(xlabel="measured", ylabel="predicted", title=_TITLES[name])
    figure.suptitle(f"Predicted against measured, {len(pairs[PEAK])} random settings on a CPU")
    figure.savefig(path, dpi=110)


def on_a100() -> None:
    rows = []
    for case, size, measured in a100.MEASURED:
        mib = a100.allocated_peak_mib(case, size)
        figures = [f"{measured:,.2f}", f"{mib:,.2f}", f"{mib / measured - 1:+.2%}"]
        rows.append([case.__name__, f"{size:,}", *figures])
    print_table(["case", "size", "measured MiB", "traced MiB", "error"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=("cpu", "a100"))
    parser.add_argument("--seed", type=int, default=0, help="of the first setting")
    parser.add_argument("--count", type=int, default=32)
    parser.add_argument("--plot", type=Path, help="a PNG to write")
    given = parser.parse_args()
    if given.part == "cpu":
        on_cpu(given.seed, given.count, given.plot)
    else:
        on_a100()


if __name__ == "__main__":
    main()
