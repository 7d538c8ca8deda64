"""The command line. Each command imports what it needs, so that help and mistakes are quick."""

import argparse
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from grpo_frontier import __version__
from grpo_frontier.errors import BadInput
from grpo_frontier.files import is_disk_full
from grpo_frontier.lab.console import interrupt, terminal
from grpo_frontier.lab.results import gate
from grpo_frontier.spec import RunSpec
from grpo_frontier.spec.fields import suggest

if TYPE_CHECKING:
    from grpo_frontier.lab.config.composer import Composer

_OVERVIEW = """\
Measure what each GRPO setting costs in memory, time and accuracy.

commands:
  run      train and measure: one run, a grid (-m) or a ready sweep (-cn)
  report   write one page that says which setting to run, with plots and a table
  ui       open the runs in MLflow
  preview  show a task's prompts and rewards, without loading the model's weights
  gate     compare a run with a baseline, and fail on a regression
  sync     rebuild MLflow from run folders

Start with `grpo-frontier run`. Every command has its own --help."""

_RUN_EXAMPLES = """\
examples:
  {run}
      train the default model and measure it
  {run} model=tiny train.steps=3
      the same in seconds, with no download
  {run} -m entropy=exact,topk entropy.k=64,256
      a grid; the same command continues it after a kill
  {run} -cn fit budget.host_gib=2.2
      find the fastest settings that fit a budget
  {run} resume=outputs/runs/<run> train.steps=40
      continue from the last checkpoint

groups:
{groups}

sweeps, for -cn:
{sweeps}

--cfg job lists every key. The files in {conf} say what each means."""


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit code: 0, 1 for a failure or a regression, 2 for bad input, 130 on Ctrl-C."""
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        with warnings.catch_warnings():
            if not sys.warnoptions:
                warnings.simplefilter("ignore")  # the libraries' own; -W shows them
            if words and words[0] in _COMMANDS:
                return _COMMANDS[words[0]](words[1:])
            return _overview(words)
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
    if words and not words[0].startswith("-"):
        if "=" in words[0]:
            raise BadInput(f"Name the command first: {terminal.command('run', *words)}")
        raise BadInput(f"Unknown command {words[0]}. {suggest(words[0], list(_COMMANDS))}")
    parser = _parser("", _OVERVIEW)
    parser.usage = "%(prog)s [-h] [--version] command ..."
    parser.parse_args(words)
    parser.print_help()
    return 0


def _run(words: list[str]) -> int:
    from grpo_frontier.lab.runs import launch

    parser = _parser(
        "run", "Train with GRPO in a fresh process, and measure memory, time and error."
    )
    _add_config_options(parser)
    parser.add_argument("-m", "--multirun", action="store_true", help="run each value of key=a,b")
    parser.add_argument(
        "-c", "--cfg", choices=("job", "hydra"), help="print the run's or the sweep's settings"
    )
    if {"-h", "--help"} & set(words):
        parser.epilog = _run_examples()
    given, composer = _read_config_options(parser, words)
    if given.cfg:
        return launch.show(composer, given.overrides, given.cfg)
    return launch.run(composer, given.overrides, given.multirun)


def _preview(words: list[str]) -> int:
    from grpo_frontier.lab.runs import launch

    parser = _parser("preview", "Show prompts as the model will see them, and what answers earn.")
    _add_config_options(parser)
    given, composer = _read_config_options(parser, words)
    return launch.preview(composer, given.overrides)


def _report(words: list[str]) -> int:
    from grpo_frontier.lab.report.noise import Noise

    parser = _parser(
        "report",
        "Write one HTML page that names the settings with the least memory, time and numerical\n"
        "error, with its plots as PNGs and its table as CSV. A sweep writes its own as it ends.",
    )
    parser.add_argument(
        "folders",
        nargs="*",
        type=Path,
        help="sweeps, runs, or folders of them (default: the latest sweep, or else all runs)",
    )
    parser.add_argument(
        "--to",
        type=Path,
        metavar="DIR",
        help="where to write (default: the one sweep's or run's folder, or else under reports/)",
    )
    _add_output_dir(parser, "where the runs and reports/ are")
    for name in ("memory", "time"):
        parser.add_argument(
            f"--{name}-noise",
            type=float,
            default=getattr(Noise, name),
            metavar="X",
            help=f"a difference in {name} within this share counts as none (%(default)s)",
        )
    given = parser.parse_intermixed_args(words)
    noise = Noise(given.memory_noise, given.time_noise)

    from grpo_frontier.lab.report.write import report

    return report(given.folders, given.to, given.output_dir, noise)


def _ui(words: list[str]) -> int:
    from grpo_frontier.lab.tracking.ui import serve

    parser = _parser("ui", "Serve the MLflow UI on 127.0.0.1, and print the link to the runs.")
    _add_output_dir(parser)
    parser.add_argument("--port", type=int, help="default: the first free one from 5000")
    given = parser.parse_args(words)
    return serve(given.output_dir, given.port)


def _sync(words: list[str]) -> int:
    from grpo_frontier.lab.tracking.sync import sync

    parser = _parser("sync", "Copy run folders into MLflow. Runs that are already there are kept.")
    parser.add_argument(
        "folders",
        nargs="*",
        type=Path,
        help="runs, or folders of them (default: the output folder)",
    )
    _add_output_dir(parser)
    given = parser.parse_intermixed_args(words)
    return sync(given.folders, given.output_dir)


def _gate(words: list[str]) -> int:
    parser = _parser(
        "gate", "Exit 1 if RUN is worse than BASELINE, and 2 if they cannot be compared."
    )
    for name in ("baseline", "run"):
        parser.add_argument(
            name, type=Path, metavar=name.upper(), help="a result.json or its folder"
        )
    for name, meaning in gate.MEANINGS.items():
        default = getattr(gate.Tolerances, name)
        parser.add_argument(
            f"--{name}", type=float, default=default, metavar="X", help=f"{meaning} ({default})"
        )
    parser.add_argument("--strict", action="store_true", help="fail if any check is skipped")
    given = parser.parse_args(words)
    tolerances = gate.Tolerances(**{name: getattr(given, name) for name in gate.MEANINGS})
    return gate.check(given.baseline, given.run, tolerances, given.strict)


def _parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"grpo-frontier {command}".strip(),
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"grpo-frontier {__version__}")
    return parser


def _add_config_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="Hydra overrides")
    parser.add_argument(
        "-cn", "--config-name", action="append", metavar="NAME", help="a sweep, or your YAML file"
    )
    parser.add_argument(
        "-cd", "--config-dir", action="append", metavar="DIR", help="a folder of your own configs"
    )


def _read_config_options(
    parser: argparse.ArgumentParser, words: list[str]
) -> tuple[argparse.Namespace, "Composer"]:
    from grpo_frontier.lab.config.composer import BASE_CONFIG, Composer

    given, unknown = parser.parse_known_intermixed_args(words)
    names, folders = given.config_name or [BASE_CONFIG], given.config_dir or [None]
    if len(set(names)) > 1:
        raise BadInput(
            f"-cn is given more than once ({', '.join(names)}), and takes one config. To combine "
            "them, list both under `defaults:` in a YAML file of your own."
        )
    if len(set(folders)) > 1:
        raise BadInput(
            f"-cd is given more than once ({', '.join(folders)}). Put your configs in one folder."
        )
    composer = Composer.open(names[0], folders[0] and Path(folders[0]))
    if unknown:
        flag = unknown[0].partition("=")[0]
        raise BadInput(
            f"There is no option {flag}; --help lists them. Settings are written key=value. "
            + composer.key_hint(flag.lstrip("-"))
        )
    return given, composer


def _add_output_dir(
    parser: argparse.ArgumentParser,
    meaning: str = "where mlflow.db is, unless MLFLOW_TRACKING_URI is set",
) -> None:
    parser.add_argument(
        "--output-dir",
        type=Path,
        default=Path(RunSpec.output_dir),
        metavar="DIR",
        help=f"{meaning} (default: %(default)s)",
    )


def _run_examples() -> str:
    from grpo_frontier.lab.config.composer import config_root

    conf = config_root() / "conf"
    groups = [
        f"  {group.name:<12}{', '.join(sorted(file.stem for file in group.glob('*.yaml')))}"
        for group in sorted(conf.iterdir())
        if group.is_dir() and group.name != "hydra"
    ]
    sweeps = [
        f"  {file.stem:<12}{file.read_text().splitlines()[0].lstrip('# ')}"
        for file in sorted((config_root() / "sweeps").glob("*.yaml"))
    ]
    return _RUN_EXAMPLES.format(
        run=terminal.command("run"), groups="\n".join(groups), sweeps="\n".join(sweeps), conf=conf
    ).replace("%", "%%")


_COMMANDS: dict[str, Callable[[list[str]], int]] = {
    "run": _run,
    "report": _report,
    "ui": _ui,
    "preview": _preview,
    "gate": _gate,
    "sync": _sync,
}
