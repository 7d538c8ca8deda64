"""Which of a run's ranks this worker runs: all of them, or the one that torchrun gave it."""

import os

from grpo_frontier.errors import BadInput
from grpo_frontier.records import RunFolder
from grpo_frontier.worker.runtime.machine import usable_cores

PARENT_VARIABLE = "GRPO_FRONTIER_PARENT"
STORE_VARIABLE = "GRPO_FRONTIER_STORE"


class Ranks:
    def __init__(self, folder: RunFolder, count: int) -> None:
        under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
        # The process that the run must not outlive. One started by hand has none, as under nohup.
        self.parent = int(os.environ.pop(PARENT_VARIABLE, os.getppid() if under_torchrun else 0))
        self.count, self.own = count, range(count)
        self._store = folder.path.resolve() / ".rendezvous"
        # Otherwise RANK and WORLD_SIZE describe a scheduler's own tasks, and not this run.
        if under_torchrun or STORE_VARIABLE in os.environ:
            if (size := int(os.environ["WORLD_SIZE"])) != count:
                raise BadInput(
                    f"torchrun started {size} processes, and the spec has "
                    f"train.processes={count}. Make them equal."
                )
            self.own = range(rank := int(os.environ["RANK"]), rank + 1)

    def become(self, rank: int) -> None:
        """Set the variables of a new training process, before it imports torch."""
        if len(self.own) == self.count:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(self.count))
        if len(self.own) > 1:
            os.environ[STORE_VARIABLE] = str(self._store)
            os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // self.count)))

    def remove_store(self) -> None:
        """The file by which the ranks find each other."""
        if len(self.own) > 1:
            self._store.unlink(missing_ok=True)
