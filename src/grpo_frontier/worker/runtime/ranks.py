"""Starting the other processes of a run on this machine. Under torchrun, it starts them itself."""

import os
import signal
import subprocess
import sys
import time

from grpo_frontier.errors import BadInput
from grpo_frontier.records import RunFolder
from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.runtime.machine import usable_cores

PARENT_VARIABLE = "GRPO_FRONTIER_PARENT"
STORE_VARIABLE = "GRPO_FRONTIER_STORE"


class Ranks:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._store = folder.path.resolve() / ".rendezvous"
        self._children: list[subprocess.Popen[bytes]] = []
        self._launched = "TORCHELASTIC_RUN_ID" in os.environ or STORE_VARIABLE in os.environ
        if not self._launched:  # a scheduler's variables describe its own tasks, not this run
            os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        self.is_first = os.environ["RANK"] == "0"
        # The process that the run must not outlive. One started by hand has none, as under nohup.
        launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else 0
        self.parent = int(os.environ.pop(PARENT_VARIABLE, launcher))

    def start(self, spec: RunSpec) -> None:
        count = spec.train.processes
        if self._launched and (size := int(os.environ["WORLD_SIZE"])) != count:
            raise BadInput(
                f"torchrun started {size} processes, and the spec has train.processes={count}. "
                "Make them equal."
            )
        if self._launched or count == 1:
            return
        self._store.unlink(missing_ok=True)
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // count)))
        os.environ.update({STORE_VARIABLE: str(self._store), "WORLD_SIZE": str(count)})
        command = [sys.executable, "-m", "grpo_frontier.worker", str(self._folder.spec_file)]
        for rank in map(str, range(1, count)):
            own = {"RANK": rank, "LOCAL_RANK": rank, PARENT_VARIABLE: str(os.getpid())}
            self._children.append(subprocess.Popen(command, env=os.environ | own))

    def failure(self, wait: float = 0.0) -> str | None:
        """How a process that we started has failed, if one has or does within `wait` seconds."""
        deadline = time.monotonic() + wait
        while self._children:
            for rank, child in enumerate(self._children, 1):
                if code := child.poll():
                    how = f"signal {signal.Signals(-code).name}" if code < 0 else f"status {code}"
                    return f"The process of rank {rank} ended with {how}."
            if time.monotonic() >= deadline:
                break
            time.sleep(0.02)
        return None

    def stop(self) -> None:
        for child in self._children:
            child.kill()
            child.wait()
        if self._children:
            self._store.unlink(missing_ok=True)
