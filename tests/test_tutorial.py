"""The tutorial's files are saved and its commands are run, as they stand on the page."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from grpo_frontier.lab.sweep.record import SweepRecord
from grpo_frontier.records import RunFolder

PAGE = Path(__file__).parents[1] / "docs/tutorial.md"


@pytest.mark.slow
@pytest.mark.real_model
def test_the_tutorial_ends_in_a_model_that_routes_a_new_message(tmp_path):
    activated = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    printed = []
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", PAGE.read_text(), re.M | re.S):
        if language != "bash":
            (tmp_path / block.splitlines()[0].removeprefix("# ")).write_text(block)
            continue
        done = subprocess.run(
            ["bash", "-ec", block], cwd=tmp_path, env=activated, capture_output=True, text=True
        )
        print(block, done.stdout, done.stderr, sep="\n")
        assert done.returncode == 0
        printed.append(done.stdout + done.stderr)

    _, preview, prediction, *_ = printed
    assert "324 (260 to train on, 64 held out" in preview
    assert "predicted not to fit" in prediction
    assert "offload=disk" in prediction
    assert "has no effect" not in "".join(printed)
    (sweep,) = tmp_path.glob("outputs/sweeps/*/report.html")
    assert [trial.status for trial in SweepRecord.read(sweep.parent).trials] == ["ok"] * 4
    (run,) = tmp_path.glob("outputs/runs/*")
    summary = RunFolder(run).result().summary
    assert summary["reward/eval_after"] > summary["reward/eval_before"] + 0.5
    assert done.stdout.strip().lower() == "repair"
