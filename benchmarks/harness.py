"""What the benchmarks share: a fresh process per measurement, and plain tables."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from grpo_frontier.records import RunFolder
from grpo_frontier.spec import RunSpec

_MARK = "result: "


def measure(
    script: str, job: dict[str, Any], source: Path | None = None, python: str = sys.executable
) -> dict[str, Any]:
    """Run `script --job JSON` in a new process, and return what it passed to `report`.

    It imports the package from `source`, if that is given.
    """
    variables = {"HF_HUB_DISABLE_TELEMETRY": "1", "TRANSFORMERS_VERBOSITY": "error"}
    paths = source, Path(__file__).parents[1], os.environ.get("PYTHONPATH")
    variables["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    command = [python, script, "--job", json.dumps(job)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    for line in done.stdout.splitlines():
        if line.startswith(_MARK):
            return json.loads(line.removeprefix(_MARK))
    cause = done.stderr.strip().splitlines()[-1:] or [f"exit status {done.returncode}"]
    return {"problem": f"failed: {cause[0]}"}


def run_worker(spec: RunSpec, path: Path, source: Path | None = None) -> RunFolder:
    """A run with no tracker, in a new folder, by the package in `source` if that is given."""
    folder, variables = RunFolder(path), {"PYTHONPATH": str(source)} if source else {}
    folder.write_spec(spec)
    if source:  # it refuses keys that it lacks, and an absent key has the frozen value
        stored = json.loads(folder.spec_file.read_text())
        folder.spec_file.write_text(json.dumps(_without(stored, RunSpec().to_dict())))
    with folder.log_file.open("ab") as log:
        command = [sys.executable, "-m", "grpo_frontier.worker", str(folder.spec_file)]
        subprocess.run(command, stdout=log, stderr=log, env=os.environ | variables)
    folder.conclude()
    return folder


def _without(values: dict[str, Any], usual: dict[str, Any]) -> dict[str, Any]:
    changed = {key: x for key, x in values.items() if x != usual.get(key, ...)}
    return {k: _without(x, usual.get(k, {})) if type(x) is dict else x for k, x in changed.items()}


def be_the_worker(spec: RunSpec, path: str) -> None:
    """For a job that has changed something in its own process first. The worker ends that."""
    from grpo_frontier.worker import __main__ as worker

    folder = RunFolder(path)
    folder.write_spec(spec)
    report(started=True)
    sys.argv = ["worker", str(folder.spec_file)]
    worker.main()


def report(**metrics: Any) -> None:
    print(f"\n{_MARK}{json.dumps(metrics)}", flush=True)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print(f"\n{table(header, rows)}")


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A Markdown table."""
    lines = [list(header), *([*row, *[""] * (len(header) - len(row))] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
