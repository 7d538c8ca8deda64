"""The options that several commands share."""

import argparse
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

from grpo_frontier import __version__
from grpo_frontier.errors import BadInput
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.console.outcome import Outcome
from grpo_frontier.spec import RunSpec

if TYPE_CHECKING:
    from grpo_frontier.lab.config.composer import Composer


def command_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"grpo-frontier {command}".strip(),
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"grpo-frontier {__version__}")
    return parser


def add_config_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="Hydra overrides")
    parser.add_argument(
        "-cn", "--config-name", action="append", metavar="NAME", help="a sweep, or your YAML file"
    )
    parser.add_argument(
        "-cd", "--config-dir", action="append", metavar="DIR", help="a folder of your own configs"
    )


def read_config_options(
    parser: argparse.ArgumentParser, words: list[str]
) -> tuple[argparse.Namespace, "Composer"]:
    from grpo_frontier.lab.config.composer import Composer
    from grpo_frontier.lab.config.loader import BASE_CONFIG

    given, unknown = parser.parse_known_intermixed_args(words)
    names, folders = given.config_name or [BASE_CONFIG], given.config_dir or [None]
    for flag, values in (("-cn", names), ("-cd", folders)):
        if len(set(values)) > 1:
            raise BadInput(
                f"{flag} is given more than once ({', '.join(values)}), and takes one value. To "
                "combine configs, list them under `defaults:` in a YAML file of your own."
            )
    composer = Composer.open(names[0], folders[0] and Path(folders[0]))
    if unknown:
        flag = unknown[0].partition("=")[0]
        raise BadInput(
            f"There is no option {flag}; --help lists them. Settings are written key=value. "
            + composer.key_hint(flag.lstrip("-"))
        )
    return given, composer


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json", action="store_true", help="print the result as JSON, and all else on stderr"
    )


def carry_out(command: Callable[[], Outcome], as_json: bool) -> int:
    """Returns the exit code. Under --json, stdout gets the document and nothing else."""
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        code, document = command()
    if as_json:
        terminal.print_json(document)
    return code


def add_output_dir(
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
