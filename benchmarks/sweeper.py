"""What the sweeper and MLflow cost a trial: a long search whose workers do next to nothing.

    python benchmarks/sweeper.py [--trials 200]

The worker is the tests' scripted one, logging as much as a real run: 20 steps of 50 metrics.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from grpo_frontier.records import RunFolder

ROOT = Path(__file__).parents[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=200)
    trials = parser.parse_args().trials
    if trials < 2:
        parser.error("--trials must be at least 2")
    scripted = {"PYTHONPATH": str(ROOT / "tests/lab/scripted"), "SCRIPTED_METRICS": "48"}
    search = ["-cn", "frontier", "train.steps=20", f"hydra.sweeper.n_trials={trials}"]
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, ROOT / "run.py", *search],
            cwd=folder,
            env=os.environ | scripted,
            stdout=subprocess.DEVNULL,
            check=True,
        )
        seconds = time.perf_counter() - start
        files = Path(folder).glob("outputs/sweeps/*/*/events.jsonl")
        starts = sorted(RunFolder(file.parent).read_events()[0][0].time for file in files)
    last = [b - a for a, b in itertools.pairwise(starts[-21:])]
    print(f"{len(starts)} trials: {seconds / len(starts):.2f} s each, start-up and report included")
    print(f"the last {len(last)}: {statistics.fmean(last):.2f} s from one start to the next")


if __name__ == "__main__":
    main()
