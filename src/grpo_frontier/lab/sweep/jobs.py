"""A run as the job of a Hydra launcher: the sweep's side of it, and the side of the node."""

import functools
import json
import os
import signal
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from omegaconf import DictConfig

from grpo_frontier.errors import brief
from grpo_frontier.lab.results.sweep import JOB_TIMEOUT
from grpo_frontier.lab.runs.process import POLL_S, Worker
from grpo_frontier.lab.sweep.archive import holds_result
from grpo_frontier.lab.sweep.owner import SILENCE_S, has_died, this_machine
from grpo_frontier.records import FORMAT, RunFolder, RunResult, Status, write_json
from grpo_frontier.records.stops import WARNINGS, SignalLog

Task = Callable[[DictConfig], Exception | None]  # what the job runs
Launch = Callable[[], Exception | None]  # submits a task, and waits for what it returns
_LEASE = ".lease"  # a job goes on only while its sweep keeps touching this file
_RENEW_S = 5


class Job:
    """It talks to the sweep through the run's folder alone."""

    def __init__(
        self, folder: RunFolder, variables: dict[str, str], prepare: Callable[[Task], Launch]
    ) -> None:
        self.folder, self._lease = folder, folder.path.absolute() / f"{_LEASE}-{uuid.uuid4().hex}"
        _, self._first_event = folder.read_events()
        for earlier in folder.path.glob(f"{_LEASE}*"):  # its job may still be in the queue
            earlier.unlink(missing_ok=True)
        write_json(self._lease, {"machine": this_machine(), "pid": os.getpid()})
        self.failure: Exception | None = None  # what the launcher raised
        self._stop_reason: str | None = None
        self._abandoned = False
        # A launch blocks until its jobs end, and raises if one is killed: so one launch a run.
        launch = prepare(functools.partial(_supervise, self._lease, variables))
        self._thread = threading.Thread(target=self._wait_for, args=(launch,), daemon=True)
        self._thread.start()
        # In a thread too, since the sweep itself may be waiting for its database.
        threading.Thread(target=self._renew_lease, daemon=True).start()

    def poll(self) -> RunResult | None:
        # A worker whose job was killed around it goes on until it has saved.
        if (self._thread.is_alive() or self.folder.is_being_run()) and not self._abandoned:
            return None
        self._lease.unlink(missing_ok=True)
        if not self.has_started():  # without it, the end of the run it resumes would stand
            self.folder.emit("start", format=FORMAT)
        status, message = self._ending()
        self.folder.record_end(status, message)
        result = self.folder.conclude()
        # Slurm's warning may have reached the worker first, which takes it for any other stop.
        if result.status == "interrupted" and status == "timeout":
            return replace(result, status=status, message=message)
        return result

    def has_started(self) -> bool:
        events, _ = self.folder.read_events(self._first_event)
        return any(event.kind == "start" and "pid" in event.info for event in events)

    def stop(self, reason: str) -> None:
        self._stop_reason = self._stop_reason or reason
        self._lease.unlink(missing_ok=True)
        self._abandoned |= not self.has_started()  # it is queued, and will end as soon as it starts

    def kill(self) -> None:
        """Stop waiting for a job that has been told to stop. No launcher offers to cancel one."""
        self._abandoned = True

    def _ending(self) -> tuple[Status, str]:
        """For a job that recorded no end of its own."""
        if self._stop_reason:
            return "interrupted", self._stop_reason
        # submitit says so only in the text: of its signal handler's error, or of Slurm's state.
        if any(sign in str(self.failure) for sign in ("because: timed-out", "state: TIMEOUT")):
            return "timeout", JOB_TIMEOUT
        cause = brief(self.failure) if self.failure else "It returned nothing."
        return "crashed", f"The launcher's job ended early. {cause}"

    def _wait_for(self, launch: Launch) -> None:
        try:
            self.failure = launch()
        except Exception as error:  # each launcher has its own
            self.failure = error

    def _renew_lease(self) -> None:
        while self._lease.exists():
            with suppress(OSError):
                os.utime(self._lease)
            time.sleep(_RENEW_S)


def _supervise(lease: Path, variables: dict[str, str], config: DictConfig) -> Exception | None:
    """What a launcher's job runs: the worker, for as long as the sweep lives and wants it.

    If this process is killed, the worker notices, and saves by itself.
    """
    folder = RunFolder(lease.parent)
    try:
        sweep = json.loads(lease.read_bytes())
    except FileNotFoundError:
        return None
    if has_died(**sweep) or holds_result(folder) or folder.is_being_run():
        return None
    if folder.last_checkpoint() or folder.curves():  # an earlier job began it
        folder.write_spec(folder.read_spec().with_values({"resume": str(folder.path)}))
    # submitit's handler requeues the job, at which Slurm ends it. So it is held back for the save.
    warnings = SignalLog()
    handlers = {number: signal.signal(number, warnings.note) for number in WARNINGS}
    worker = Worker(folder, variables)
    renewed, seen_at = 0.0, time.monotonic()
    while worker.poll() is None:
        stamp = None
        with suppress(FileNotFoundError):
            stamp = lease.stat().st_mtime
        if stamp and stamp != renewed:  # by this machine's clock, which may not be the sweep's
            renewed, seen_at = stamp, time.monotonic()
        if not stamp or has_died(**sweep) or time.monotonic() - seen_at > SILENCE_S:
            worker.stop("The sweep stopped it, or was killed.")
        if warnings.count:
            worker.stop(JOB_TIMEOUT, "timeout")
        time.sleep(10 * POLL_S)
    for number, handler in handlers.items():
        signal.signal(number, handler)
        if number in warnings.numbers and callable(handler) and not holds_result(folder):
            try:
                signal.raise_signal(number)
            except Exception as refusal:  # to requeue. Raised, Hydra would print it as an error
                return refusal
    return None
