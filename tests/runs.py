"""Real runs of the worker, each in a process of its own."""

import multiprocessing
import os
import sys
import time

import numpy as np

from grpo_frontier.records import RunFolder
from grpo_frontier.worker import __main__ as worker
from grpo_frontier.worker.engines import checkpoint
from tests.models import quick_spec

# A server that has imported the libraries once forks each worker: a second a run, and not six.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["tests.runs", "transformers.models.llama.modeling_llama"])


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


def stored(folder, key):
    """The last checkpoint's weights or moments, as one vector."""
    path, _ = checkpoint.latest(folder.checkpoints_dir)
    return np.fromfile(path / f"{key}.f32", dtype="<f4")


def curve(folder, name):
    return [metrics[name] for _, metrics in sorted(folder.curves().items())]
