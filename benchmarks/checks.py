"""Running one check in a process of its own, so that its crash or hang loses no other."""

import contextlib
import signal
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import psutil

ROOT = Path(__file__).parents[1]
_GRACE_SECONDS = 5  # for pytest to write down what it has found so far


@dataclass(frozen=True)
class Check:
    name: str
    covers: str
    seconds: float  # it is stopped after that long
    tests: Path | None = None  # a file for pytest
    command: tuple[str, ...] = ()  # or else, Python's arguments


@dataclass(frozen=True)
class Outcome:
    verdict: str  # passed, skipped, FAILED, CRASHED or TIMED OUT
    details: str
    seconds: float
    output: str

    @property
    def is_bad(self) -> bool:
        return self.verdict not in ("passed", "skipped")


def run_check(check: Check, scratch: Path) -> Outcome:
    """`scratch` is an empty folder. It should be on a disk, which `offload=disk` insists on."""
    log, results = scratch / "output.txt", scratch / "results.xml"
    arguments = check.command or (
        *("-m", "pytest", str(check.tests), "-v", "--tb=short", "-m", "slow or not slow"),
        *("-p", "no:cacheprovider", f"--junitxml={results}", f"--basetemp={scratch / 'tests'}"),
        *("-o", f"faulthandler_timeout={0.8 * check.seconds}"),  # says where a test hangs
    )
    start = time.monotonic()
    code = _run([sys.executable, "-u", *arguments], log, check.seconds)
    seconds, output = time.monotonic() - start, log.read_text(errors="replace")
    counts, skips = _read_results(results)
    details = [", ".join(f"{count} {kind}" for kind, count in counts.items()), *skips]
    if code is None:
        verdict = "TIMED OUT"
        details.append(f"if it is only slow, use ARGS='--only {check.name} --patience 3'")
    elif code < 0:
        verdict = "CRASHED"
        details.append(f"signal {-code}")
    elif code:
        verdict = "FAILED"
    else:
        verdict = "passed" if check.command or counts["passed"] else "skipped"
    return Outcome(verdict, "; ".join(filter(None, details)), seconds, output)


def _run(command: list[str], log: Path, seconds: float) -> int | None:
    """The exit code, or None if it had to be stopped."""
    with log.open("wb") as file:
        process = subprocess.Popen(
            command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=file, stderr=subprocess.STDOUT
        )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        if process.poll() is None:
            _stop(process)


def _stop(process: subprocess.Popen[bytes]) -> None:
    """With its workers, which would keep the GPU's memory from the next check."""
    family = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGINT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE_SECONDS)
    for member in (process, *family):
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):  # a stuck driver can hold it for good
        process.wait(_GRACE_SECONDS)


def _read_results(file: Path) -> tuple[Counter[str], list[str]]:
    """How many tests ended in each way, and the reasons for skipping."""
    counts: Counter[str] = Counter()
    reasons: Counter[str] = Counter()
    with contextlib.suppress(OSError, ElementTree.ParseError):
        for case in ElementTree.parse(file).iterfind(".//testcase[@name]"):
            if case.find("failure") is not None or case.find("error") is not None:
                counts["failed"] += 1
            elif (skipped := case.find("skipped")) is not None:
                reasons[skipped.get("message", "")] += 1
            else:
                counts["passed"] += 1
    return counts, [f"{count} skipped: {reason}" for reason, count in reasons.items()]
