"""What the watchdog and the training process tell each other, in memory that both see."""

import mmap


class _Byte:
    def __init__(self, place: int) -> None:
        self._place = place

    def __get__(self, flags: "StopFlags", owner: type) -> int:
        return flags.memory[self._place]

    def __set__(self, flags: "StopFlags", value: int) -> None:
        flags.memory[self._place] = value


class StopFlags:
    # From the watchdog.
    asked = _Byte(0)  # save the last whole step, and end
    must_end = _Byte(1)  # end now, with nothing saved
    # From the training process.
    has_unsaved = _Byte(2)  # ending now would lose work
    signal = _Byte(3)  # the number of a stop signal that was sent to it directly

    def __init__(self) -> None:
        self.memory = mmap.mmap(-1, 4)
