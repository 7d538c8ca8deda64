"""What stops a run, and how long it then has to save. The command and the worker both read it."""

import ctypes
import math
import os
import signal
import sys
import time

from grpo_frontier.errors import BadInput
from grpo_frontier.spec import RunSpec

GRACE_VARIABLE = "GRPO_FRONTIER_GRACE_S"
WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)  # Slurm's, of a job's time limit or its preemption
NAMES = {signal.SIGINT: "Ctrl-C", signal.SIGHUP: "SIGHUP: its terminal was closed"}
_USUAL_GRACE_S = 300
_PR_SET_PDEATHSIG = 1
_ECHO_S = 0.05  # one stop may come twice, as when it is sent to a whole group and passed on too


def stop_signals() -> list[signal.Signals]:
    """Those that interrupt a run. SIGHUP does not where it is ignored, as under nohup."""
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, *hangup]


def stopped_by(number: int) -> str:
    """The message of a run that this signal interrupted."""
    known = signal.Signals(number)
    return f"Stopped by {NAMES.get(known, known.name)}."


def killed_by(number: int) -> str:
    """The message of a run whose worker died of this signal."""
    name = next((known.name for known in signal.Signals if known == number), f"signal {number}")
    message = f"The worker was killed by {name}."
    if number == signal.SIGKILL:
        message += (
            " The system does that when memory runs out; with budget.host_gib set, a run stops "
            "first and names the phase."
        )
    return message


def grace_seconds(spec: RunSpec, environment: dict[str, str] | None = None) -> float:
    """The time to finish a step and write a checkpoint. With 0, a stop writes none."""
    text = (environment or os.environ).get(GRACE_VARIABLE) or str(_USUAL_GRACE_S)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise BadInput(f"{GRACE_VARIABLE}={text} must be a number of seconds, 0 or more.")
    return seconds if spec.train.checkpoint_on_stop and not spec.eval.only else 0


def die_with_parent() -> None:
    """Only Linux offers it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def with_warnings() -> list[signal.Signals]:
    """The signals that stop a run, and those with which Slurm warns of a job's end."""
    return [*stop_signals(), *WARNINGS]


class SignalLog:
    """The signals that a process has got. `note` is their handler."""

    def __init__(self) -> None:
        self.numbers: list[int] = []
        self._last_at = -math.inf

    def note(self, number: int, frame: object = None) -> None:
        now = time.monotonic()
        if now - self._last_at > _ECHO_S:
            self.numbers.append(number)
        self._last_at = now

    @property
    def count(self) -> int:
        return len(self.numbers)

    @property
    def reason(self) -> str:
        """Names the first of them."""
        return stopped_by(self.numbers[0]) if self.numbers else ""

    @property
    def insists(self) -> bool:
        """Only a person does. A scheduler sends several signals, and still wants the checkpoint."""
        return signal.SIGINT in self.numbers[1:]
