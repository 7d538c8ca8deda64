"""Where a sweep's runs go: to this machine's GPUs, or through a Hydra launcher (submitit)."""

import copy
import functools
import json
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import psutil
from hydra.core.plugins import Plugins
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict

from grpo_frontier.lab.config.overrides import literal
from grpo_frontier.lab.runs import devices
from grpo_frontier.lab.runs.process import POLL_S, Worker
from grpo_frontier.lab.sweep.owner import SILENCE_S, Owner
from grpo_frontier.lab.tracking.live import brief
from grpo_frontier.records import RunFolder, RunResult, write_json
from grpo_frontier.spec import RunSpec

_LEASE = ".lease"  # a job goes on only while its sweep keeps touching this file
_RENEW_S = 5


class Job:
    """A run handed to a Hydra launcher. It talks to the sweep through the run's folder alone."""

    def __init__(self, folder: RunFolder, launcher: Launcher, overrides: list[str]) -> None:
        self.folder = folder
        self._lease = folder.path / _LEASE
        write_json(self._lease, asdict(Owner.me()))
        self._renew_at = 0.0
        self._failure = "It returned nothing."
        self._stop_reason: str | None = None
        self._abandoned = False
        # A launch blocks until its jobs end, and raises if one is killed: so one launch a run.
        self._thread = threading.Thread(
            target=self._launch, args=(launcher, overrides), daemon=True
        )
        self._thread.start()

    def poll(self) -> RunResult | None:
        if self._thread.is_alive() and not self._abandoned:
            if self._stop_reason is None and time.monotonic() > self._renew_at:
                self._renew_at = time.monotonic() + _RENEW_S
                self._lease.touch()
            return None
        self._lease.unlink(missing_ok=True)
        if self._stop_reason:
            return self.folder.conclude("interrupted", self._stop_reason)
        return self.folder.conclude("crashed", f"The launcher's job ended early. {self._failure}")

    def stop(self, reason: str) -> None:
        self._stop_reason = reason
        self._lease.unlink(missing_ok=True)
        self._abandoned |= not self.folder.events_file.exists()  # queued; it will end at once

    def kill(self) -> None:
        self.stop(self._stop_reason or "The sweep stopped.")
        self._abandoned = True

    close = kill

    def _launch(self, launcher: Launcher, overrides: list[str]) -> None:
        try:
            launcher.launch([overrides], initial_job_idx=0)[0].return_value  # noqa: B018 (raises)
        except Exception as error:  # each launcher has its own
            self._failure = brief(error)


class Placement:
    """Starts runs, `parallel` at a time."""

    def __init__(self, context: HydraContext, config: DictConfig, parallel: int) -> None:
        self._context, self._config = context, config
        self._local = config.hydra.launcher._target_.endswith(".BasicLauncher")
        self._gpus = devices.gpus() if self._local and parallel != 1 else []
        self._held: dict[Path, list[str]] = {}
        self._parallel = parallel

    def slots(self, processes: int) -> int:
        return self._parallel or max(1, len(self._gpus) // processes)

    def start(self, folder: RunFolder, spec: RunSpec) -> Worker | Job:
        if not self._local:
            return self._submit(folder)
        if self._gpus and spec.device != "cpu":
            load = Counter(gpu for gpus in self._held.values() for gpu in gpus)
            idlest = sorted(self._gpus, key=lambda gpu: load[gpu])[: spec.train.processes]
            self._held[folder.path] = idlest
            return Worker(folder, {"CUDA_VISIBLE_DEVICES": ",".join(idlest)})
        if self._parallel > 1:  # threads beyond the cores would spend their time waiting
            threads = max(1, (psutil.cpu_count(logical=False) or 1) // self._parallel)
            return Worker(folder, {"OMP_NUM_THREADS": str(threads)})
        return Worker(folder)

    def release(self, folder: RunFolder) -> None:
        self._held.pop(folder.path, None)

    def _submit(self, folder: RunFolder) -> Job:
        """The launcher saves its config beside the job, so that holds no storage password."""
        place = str(folder.path.absolute())
        kept = [o for o in self._config.hydra.overrides.hydra if "hydra.sweeper" not in o]
        config = OmegaConf.masked_copy(copy.deepcopy(self._config), ["hydra"])
        with open_dict(config):
            config.hydra.sweeper = {}
            config.hydra.sweep.dir = place.replace("${", "\\${")
            config.hydra.overrides.hydra, config.hydra.overrides.task = kept, []
            config.hydra.job.override_dirname = ""
        task = functools.partial(_supervise, place)
        launcher = Plugins.instance().instantiate_launcher(self._context, task, config)
        return Job(folder, launcher, [f"hydra.sweep.dir={literal(place)}"])


def _supervise(place: str, config: DictConfig) -> None:
    """What a launcher's job runs: the worker, for as long as the sweep lives and wants it."""
    folder, lease = RunFolder(Path(place)), Path(place, _LEASE)
    try:
        sweep = Owner(**json.loads(lease.read_bytes()))
    except FileNotFoundError:
        return
    if sweep.is_alive() is False:
        return
    worker = Worker(folder)
    renewed, seen_at = 0.0, time.monotonic()
    try:
        while worker.poll() is None:
            stamp = None
            with suppress(FileNotFoundError):
                stamp = lease.stat().st_mtime
            if stamp and stamp != renewed:  # by this machine's clock, which may not be the sweep's
                renewed, seen_at = stamp, time.monotonic()
            if not stamp or sweep.is_alive() is False or time.monotonic() - seen_at > SILENCE_S:
                worker.stop("The sweep stopped it, or was killed.")
            time.sleep(10 * POLL_S)
    finally:
        worker.close()
