"""Where a sweep's runs go: to this machine's GPUs, or through a Hydra launcher (submitit)."""

import copy
import shutil
import time
from collections import Counter
from typing import Self

from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict

from grpo_frontier.errors import BadInput, brief
from grpo_frontier.lab.config.gpus import gpus
from grpo_frontier.lab.config.overrides import literal
from grpo_frontier.lab.runs import devices
from grpo_frontier.lab.runs.process import POLL_S, Worker
from grpo_frontier.lab.sweep.jobs import Job, Launch, Task
from grpo_frontier.records import RunFolder, RunResult
from grpo_frontier.records.stops import GRACE_VARIABLE, SignalLog
from grpo_frontier.spec import RunSpec


class Dispatcher:
    """Starts runs, and on leaving its context lets those still going save and end."""

    def __init__(
        self, context: HydraContext, config: DictConfig, parallel: int, signals: SignalLog
    ) -> None:
        self._context, self._config, self._signals = context, config, signals
        self._parallel = parallel
        self._local = config.hydra.launcher._target_.endswith(".BasicLauncher")
        self.is_here = self._local or config.hydra.launcher._target_.endswith(".LocalLauncher")
        self._gpus = gpus() if self._local and parallel != 1 else []
        self._running: dict[Worker | Job, list[str]] = {}  # each with the GPUs that it was given
        self._jobs: list[Job] = []
        _check_settings(config.hydra.launcher)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for worker in self._running:
            worker.stop("The command that started it failed.")
        for worker in self._running:
            while worker.poll() is None:
                if self._signals.insists:
                    worker.kill()
                time.sleep(POLL_S)

    def slots(self, processes: int) -> int:
        return self._parallel or max(1, len(self._gpus) // processes)

    def start(self, folder: RunFolder, spec: RunSpec, saves: bool) -> Worker | Job:
        """A run that `saves` is given the time to write a checkpoint when it is stopped."""
        variables = {} if saves else {GRACE_VARIABLE: "0"}
        at_once = self.slots(spec.train.processes)
        if self.is_here and at_once > 1:
            threads = devices.threads_for_each(at_once * spec.train.processes)
            variables["OMP_NUM_THREADS"] = str(threads)
        load = Counter(gpu for gpus in self._running.values() for gpu in gpus)
        wanted = 0 if spec.device == "cpu" else spec.train.processes
        if idlest := sorted(self._gpus, key=lambda gpu: load[gpu])[:wanted]:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(idlest)
        worker: Worker | Job
        if self._local:
            worker = Worker(folder, variables)
        else:
            worker = Job(folder, variables, lambda task: self._launcher(folder, task))
            self._jobs.append(worker)
        self._running[worker] = idlest
        return worker

    def poll(self, worker: Worker | Job) -> RunResult | None:
        """Pass Ctrl-C on to the worker. Returns its result, once it has ended."""
        if self._signals.count:
            worker.stop(self._signals.reason)
        if self._signals.insists:
            worker.kill()
        if result := worker.poll():
            del self._running[worker]
        return result

    def check_launcher(self) -> None:
        """A launcher that fails before any job has started would fail every trial alike."""
        failure = next((job.failure for job in self._jobs if job.failure), None)
        if failure and not any(job.has_started() for job in self._jobs):
            raise BadInput(
                f"The launcher could not start a job: {brief(failure)} "
                "Check hydra.launcher's settings; the same command then continues the sweep."
            )

    def _launcher(self, folder: RunFolder, task: Task) -> Launch:
        """The launcher saves its config beside the job, so that holds no storage password."""
        place = str(folder.path.absolute())
        kept = [o for o in self._config.hydra.overrides.hydra if "hydra.sweeper" not in o]
        config = OmegaConf.masked_copy(copy.deepcopy(self._config), ["hydra"])
        with open_dict(config):
            config.hydra.sweeper = {}
            config.hydra.sweep.dir = place.replace("${", "\\${")
            config.hydra.overrides.hydra, config.hydra.overrides.task = kept, []
            config.hydra.job.override_dirname = ""
        launcher = Plugins.instance().instantiate_launcher(self._context, task, config)
        return lambda: launcher.launch([[f"hydra.sweep.dir={literal(place)}"]], 0)[0].return_value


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
