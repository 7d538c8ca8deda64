"""The real worker, forked from a process that has imported torch: one second a run, not eight."""

import multiprocessing
import os
import signal
import sys

import tests.runs  # noqa: F401 (names what the fork server imports)
from grpo_frontier.worker import __main__ as worker


class ForkedWorker:
    """As much of `subprocess.Popen` as the lab uses to start and watch a worker."""

    def __init__(self, command, env, **options):
        context = multiprocessing.get_context("forkserver")
        reader, writer = context.Pipe(duplex=False)
        with reader, writer:
            self._process = context.Process(target=_run, args=(command, env, os.getcwd(), writer))
            self._process.start()
            self.stdout = os.fdopen(os.dup(reader.fileno()), "rb")
        self.pid, self.terminate, self.wait = (
            self._process.pid,
            self._process.terminate,
            self._process.join,
        )

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)


def under_a_command():
    """For `tests.runs.start`: the process stays behind as the command, and its child works."""
    os.environ["GRPO_FRONTIER_PARENT"] = str(os.getpid())
    if os.fork():
        signal.pause()


def _run(command, environment, folder, output):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment, GRPO_FRONTIER_PARENT=str(os.getppid()))  # the fork server
    for stream in (1, 2):
        os.dup2(output.fileno(), stream)
    _, _, *sys.argv = command  # python -m
    worker.main()
