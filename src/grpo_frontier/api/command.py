"""A command in a process of its own, and its steps in the caller's.

Hydra and MLflow keep their state in the interpreter, and signals belong to its main thread. So the
caller's interpreter imports neither, and only reads what the command prints.
"""

import html
import inspect
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from grpo_frontier.api.request import Overrides, request
from grpo_frontier.errors import BadInput
from grpo_frontier.records import RunFolder

OnStep = Callable[[int, dict[str, float]], object] | Callable[[int, dict[str, float], Path], object]

STEP_MARK = "\x1e"  # before a step's JSON, on stderr; the command spells it out in any other text
REQUEST, STOP = "request.json", "stop"  # files in the temporary folder of a call
_MODULE = "grpo_frontier.cli.for_python"


def carry_out(
    command: str, overrides: Overrides, *options: str, on_step: OnStep | None = None, **given: Any
) -> dict[str, Any]:
    """The command's JSON document."""
    steps = _Steps(on_step)
    with tempfile.TemporaryDirectory(prefix="grpo-frontier-") as name:
        scratch = Path(name).absolute()
        words, settings = request(overrides, given, scratch)
        asked: dict[str, Any] = {
            "command": command,
            "words": [*words, *options],
            "settings": settings,
        }
        asked |= {"wants_steps": bool(on_step or steps.display), "draws_bar": bool(steps.display)}
        (scratch / REQUEST).write_text(json.dumps(asked))
        with (scratch / "answer.json").open("w+b") as output:
            with subprocess.Popen(
                [sys.executable, "-P", "-m", _MODULE, str(os.getpid()), scratch],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.PIPE,
                env=os.environ | {"PYTHONIOENCODING": "utf-8"},
                encoding="utf-8",
                errors="replace",
                start_new_session=True,  # or a terminal's Ctrl-C would reach it twice, and kill it
            ) as process:
                last_line = _follow(process, steps, scratch)
            output.seek(0)
            answer = output.read()
    if not answer:
        raise RuntimeError(f"The command ended with code {process.returncode}. {last_line}".strip())
    document: dict[str, Any] = json.loads(answer)
    if steps.error:
        steps.error.add_note(f"This stopped the {command} in {document.get('folder')}.")
        raise steps.error
    if document.get("bad_input"):
        where = f" The run is in {document['folder']}." if document.get("folder") else ""
        raise BadInput(f"{document['message']}{where}")
    if command == "run" and steps.asked_to_stop and document["status"] == "interrupted":
        return _finished_early(document)
    return document


def _finished_early(stopped: dict[str, Any]) -> dict[str, Any]:
    """A resume that has no step left to take saves the model, and scores it."""
    folder, steps = stopped["folder"], stopped["steps"]
    if RunFolder(folder).last_checkpoint() != steps:  # as with train.checkpoint_on_stop=false
        return stopped
    print(f"Finishing the run at step {steps}, as on_step asked.", file=sys.stderr)
    return carry_out("run", {"resume": folder, "train.steps": steps})


class _Steps:
    """Shows each step in a notebook, and passes it to `on_step` until that stops the run."""

    def __init__(self, on_step: OnStep | None) -> None:
        self._on_step: Callable[..., object] | None = on_step
        self._argument_count = 0 if on_step is None else _argument_count(on_step)
        self.asked_to_stop = False
        self.error: Exception | None = None
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        self.display = sys.modules["IPython.display"].display if hasattr(shell, "kernel") else None
        self._bars: dict[str, Any] = {}

    def stops_at(self, step: dict[str, Any]) -> bool:
        if self.display:
            self._draw(self.display, step)
        if not self._on_step:
            return False
        try:
            arguments = step["step"], step["metrics"], Path(step["folder"])
            answer = self._on_step(*arguments[: self._argument_count])
            self.asked_to_stop = isinstance(answer, str) and answer == "stop"
            if not self.asked_to_stop:
                return False
        except Exception as error:
            self.error = error
        self._on_step = None
        return True

    def _draw(self, display: Callable[..., Any], step: dict[str, Any]) -> None:
        bar = f'<progress value="{step["step"]}" max="{step["steps"]}"></progress> '
        shown = {"text/html": bar + html.escape(step["line"]), "text/plain": step["line"]}
        if step["folder"] in self._bars:
            self._bars[step["folder"]].update(shown, raw=True)
        else:
            self._bars[step["folder"]] = display(shown, raw=True, display_id=True)


def _argument_count(on_step: OnStep) -> int:
    for count in () if inspect.iscoroutinefunction(on_step) else (2, 3):
        try:
            inspect.signature(on_step).bind(*range(count))
        except TypeError:
            continue
        except ValueError:  # a built-in such as print has no signature
            pass
        return count
    raise BadInput(
        "on_step= must be a function of (step, metrics) or of (step, metrics, folder), and not an "
        "async one."
    )


def _follow(process: "subprocess.Popen[str]", steps: _Steps, scratch: Path) -> str:
    """Pass on what it prints, until it ends. Returns the last line."""
    assert process.stderr is not None
    last = ""
    try:
        for line in process.stderr:
            text, _, step = line.partition(STEP_MARK)
            last = text or last
            print(text, end="", file=sys.stderr, flush=True)
            if step and steps.stops_at(json.loads(step)):
                (scratch / STOP).touch()
    except KeyboardInterrupt:
        process.send_signal(signal.SIGINT)
        _follow(process, _Steps(None), scratch)
        raise
    except BaseException:
        process.terminate()
        raise
    return last.strip()
