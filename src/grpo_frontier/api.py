"""Running from Python.

Hydra and MLflow keep their state in the interpreter, and signals belong to its main thread. So the
whole command runs in a process of its own, and the caller's interpreter imports neither.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from grpo_frontier.errors import BadInput
from grpo_frontier.records import RunResult

_MODULE = "grpo_frontier.cli.for_python"


def run(overrides: Iterable[str] = ()) -> RunResult:
    """One run, given the words that follow `grpo-frontier run`. Its progress goes to stderr.

    Raises `BadInput`. A run that fails in another way is returned, with that `status`. A
    `KeyboardInterrupt` stops the run as Ctrl-C does, and is raised again once the run has saved.
    """
    words = _checked(overrides)
    with tempfile.TemporaryFile() as output:
        with subprocess.Popen(
            [sys.executable, "-P", "-m", _MODULE, str(os.getpid()), *words],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONIOENCODING": "utf-8"},
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # or a terminal's Ctrl-C would reach it twice, and so kill it
        ) as command:
            last_line = _follow(command)
        output.seek(0)
        answer = output.read()
    if not answer:
        raise RuntimeError(f"The run ended with code {command.returncode}. {last_line}".rstrip())
    document = json.loads(answer)
    if document["bad_input"]:
        raise BadInput(document["message"])
    folder = Path(document.pop("folder"))
    return RunResult(**document).found_in(folder)


def _checked(overrides: Iterable[str]) -> list[str]:
    example = 'as in run(["model=tiny", "train.steps=2"])'
    if isinstance(overrides, str | dict) or not isinstance(overrides, Iterable):
        raise BadInput(f"run takes a list of overrides, {example}, and got {overrides!r}.")
    words = list(overrides)
    for word in words:
        if not isinstance(word, str) or "\0" in word:
            raise BadInput(f"Each override must be text without a NUL, {example}: {word!r} is not.")
    return words


def _follow(command: "subprocess.Popen[str]") -> str:
    """Pass on what it prints, until it ends. Returns the last line."""
    assert command.stderr is not None
    line = ""
    try:
        for line in command.stderr:
            print(line, end="", file=sys.stderr, flush=True)
    except KeyboardInterrupt:
        command.send_signal(signal.SIGINT)
        _follow(command)
        raise
    except BaseException:
        command.terminate()
        raise
    return line.strip()
