"""Rewards that start processes, set alarms and get stuck. They are named by file or by module."""

import multiprocessing
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil


def ends_its_children(completions, **_):
    fork = multiprocessing.get_context("fork")
    for pause in (0, 0.05):  # at once, the signal arrives before the child has run any Python
        child = fork.Process(target=time.sleep, args=(600,))
        child.start()
        time.sleep(pause)
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM
    with fork.Pool(2) as pool:
        pool.apply_async(time.sleep, (600,))
    with ProcessPoolExecutor(1, fork) as pool:
        assert pool.submit(abs, -2).result() == 2

    for leave, code in ((lambda: sys.exit(3), 3), (lambda: 1 / 0, 1)):
        if not os.fork():
            leave()
        assert os.waitstatus_to_exitcode(os.wait()[1]) == code

    signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    try:
        time.sleep(600)
    except ZeroDivisionError:
        return leaves_children(completions)


def kills_every_child(completions, **_):
    for child in psutil.Process().children(recursive=True):
        child.kill()
    return [len(str(completion)) for completion in completions]


def leaves_children(completions, **_):
    """A fork that ignores SIGTERM, and an orphan in a session of its own. Both hold our output."""
    handler = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if not (forked := os.fork()):
        time.sleep(600)
    signal.signal(signal.SIGTERM, handler)
    script = f"sleep 600 & echo {os.getpid()} {forked} $! >> {os.environ['PIDS_FILE']}"
    subprocess.run(["sh", "-c", script], start_new_session=True, check=True)
    return [len(str(completion)) for completion in completions]


def holds_the_interpreter(completions, **_):
    leaves_children(completions)
    Path(os.environ["PIDS_FILE"]).with_name("stuck").touch()
    re.fullmatch("(a+)+", "a" * 80 + "b")


def sums_tokens(completion_ids, **_):
    return [sum(ids) / 1000 for ids in completion_ids]
