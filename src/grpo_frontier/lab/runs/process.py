"""One worker process: starting it, keeping its log, stopping it, and recording how it ended."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress

from grpo_frontier.lab.results.liveness import WORKER_MODULE
from grpo_frontier.lab.runs import devices
from grpo_frontier.records import RunFolder, RunResult, Status
from grpo_frontier.redact import redact

POLL_S = 0.05
_GRACE_S = 20  # between asking a worker to stop and killing it
_SHARING_CHECK_S = 2


class Worker:
    def __init__(self, folder: RunFolder, variables: Mapping[str, str] | None = None) -> None:
        self.folder = folder
        _, self._first_event = folder.read_events()
        self._environment = os.environ | {
            **(variables or {}),
            "GRPO_FRONTIER_PARENT": str(os.getpid()),
            "PYTHONUNBUFFERED": "1",
        }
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
        self._stop_reason: str | None = None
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
        status, message = self._cause_of_death()
        with suppress(OSError):  # a full disk may still have room for the result
            self._record_unrecorded_end(status, message)
        return self.folder.conclude(status, message)

    def stop(self, reason: str) -> None:
        """Ask the worker to end as `interrupted`. It is killed if it does not."""
        if self._stop_reason is None:
            self._stop_reason = reason
            self._kill_at = time.monotonic() + _GRACE_S
            self._process.terminate()

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        """For when the command itself is failing: end the worker now, and leave a true record."""
        if self._process.poll() is None:
            self.stop("The command that started it failed.")
            self.kill()
            self._process.wait()
            with suppress(OSError):
                self.poll()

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

    def _record_unrecorded_end(self, status: Status, message: str) -> None:
        kinds = {event.kind for event in self.folder.read_events(self._first_event)[0]}
        if "start" not in kinds:  # without it, the end of the run it resumes would stand
            self.folder.emit("start", format=1, pid=self._process.pid)
        if "end" not in kinds:
            self.folder.emit("end", status=status, message=message)

    def _cause_of_death(self) -> tuple[Status, str]:
        code = self._process.returncode
        if self._stop_reason:
            return "interrupted", self._stop_reason
        if code >= 0:
            said = f" Its last words: {self._last_line[:300]}" if self._last_line else ""
            return "crashed", f"The worker exited with code {code} and no result.{said}"
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        message = f"The worker was killed by {name}."
        if name == "SIGKILL":
            message += (
                " The system does that when memory runs out; with budget.host_gib set, a run stops "
                "first and names the phase."
            )
        return "interrupted" if name in ("SIGINT", "SIGTERM") else "crashed", message
