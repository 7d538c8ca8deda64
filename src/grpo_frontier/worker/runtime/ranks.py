"""Starting the other processes of a run on this machine. Under torchrun, it starts them itself.

They are children of the first rank's watchdog, where a reward that ends its children misses them.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping

from grpo_frontier.errors import BadInput
from grpo_frontier.records import RunFolder
from grpo_frontier.worker.runtime.machine import usable_cores

PARENT_VARIABLE = "GRPO_FRONTIER_PARENT"
STORE_VARIABLE = "GRPO_FRONTIER_STORE"


class Ranks:
    def __init__(self, folder: RunFolder, count: int) -> None:
        self._folder, self.count = folder, count
        self._store = folder.path.resolve() / ".rendezvous"
        self._children: list[subprocess.Popen[bytes]] = []
        self._launched = "TORCHELASTIC_RUN_ID" in os.environ or STORE_VARIABLE in os.environ
        if not self._launched:  # a scheduler's variables describe its own tasks, not this run
            os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        self.is_first = os.environ["RANK"] == "0"
        # The process that the run must not outlive. One started by hand has none, as under nohup.
        launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else 0
        self.parent = int(os.environ.pop(PARENT_VARIABLE, launcher))
        if not self._launched and count > 1:
            os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // count)))
            os.environ.update({STORE_VARIABLE: str(self._store), "WORLD_SIZE": str(count)})

    def check_count(self) -> None:
        if (size := int(os.environ["WORLD_SIZE"])) != self.count:
            raise BadInput(
                f"torchrun started {size} processes, and the spec has "
                f"train.processes={self.count}. Make them equal."
            )

    def forget_earlier_meeting(self) -> None:
        if not self._launched:
            self._store.unlink(missing_ok=True)

    def start(self) -> None:
        if self._launched:
            return
        command = [sys.executable, "-m", "grpo_frontier.worker", str(self._folder.spec_file)]
        for rank in map(str, range(1, self.count)):
            own = {"RANK": rank, "LOCAL_RANK": rank, PARENT_VARIABLE: str(os.getpid())}
            self._children.append(subprocess.Popen(command, env=os.environ | own))

    def failure(self, codes: Mapping[int, int]) -> str | None:
        """How a rank has failed, if one has, given the exit code of each process that has ended."""
        for rank, child in enumerate(self._children, 1):
            if code := codes.get(child.pid):
                how = f"signal {signal.Signals(-code).name}" if code < 0 else f"status {code}"
                return f"The process of rank {rank} ended with {how}."
        return None

    def ask_to_stop(self) -> None:
        """So that they drop their sampling too, and this rank need not wait for it."""
        for child in self._children:
            child.terminate()

    def stop(self) -> None:
        for child in self._children:
            child.kill()
            child.wait()
        if self._children:
            self._store.unlink(missing_ok=True)
