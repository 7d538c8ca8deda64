"""Where a run may stop: only while it samples, when the weights are those of a whole step.

Every step and every evaluation begins by sampling, so a stop that is asked for in an update takes
effect just after it. All processes leave at the same place, whichever of them was asked.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from grpo_frontier.worker.runtime.interrupter import Stopped
from grpo_frontier.worker.runtime.world import World


class SafeStop:
    def __init__(self, world: World, steps_done: int) -> None:
        self._world, self._interrupter = world, world.interrupter
        self.whole_step = self.saved_step = steps_done

    @contextmanager
    def saving(self, save: Callable[[int], None]) -> Iterator[None]:
        """Around the run. If it is stopped, every process calls `save` with the last whole step."""
        try:
            yield
        except Stopped:
            self._world.announce_stop()
            if self.whole_step > self.saved_step:
                save(self.whole_step)
            self._world.gather([])  # a process that ends takes the others with it
            raise

    @contextmanager
    def droppable(self) -> Iterator[None]:
        """Around work that changes no weight, and whose only collective is `World.gather`."""
        interrupter = self._interrupter
        self._meet()  # after which the first process is known to have written its checkpoint
        interrupter.flags.has_unsaved = self.whole_step > self.saved_step
        try:
            interrupter.is_allowed = True
            yield
        except Exception as error:
            if interrupter.is_asked:  # the same signal may have killed a reward's process
                raise Stopped from error
            raise
        finally:
            interrupter.is_allowed = False
        # The watchdog sets `asked` and then reads this, so one of us sees what the other wrote.
        interrupter.flags.has_unsaved = True
        self._meet()

    def _meet(self) -> None:
        self._interrupter.check()
        self._world.gather([])
