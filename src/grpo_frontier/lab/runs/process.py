"""One worker process: starting it, keeping its log, stopping it, and recording how it ended."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import IO

from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.console.interrupt import Interrupt
from grpo_frontier.lab.runs import devices
from grpo_frontier.lab.runs.devices import WORKER_MODULE
from grpo_frontier.records import FORMAT, RunFolder, RunResult, Status
from grpo_frontier.records.stops import die_with_parent, grace_seconds, killed_by
from grpo_frontier.spec import RunSpec
from grpo_frontier.spec.redact import redact
from grpo_frontier.spec.task import GYM

POLL_S = 0.05
_GRACE_S = 20  # between asking a worker to stop and killing it, beside its time to save
_CLEARING_UP_S = 3
_SHARING_CHECK_S = 2
_REFUSED = 2  # the worker's exit code for bad input


def run_module(module: str, *arguments: object, output: IO[bytes] | None = None) -> int:
    """Run one of the worker's other programs, which ends with this command whatever ends that.

    Returns its exit code as a shell would.
    """
    command = [sys.executable, "-m", module, *map(str, arguments)]
    with Interrupt() as signals:
        child = subprocess.Popen(
            command,
            stdout=output,
            stderr=output,
            start_new_session=True,
            preexec_fn=die_with_parent,
        )
        try:
            while child.poll() is None and not signals.count:
                time.sleep(POLL_S)
            child.send_signal(signal.SIGINT)  # so that it can remove what it has half written
            with suppress(subprocess.TimeoutExpired):
                child.wait(_CLEARING_UP_S)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
    if signals.count:
        raise KeyboardInterrupt
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


def run_preview(spec: RunSpec, *options: str, output: IO[bytes] | None = None) -> int:
    """Have the worker's side read the task, without a run folder or the model's weights."""
    with tempfile.TemporaryDirectory(prefix="grpo-frontier-") as scratch:
        folder = RunFolder(scratch)
        folder.write_spec(spec)
        return run_module(f"{WORKER_MODULE}.preview", folder.spec_file, *options, output=output)


class Worker:
    def __init__(self, folder: RunFolder, variables: Mapping[str, str] | None = None) -> None:
        self.folder = folder
        spec = folder.read_spec().with_environment()  # so that its log is masked of those values
        _, self._first_event = folder.read_events()
        self._environment = os.environ | {
            **(variables or {}),
            "GRPO_FRONTIER_PARENT": str(os.getpid()),
            "PYTHONUNBUFFERED": "1",
            # Some of its data sets draw from sets of text, and a resume must get the same rows.
            **({"PYTHONHASHSEED": "0"} if spec.task.name == GYM else {}),
        }
        self.grace_s = grace_seconds(spec, self._environment)
        # In its own session, the terminal's Ctrl-C misses it and one signal reaches all its ranks.
        self._process = subprocess.Popen(
            [sys.executable, "-m", WORKER_MODULE, str(folder.spec_file.absolute())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=self._environment,
            start_new_session=True,
        )
        self._last_line = ""
        self._logger = threading.Thread(target=self._keep_log, daemon=True)
        self._logger.start()
        self._stopped: tuple[Status, str] | None = None
        self._kill_at = float("inf")
        self._check_sharing_at = 0.0

    def poll(self) -> RunResult | None:
        """The result, once the worker has ended."""
        if self._process.poll() is None:
            if time.monotonic() >= self._kill_at:
                self.kill()
            self._note_sharing()
            return None
        self.kill()  # ranks that outlived it
        self._logger.join(timeout=5)
        if self._process.returncode == _REFUSED and self.folder.is_being_run():
            raise self.folder.still_going()  # the record is another worker's
        status, message = self._cause_of_death()
        try:
            if not self._has_started():  # without it, the end of the run it resumes would stand
                self.folder.emit("start", format=FORMAT, pid=self._process.pid)
            self.folder.record_end(status, message)
        except OSError as error:
            message = message if self._stopped else self.folder.cannot_write(error)
        try:  # a full disk may still have room for the result
            return self.folder.conclude(status, message)
        except OSError as error:
            terminal.note(self.folder.cannot_write(error))
            return self.folder.result(status, message)

    def stop(self, reason: str, status: Status = "interrupted") -> None:
        """Record why the run ends, and ask the worker to stop. It is killed if it does not."""
        if self._stopped is None:
            self._stopped = status, reason
            self._kill_at = time.monotonic() + self.grace_s + _GRACE_S
            if self._has_started():
                record = self.folder.record_stop if self.grace_s else self.folder.record_end
                with suppress(OSError):
                    record(status, reason)
            self._process.terminate()

    def kill(self) -> None:
        """Kill its process group. The worker's reaper then ends what a reward started elsewhere."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def _keep_log(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            for raw in output:
                line = redact(raw.decode(errors="replace"))
                self._last_line = line.strip() or self._last_line
                # On a full disk the pipe must still be drained, or the worker would hang on it.
                with suppress(OSError), self.folder.log_file.open("a", encoding="utf-8") as log:
                    log.write(line)

    def _note_sharing(self) -> None:
        if time.monotonic() < self._check_sharing_at:
            return
        self._check_sharing_at = time.monotonic() + _SHARING_CHECK_S
        if devices.shares_device(self.folder.path, self._environment):
            self._check_sharing_at = float("inf")
            message = (
                "Another run is using the same device, so this one's times are not comparable."
            )
            with suppress(OSError):
                self.folder.emit("setup", effective={"shared_device": True})
                self.folder.emit("notice", message=message)

    def _has_started(self) -> bool:
        return any(event.kind == "start" for event in self.folder.read_events(self._first_event)[0])

    def _cause_of_death(self) -> tuple[Status, str]:
        code = self._process.returncode
        if self._stopped:
            return self._stopped
        if code >= 0:
            said = f" Its last words: {self._last_line[:300]}" if self._last_line else ""
            return "crashed", f"The worker exited with code {code} and no result.{said}"
        asked_to_stop = -code in (signal.SIGINT, signal.SIGTERM)
        return "interrupted" if asked_to_stop else "crashed", killed_by(-code)
