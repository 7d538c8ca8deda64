"""The process behind `grpo_frontier.run`, `sweep` and `predict`: --json, with refusals too."""

import argparse
import difflib
import json
import os
import re
import shutil
import signal
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn, get_origin

from grpo_frontier.api.command import REQUEST, STEP_MARK, STOP
from grpo_frontier.cli import guarded, running
from grpo_frontier.cli.options import carry_out, read_config_options
from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.config.overrides import KEYS, parse, with_objects_in, written
from grpo_frontier.lab.console.outcome import Outcome
from grpo_frontier.lab.console.progress import RunProgress
from grpo_frontier.lab.runs import launch
from grpo_frontier.records import stops
from grpo_frontier.records.files import keep_objects

_POLL_S = 0.05
_NUMBERS = (int, float, int | None, float | None)
# What TRL and PEFT write where the list here is empty.
_FOR_EMPTY = {"report_to": "none", "lora.targets": "all-linear"}


def answer(command: str, words: list[str], settings: Mapping[str, Any]) -> int:
    return carry_out(lambda: _outcome(command, words, settings), as_json=True)


def _outcome(command: str, words: list[str], settings: Mapping[str, Any]) -> Outcome:
    try:
        words = [*words, *as_words(settings, sweeps=command != "run")]
        parser = running.predict_parser() if command == "predict" else running.run_parser()
        given, composer = _read(parser, words)
        if isinstance(model := settings.get("model"), str) and _is_hub_id(model, composer):
            given.overrides = [re.sub("^model=", "model.name=", text) for text in given.overrides]
        if command == "predict":
            return running.predicted(given, composer)
        if command == "sweep":
            overrides = _with_lasting_objects(composer, given.overrides)
            return launch.run(composer, overrides, multirun=True, as_json=True)
        if given.multirun or composer.is_sweep(given.overrides):
            cause = "-m" if given.multirun else f"the config {composer.name}, or hydra.mode,"
            raise BadInput(
                f"grpo_frontier.run makes one run, and {cause} asks for a sweep. "
                "Call grpo_frontier.sweep."
            )
        return launch.run(composer, given.overrides, multirun=False)
    except BadInput as error:
        return Outcome(2, {"bad_input": True, "message": str(error)})


def as_words(settings: Mapping[str, Any], sweeps: bool) -> list[str]:
    return [word for key, value in settings.items() for word in _words(key, value, sweeps)]


def _words(key: str, value: Any, sweeps: bool) -> list[str]:
    """One entry of a dict of settings, as it would be typed."""
    if key.startswith("-"):
        return [key] * value if isinstance(value, bool) else [key, str(value)]
    if key.startswith("hydra."):
        is_new = key.startswith(("hydra.sweeper.compare.", "hydra.sweeper.params."))
        return [f"{'++' * is_new}{written(key, value)}"]
    is_axis = sweeps and isinstance(value, list) and bool(value)
    if is_axis and (key == "preset" or get_origin(KEYS.get(key)) is list):
        is_axis = any(isinstance(item, list) for item in value)
    values = value if is_axis else [value]
    if get_origin(KEYS.get(key)) is list:  # one item stands for a list of one
        lists = (x if isinstance(x, list) else [x] for x in values)
        values = [[] if x in ([None], [_FOR_EMPTY.get(key)]) else x for x in lists]
    # Text in place of a number is in Hydra's grammar, as "interval(1e-6, 1e-4)" is.
    texts = (
        x if isinstance(x, str) and KEYS.get(key) in _NUMBERS else written(key, x)[len(key) + 1 :]
        for x in values
    )
    return [f"{key}={','.join(texts)}"]


def _read(parser: argparse.ArgumentParser, words: list[str]) -> tuple[argparse.Namespace, Composer]:
    def refuse(message: str) -> NoReturn:
        raise BadInput(f"{message[:1].upper()}{message[1:]}.")

    def refuse_printing(*_: object) -> NoReturn:
        refuse("--help, --version and --cfg only print, so they are for the command line")

    vars(parser).update(error=refuse, exit=refuse_printing)  # argparse would end the process
    given, composer = read_config_options(parser, words)
    if getattr(given, "cfg", None):
        refuse_printing()
    return given, composer


def _is_hub_id(model: str, composer: Composer) -> bool:
    """As gpt2 is. A name that is close to an option is a slip, and gets the usual hint."""
    options = composer.loader.get_group_options("model")
    return "/" in model or not difflib.get_close_matches(model, options)


def _with_lasting_objects(composer: Composer, overrides: list[str]) -> list[str]:
    """A sweep's commands name its objects, so those move out of the caller's temporary folder."""
    values = composer.values([text for text in overrides if not parse(text).is_sweep_override()])
    folder = Path(values["output_dir"]).expanduser()
    keep_objects(values, folder)
    return with_objects_in(overrides, folder)


def _send_step(step: dict[str, Any]) -> None:
    with suppress(OSError):  # the caller is gone
        print(f"{STEP_MARK}{json.dumps(step)}\n", end="", file=sys.stderr, flush=True)


def _watch(caller: int, stop: Path) -> None:
    """Stops this process's runs when `on_step` asks for that, and when the caller is gone."""
    while os.getppid() == caller:
        if stop.exists():
            stop.unlink()
            stops.NAMES[signal.SIGUSR1] = "on_step"  # only now, since Slurm sends it too
            os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(_POLL_S)
    os.kill(os.getpid(), signal.SIGTERM)


def _main(arguments: list[str]) -> int:
    caller, scratch = int(arguments[0]), Path(arguments[1])
    asked = json.loads((scratch / REQUEST).read_text())
    if asked["wants_steps"]:
        RunProgress.listener, RunProgress.prints_steps = _send_step, not asked["draws_bar"]
        signal.signal(signal.SIGUSR1, lambda *_: None)  # it may come when the run has just ended
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        threading.Thread(target=_watch, args=(caller, scratch / STOP), daemon=True).start()
        return answer(asked["command"], asked["words"], asked["settings"])
    finally:
        if os.getppid() != caller:  # it was killed, and cannot clear up
            shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    sys.exit(guarded(_main, sys.argv[1:]))
