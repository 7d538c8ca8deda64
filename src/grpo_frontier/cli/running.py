"""The commands that take settings and start a worker."""

import argparse
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from grpo_frontier.cli.options import (
    add_config_options,
    add_json,
    carry_out,
    command_parser,
    read_config_options,
)
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.console.outcome import Outcome

if TYPE_CHECKING:
    from grpo_frontier.lab.config.composer import Composer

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
      continue from the last checkpoint; Ctrl-C leaves one

groups:
{groups}

sweeps, for -cn:
{sweeps}

--cfg job lists every key. The files in {conf} say what each means."""

_EVAL_EXAMPLES = """\
examples:
  {eval} outputs/runs/<run>
      repeat that run's last held-out reward, with its task, seed and sampling settings
  {eval} outputs/runs/<run>/best_model eval.samples=8 seed=1
      its best model, on new draws and with pass@8
  {eval} Qwen/Qwen3-0.6B task=file task.eval_path=test.jsonl eval.temperature=0
      any model or adapter, greedily, on your own rows"""

_PREDICT_EXAMPLES = """\
examples:
  {predict} model=qwen3_8b rollout.max_new_tokens=512 --gpu 'RTX 4090'
      whether that fits the card, and with which changes it would
  {predict} budget.host_gib=2.2
      the default run on this machine, against a budget
  {predict} model=qwen3_8b lora=r16 --gpu 16GB --max rollout.max_new_tokens
      the longest completion that fits, and the command that runs it
  {predict} model=qwen3_4b,qwen3_8b lora=r16 --gpu 16GB,24GB
      a table"""


def run_parser() -> argparse.ArgumentParser:
    parser = command_parser(
        "run", "Train with GRPO in a fresh process, and measure memory, time and error."
    )
    add_config_options(parser)
    parser.add_argument("-m", "--multirun", action="store_true", help="run each value of key=a,b")
    parser.add_argument(
        "-c", "--cfg", choices=("job", "hydra"), help="print the run's or the sweep's settings"
    )
    add_json(parser)
    return parser


def run(words: list[str]) -> int:
    from grpo_frontier.lab.runs import launch

    parser = run_parser()
    if {"-h", "--help"} & set(words):
        parser.epilog = _run_examples()
    given, composer = read_config_options(parser, words)
    if given.cfg:
        return launch.show(composer, given.overrides, given.cfg, given.json)
    command = partial(launch.run, composer, given.overrides, given.multirun, given.json)
    return carry_out(command, given.json)


def export(words: list[str]) -> int:
    from grpo_frontier.lab.runs.export import export

    parser = command_parser(
        "export", "Save the model of a run's checkpoint, without training further."
    )
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run folder, or a checkpoint or model in one")
    add("--checkpoint", type=Path, metavar="DIR", help="a copy of one (default: the run's latest)")
    add("--to", type=Path, metavar="DIR", help="a new folder (default: RUN/model-step-N)")
    add("--merge", action="store_true", help="one plain model: 16-bit from QLoRA, else float32")
    add(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="one plain model in this type; float32 has the master weights, and the others round",
    )
    given = parser.parse_args(words)
    return export(given.run, given.checkpoint, given.to, given.dtype, given.merge)


def evaluate(words: list[str]) -> int:
    from grpo_frontier.lab.runs import evaluate

    parser = command_parser(
        "eval", "Score a model, an adapter or a run folder on a task, without training."
    )
    add_config_options(parser)
    parser.usage = "%(prog)s [-h] [--json] [-cn NAME] [-cd DIR] [MODEL_OR_RUN] [key=value ...]"
    parser.epilog = _EVAL_EXAMPLES.format(eval=terminal.command("eval")).replace("%", "%%")
    add_json(parser)
    given, composer = read_config_options(parser, words)
    return carry_out(partial(evaluate.evaluate, composer, given.overrides), given.json)


def predict_parser() -> argparse.ArgumentParser:
    from grpo_frontier.lab.predict import largest
    from grpo_frontier.spec.cards import CARDS

    parser = command_parser(
        "predict", "Predict a run's memory and time without running it, and say what would fit."
    )
    add_config_options(parser)
    parser.epilog = _PREDICT_EXAMPLES.format(predict=terminal.command("predict")).replace("%", "%%")
    names = ", ".join(card.name for card in CARDS)
    parser.add_argument("--gpu", metavar="NAME", help=f"a size, as 24GB, or one of {names}")
    most = f"the largest value that fits, of {', '.join(largest.KEYS)}"
    parser.add_argument("--max", metavar="KEY", choices=largest.KEYS, help=most)
    lossy = parser.add_mutually_exclusive_group()
    lossy.add_argument("--exact", action="store_true", help="look for no lossy change")
    lossy.add_argument("--all", action="store_true", help="list every lossy change that would fit")
    add_json(parser)
    return parser


def predict(words: list[str]) -> int:
    given, composer = read_config_options(predict_parser(), words)
    return carry_out(partial(predicted, given, composer), given.json)


def predicted(given: argparse.Namespace, composer: "Composer") -> Outcome:
    from grpo_frontier.lab.predict import questions

    most_lossy = None if given.all else 0 if given.exact else 1
    return questions.answer(composer, given.overrides, given.gpu, given.max, most_lossy)


def preview(words: list[str]) -> int:
    from grpo_frontier.lab.runs import launch

    parser = command_parser(
        "preview", "Show prompts as the model will see them, and what answers earn."
    )
    add_config_options(parser)
    given, composer = read_config_options(parser, words)
    return launch.preview(composer, given.overrides)


def _run_examples() -> str:
    from grpo_frontier.lab.config.loader import config_root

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
