"""Where a run may stop, and saving its last whole step when it stops or fails.

A run stops only while it samples. Every step and every evaluation begins by sampling, so a stop
that is asked for in an update takes effect just after it. All processes leave at the same place,
whichever of them was asked.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from grpo_frontier.worker.runtime.interrupter import Stopped
from grpo_frontier.worker.runtime.world import World


class SafeStop:
    def __init__(
        self, world: World, steps_done: int, is_whole: Callable[[], bool], write: Callable[[], None]
    ) -> None:
        """`is_whole` says that the weights are those of `whole_step`, and `write` saves them."""
        self._world, self._interrupter = world, world.interrupter
        self._is_whole, self._write = is_whole, write
        self.whole_step = self.saved_step = steps_done
        self.is_alone, self._is_sampling, self._is_saving = world.size == 1, False, False

    @property
    def has_unsaved(self) -> bool:
        return self.whole_step > self.saved_step

    def can_leave(self) -> bool:
        """Whether the run could end here and still save its last whole step.

        Outside sampling, other processes may wait in a collective that this one would never join.
        """
        return (self.is_alone or self._is_sampling) and self._is_whole() and not self._is_saving

    def save(self) -> None:
        """Every process calls it."""
        if self.has_unsaved:
            self._is_saving = True
            self._write()
            self.saved_step, self._is_saving = self.whole_step, False

    def leave(self) -> None:
        """Tell the other processes that the run ends, and save together."""
        self._world.announce_stop()
        self.save()
        # All wait here, since the first process to exit would end those that are still saving.
        self._world.gather([])

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Around work that changes no weight, and whose only collective is `World.gather`."""
        interrupter, self._is_sampling = self._interrupter, True
        self._meet()  # after which the first process is known to have written its checkpoint
        interrupter.flags.has_unsaved = self.has_unsaved
        try:
            interrupter.is_allowed = True
            yield
        except Exception as error:
            if interrupter.flags.signal:  # the same signal may have killed a reward's process
                raise Stopped from error
            raise
        finally:
            interrupter.is_allowed = False
        # The watchdog sets `signal` and then reads this, so one of us sees what the other wrote.
        interrupter.flags.has_unsaved = True
        self._meet()
        self._is_sampling = False

    def _meet(self) -> None:
        if self._interrupter.flags.signal:
            raise Stopped
        self._world.gather([])
