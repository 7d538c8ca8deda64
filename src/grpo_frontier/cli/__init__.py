"""The command line. Each command imports what it needs, so that help and mistakes are quick."""

import os
import sys
import warnings
from collections.abc import Callable, Sequence

from grpo_frontier.cli import reading, running
from grpo_frontier.cli.options import command_parser
from grpo_frontier.errors import BadInput
from grpo_frontier.lab.console import interrupt, terminal
from grpo_frontier.lab.console.garbage import seldom_collected
from grpo_frontier.records.files import is_disk_full
from grpo_frontier.spec.fields import suggest

_OVERVIEW = """\
Measure what each GRPO setting costs in memory, time and accuracy.

commands:
  run      train and measure: one run, a grid (-m) or a ready sweep (-cn)
  predict  work out a run's memory and time before it runs, for this machine or any GPU
  eval     score a model, an adapter or a run folder on a task, without training
  export   save the model of a run's checkpoint, without training further
  samples  show a run's prompts, completions and rewards, early beside late
  report   write one page that says which setting to run, with plots and a table
  ui       open the runs in MLflow
  preview  show a task's prompts and rewards, without loading the model's weights
  gate     compare a run with a baseline, and fail on a regression
  sync     rebuild MLflow from run folders

Start with `grpo-frontier run`. Every command has its own --help.
For tab completion in bash: eval "$(grpo-frontier -sc install=bash)\""""


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit code: 0, 1 for a failure or a regression, 2 for bad input, 130 on Ctrl-C."""
    words = list(sys.argv[1:] if argv is None else argv)
    if words and words[0] in _COMMANDS:
        return guarded(_COMMANDS[words[0]], words[1:])
    return guarded(_overview, words)


@seldom_collected()
def guarded(command: Callable[[list[str]], int], words: list[str]) -> int:
    """Carry out a command, and turn what is no bug into one line and an exit code."""
    try:
        with warnings.catch_warnings():
            if not sys.warnoptions:
                warnings.simplefilter("ignore")  # the libraries' own; -W shows them
            return command(words)
    except BadInput as error:
        terminal.complain(str(error))
        return 2
    except KeyboardInterrupt:
        return interrupt.EXIT_CODE
    except BrokenPipeError:  # as in `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:  # a full disk, or a folder that cannot be written
        where = f": {error.filename}" if error.filename else f", working in {os.getcwd()}"
        fix = " Free some space, and run the same command again." if is_disk_full(error) else ""
        terminal.complain(f"{error.strerror or error}{where}.{fix}")
        return 1


def _overview(words: list[str]) -> int:
    if words and words[0] in ("-sc", "--shell-completion"):
        from grpo_frontier.cli.completion import complete

        return complete(words[1:], _COMMANDS)
    if words and not words[0].startswith("-"):
        if "=" in words[0]:
            raise BadInput(f"Name the command first: {terminal.command('run', *words)}")
        raise BadInput(f"Unknown command {words[0]}. {suggest(words[0], list(_COMMANDS))}")
    parser = command_parser("", _OVERVIEW)
    parser.usage = "%(prog)s [-h] [--version] command ..."
    parser.parse_args(words)
    parser.print_help()
    return 0


_COMMANDS: dict[str, Callable[[list[str]], int]] = {
    "run": running.run,
    "predict": running.predict,
    "eval": running.evaluate,
    "export": running.export,
    "samples": reading.samples,
    "report": reading.report,
    "ui": reading.ui,
    "preview": running.preview,
    "gate": reading.check_gate,
    "sync": reading.sync,
}
