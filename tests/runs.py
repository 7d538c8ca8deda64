"""Real runs of the worker, each in a process of its own."""

import json
import multiprocessing
import os
import sys
import time

import numpy as np
from safetensors.numpy import load_file

from grpo_frontier.records import RunFolder
from grpo_frontier.worker import __main__ as worker
from grpo_frontier.worker.runtime.ranks import STORE_VARIABLE
from tests.models import quick_spec

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["tests.preload"])


def _work(spec_file, prepare):
    sys.argv = ["worker", str(spec_file)]
    os.setsid()
    if prepare:
        prepare()
    worker.main()


def start(path, changes=None, prepare=None):
    """`prepare` is a module-level function that runs in the worker's process first."""
    folder = RunFolder(path)
    folder.write_spec(quick_spec(changes))
    process = _PROCESSES.Process(target=_work, args=(folder.spec_file, prepare))
    process.start()
    return folder, process


def as_rank(rank, store, size=2):
    """For `prepare`: be one rank of several that a launcher started."""
    place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(size)}
    os.environ.update(place | {STORE_VARIABLE: str(store)})


def run_two_ranks(path, changes):
    return run(path, changes | {"train.processes": 2})


def finish(process, seconds=600):
    process.join(seconds)
    if process.exitcode is None:
        process.kill()
        raise TimeoutError("the worker hangs")
    return process.exitcode


def run(path, changes=None, prepare=None, status="ok"):
    folder, process = start(path, changes, prepare)
    finish(process)
    result = folder.result()
    assert result.status == status, result.message
    return folder


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def stored(folder, name):
    """The last checkpoint's weights or optimizer state as one vector, read as the manual says."""
    (path,) = folder.checkpoints_dir.glob("step-*")
    state = json.loads((path / "state.json").read_text())
    if state["format"] == 1:
        return np.fromfile(path / f"{name}.f32", dtype="<f4")
    tensors = {k: v for shard in state["shards"] for k, v in load_file(path / shard).items()}
    return np.concatenate(
        [tensors[k].ravel() for k in state["tensors"] if k.startswith(f"{name}/")]
    )


def curve(folder, name):
    return [metrics[name] for _, metrics in sorted(folder.curves().items())]
