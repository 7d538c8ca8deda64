"""Where a sweep's runs go: to this machine's GPUs, or through a Hydra launcher (submitit)."""

import copy
import functools
import json
import shutil
import signal
import threading
import time
import uuid
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from hydra.core.plugins import Plugins
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.overrides import literal
from grpo_frontier.lab.results.sweep import JOB_TIMEOUT
from grpo_frontier.lab.runs import devices
from grpo_frontier.lab.runs.process import POLL_S, Worker
from grpo_frontier.lab.sweep.archive import is_measured
from grpo_frontier.lab.sweep.owner import SILENCE_S, Owner
from grpo_frontier.lab.tracking.live import brief
from grpo_frontier.records import FORMAT, RunFolder, RunResult, Status, write_json
from grpo_frontier.records.stops import GRACE_VARIABLE, WARNINGS, SignalLog
from grpo_frontier.spec import RunSpec

_LEASE = ".lease"  # a job goes on only while its sweep keeps touching this file
_RENEW_S = 5


class Job:
    """A run handed to a Hydra launcher. It talks to the sweep through the run's folder alone."""

    def __init__(
        self, folder: RunFolder, lease: Path, launcher: Launcher, overrides: list[str]
    ) -> None:
        self.folder, self._lease = folder, lease
        _, self._first_event = folder.read_events()
        self._resumes = bool(folder.last_checkpoint())
        for earlier in folder.path.glob(f"{_LEASE}*"):  # its job may still be in the queue
            earlier.unlink(missing_ok=True)
        write_json(self._lease, asdict(Owner.me()))
        self._renew_at = 0.0
        self.failure: Exception | None = None  # what the launcher raised
        self._stop_reason: str | None = None
        self._abandoned = False
        # A launch blocks until its jobs end, and raises if one is killed: so one launch a run.
        self._thread = threading.Thread(
            target=self._launch, args=(launcher, overrides), daemon=True
        )
        self._thread.start()

    def poll(self) -> RunResult | None:
        # A worker whose job was killed around it goes on until it has saved.
        if (self._thread.is_alive() or self.folder.is_being_run()) and not self._abandoned:
            if self._stop_reason is None and time.monotonic() > self._renew_at:
                self._renew_at = time.monotonic() + _RENEW_S
                self._lease.touch()
            return None
        self._lease.unlink(missing_ok=True)
        self._record_end()
        result = self.folder.conclude()
        # Slurm's warning may have reached the worker first, which takes it for any other stop.
        if result.status == "interrupted" and self._ending()[0] == "timeout":
            return replace(result, status="timeout", message=JOB_TIMEOUT)
        return result

    def has_started(self) -> bool:
        return any(event.kind == "start" for event in self.folder.read_events(self._first_event)[0])

    def stop(self, reason: str) -> None:
        self._stop_reason = reason
        self._lease.unlink(missing_ok=True)
        self._abandoned |= not self.has_started()  # queued; it will end at once

    def kill(self) -> None:
        self.stop(self._stop_reason or "The sweep stopped.")
        self._abandoned = True
        with suppress(OSError):
            self._record_end()

    close = kill

    def _record_end(self) -> None:
        if self._resumes and not self.has_started():  # or the end of its last attempt would stand
            self.folder.emit("start", format=FORMAT)
            self._resumes, self._first_event = False, self.folder.read_events()[1]
        self.folder.record_end(*self._ending())

    def _ending(self) -> tuple[Status, str]:
        """For a job that recorded no end of its own."""
        if self._stop_reason:
            return "interrupted", self._stop_reason
        if self.failure and _is_timeout(self.failure):
            return "timeout", JOB_TIMEOUT
        cause = brief(self.failure) if self.failure else "It returned nothing."
        return "crashed", f"The launcher's job ended early. {cause}"

    def _launch(self, launcher: Launcher, overrides: list[str]) -> None:
        try:
            self.failure = launcher.launch([overrides], initial_job_idx=0)[0].return_value
        except Exception as error:  # each launcher has its own
            self.failure = error


class Placement:
    """Starts runs, `parallel` at a time."""

    def __init__(self, context: HydraContext, config: DictConfig, parallel: int) -> None:
        self._context, self._config = context, config
        self._local = config.hydra.launcher._target_.endswith(".BasicLauncher")
        self.is_here = self._local or config.hydra.launcher._target_.endswith(".LocalLauncher")
        self._gpus = devices.gpus() if self._local and parallel != 1 else []
        self._held: dict[Path, list[str]] = {}
        self._parallel = parallel
        self._jobs: list[Job] = []
        _check_settings(config.hydra.launcher)

    def slots(self, processes: int) -> int:
        return self._parallel or max(1, len(self._gpus) // processes)

    def start(self, folder: RunFolder, spec: RunSpec, saves: bool) -> Worker | Job:
        """A run that `saves` is given the time to write a checkpoint when it is stopped."""
        variables = {} if saves else {GRACE_VARIABLE: "0"}
        at_once = self.slots(spec.train.processes)
        if self.is_here and at_once > 1:
            threads = devices.threads_for_each(at_once * spec.train.processes)
            variables["OMP_NUM_THREADS"] = str(threads)
        if not self._local:
            self._jobs.append(self._submit(folder, variables))
            return self._jobs[-1]
        if self._gpus and spec.device != "cpu":
            load = Counter(gpu for gpus in self._held.values() for gpu in gpus)
            idlest = sorted(self._gpus, key=lambda gpu: load[gpu])[: spec.train.processes]
            self._held[folder.path] = idlest
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(idlest)
        return Worker(folder, variables)

    def check_launcher(self) -> None:
        """A launcher that fails before any job has started would fail every trial alike."""
        failure = next((job.failure for job in self._jobs if job.failure), None)
        if failure and not any(job.has_started() for job in self._jobs):
            raise BadInput(
                f"The launcher could not start a job: {brief(failure)} "
                "Check hydra.launcher's settings; the same command then continues the sweep."
            )

    def release(self, folder: RunFolder) -> None:
        self._held.pop(folder.path, None)

    def _submit(self, folder: RunFolder, variables: dict[str, str]) -> Job:
        """The launcher saves its config beside the job, so that holds no storage password."""
        place = str(folder.path.absolute())
        kept = [o for o in self._config.hydra.overrides.hydra if "hydra.sweeper" not in o]
        config = OmegaConf.masked_copy(copy.deepcopy(self._config), ["hydra"])
        with open_dict(config):
            config.hydra.sweeper = {}
            config.hydra.sweep.dir = place.replace("${", "\\${")
            config.hydra.overrides.hydra, config.hydra.overrides.task = kept, []
            config.hydra.job.override_dirname = ""
        lease = Path(place, f"{_LEASE}-{uuid.uuid4().hex}")
        task = functools.partial(_supervise, lease, variables)
        launcher = Plugins.instance().instantiate_launcher(self._context, task, config)
        return Job(folder, lease, launcher, [f"hydra.sweep.dir={literal(place)}"])


def _check_settings(launcher: DictConfig) -> None:
    for key in ("tasks_per_node", "nodes"):
        if (count := launcher.get(key, 1)) != 1:
            raise BadInput(
                f"hydra.launcher.{key}={count} would start {count} workers in one run's folder. "
                "Leave it at 1. For several GPUs in a run set train.processes, and for several "
                "runs at once hydra.sweeper.parallel."
            )
    if launcher._target_.endswith(".SlurmLauncher") and not shutil.which("srun"):
        raise BadInput(
            "hydra/launcher=submitit_slurm needs Slurm, and srun is not on PATH. Run this on the "
            "cluster's login node, or try it here with hydra/launcher=submitit_local."
        )


def _is_timeout(error: BaseException) -> bool:
    """submitit says so only in the text: of its signal handler's error, or of Slurm's state."""
    return any(sign in str(error) for sign in ("because: timed-out", "state: TIMEOUT"))


def _take_up_again(folder: RunFolder) -> bool:
    """Have a requeued job go on from its checkpoint, or else start over. False if it is done."""
    if is_measured(folder) or folder.is_being_run():
        return False
    if folder.last_checkpoint() or folder.curves():
        folder.write_spec(folder.read_spec().with_values({"resume": str(folder.path)}))
    return True


def _supervise(lease: Path, variables: dict[str, str], config: DictConfig) -> Exception | None:
    """What a launcher's job runs: the worker, for as long as the sweep lives and wants it.

    If this process is killed, the worker notices, and saves by itself.
    """
    folder = RunFolder(lease.parent)
    try:
        sweep = Owner(**json.loads(lease.read_bytes()))
    except FileNotFoundError:
        return None
    if sweep.is_alive() is False or not _take_up_again(folder):
        return None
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
        if not stamp or sweep.is_alive() is False or time.monotonic() - seen_at > SILENCE_S:
            worker.stop("The sweep stopped it, or was killed.")
        if warnings.count:
            worker.stop(JOB_TIMEOUT, "timeout")
        time.sleep(10 * POLL_S)
    for number, handler in handlers.items():
        signal.signal(number, handler)
        if number in warnings.numbers and callable(handler) and not is_measured(folder):
            try:
                signal.raise_signal(number)
            except Exception as refusal:  # to requeue. Raised, Hydra would print it as an error
                return refusal
    return None
