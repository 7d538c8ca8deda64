"""The process behind `grpo_frontier.run`: `run --json` for one run, with refusals in JSON too."""

import os
import signal
import sys
import threading
import time
from typing import NoReturn

from grpo_frontier.cli import guarded
from grpo_frontier.cli.options import carry_out, read_config_options
from grpo_frontier.cli.running import run_parser
from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.console.outcome import Outcome
from grpo_frontier.lab.runs import launch

_POLL_S = 0.2


def run(words: list[str]) -> int:
    return carry_out(lambda: _outcome(words), as_json=True)


def _outcome(words: list[str]) -> Outcome:
    try:
        return launch.run(*_read(words), multirun=False)
    except BadInput as error:
        return Outcome(2, {"bad_input": True, "message": str(error)})


def _read(words: list[str]) -> tuple[Composer, list[str]]:
    def refuse(message: str) -> NoReturn:
        raise BadInput(f"{message[:1].upper()}{message[1:]}.")

    def refuse_printing(*_: object) -> NoReturn:
        refuse("--help, --version and --cfg only print, so they are for the command line")

    parser = run_parser()
    vars(parser).update(error=refuse, exit=refuse_printing)  # argparse would end the process
    given, composer = read_config_options(parser, words)
    if given.cfg:
        refuse_printing()
    if given.multirun or composer.is_sweep(given.overrides):
        cause = "-m" if given.multirun else f"the config {composer.name}, or hydra.mode,"
        raise BadInput(
            f"grpo_frontier.run makes one run, and {cause} asks for a sweep. Call it once for "
            f"each setting, or use the command line: {terminal.command('run', *words)}"
        )
    return composer, given.overrides


def _stop_when_gone(caller: int) -> None:
    while os.getppid() == caller:
        time.sleep(_POLL_S)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_when_gone, args=(int(sys.argv[1]),), daemon=True).start()
    sys.exit(guarded(run, sys.argv[2:]))
