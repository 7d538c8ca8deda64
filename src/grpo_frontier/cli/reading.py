"""The commands that read run folders."""

from functools import partial
from pathlib import Path

from grpo_frontier.cli.options import add_json, add_output_dir, carry_out, command_parser
from grpo_frontier.lab.results import gate
from grpo_frontier.spec.run import TRACKERS


def report(words: list[str]) -> int:
    from grpo_frontier.lab.report.noise import Noise

    parser = command_parser(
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
    parser.add_argument(
        "--share-text",
        action="store_true",
        help="put the runs' error messages and notices on the page; they can quote your data",
    )
    add_output_dir(parser, "where the runs and reports/ are")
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

    return report(given.folders, given.to, given.output_dir, noise, given.share_text)


def samples(words: list[str]) -> int:
    from grpo_frontier.lab.runs.show_samples import Choice, show_samples

    parser = command_parser(
        "samples", "Show a run's prompts, completions and rewards, early beside late."
    )
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run folder; the run may still be going")
    add("--split", choices=("held_out", "train"), help="default: held_out, once evaluated twice")
    add(
        "--step",
        type=int,
        action="append",
        default=[],
        metavar="N",
        help="a step to show; repeat it for several (default: the first and the last)",
    )
    add("-n", "--count", type=int, default=8, metavar="N", help="rows; 0 is all (%(default)s)")
    add("--search", default="", metavar="TEXT", help="only rows that hold this, in any case")
    add("--failed", action="store_true", help="only rows whose last reward is below 1")
    add("--full", action="store_true", help="do not shorten long texts")
    given = parser.parse_args(words)
    if given.count < 0:
        parser.error("-n must be 0 or more")
    choice = Choice(given.split, given.step, given.count, given.search, given.failed, given.full)
    return show_samples(given.run, choice)


def ui(words: list[str]) -> int:
    from grpo_frontier.lab.tracking.ui import serve

    parser = command_parser(
        "ui", "Serve the MLflow UI on 127.0.0.1, and print the link to the runs."
    )
    add_output_dir(parser)
    parser.add_argument("--port", type=int, help="default: the first free one from 5000")
    given = parser.parse_args(words)
    return serve(given.output_dir, given.port)


def sync(words: list[str]) -> int:
    from grpo_frontier.lab.results.shareable import SHARE_TEXT
    from grpo_frontier.lab.tracking.sync import sync

    parser = command_parser(
        "sync",
        "Copy run folders into MLflow, and into the trackers in each run's report_to. Only the\n"
        f"output folder's MLflow gets samples, logs and messages, unless {SHARE_TEXT}=1.",
    )
    parser.add_argument(
        "folders",
        nargs="*",
        type=Path,
        help="runs, or folders of them (default: the output folder)",
    )
    add_output_dir(parser)
    parser.add_argument(
        "--report-to",
        action="append",
        default=[],
        choices=TRACKERS,
        help="also copy the runs that were made without this tracker",
    )
    given = parser.parse_intermixed_args(words)
    return sync(given.folders, given.output_dir, given.report_to)


def check_gate(words: list[str]) -> int:
    parser = command_parser(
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
    add_json(parser)
    given = parser.parse_args(words)
    tolerances = gate.Tolerances(**{name: getattr(given, name) for name in gate.MEANINGS})
    command = partial(gate.check, given.baseline, given.run, tolerances, given.strict)
    return carry_out(command, given.json)
