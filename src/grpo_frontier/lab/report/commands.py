"""The commands that the page offers. They are for any machine, so they name no output folder."""

import shlex

from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.console.terminal import clean
from grpo_frontier.lab.report.settings import Setting

_FOR_MEASURING = ("train.steps=", "train.save_model=", "task.eval_size=", "probe.", "model.init=")


def for_this_shell(setting: Setting) -> str:
    """The one command that keeps the output folder, and names the program as this shell does."""
    return terminal.command("run", *_words(setting))


def again(setting: Setting) -> str:
    return _command(_words(setting))


def training(setting: Setting) -> str:
    """Where the run could not learn, without what made it a mere measurement."""
    if _trains(setting):
        return again(setting)
    idle = () if setting.spec.train.lr else ("train.lr=",)
    task = ("task=", "task.") if setting.spec.task.name == "synthetic" else ()
    return _command(_words(setting, *_FOR_MEASURING, *idle, *task))


def _trains(setting: Setting) -> bool:
    """Whether its overrides train. A fit's do: only its trials ran the synthetic task."""
    run = setting.runs[0]
    if not run.is_fit:
        return setting.can_learn
    is_synthetic = {"task=synthetic", "task.name=synthetic"}.intersection(run.overrides)
    return bool(run.spec.train.lr) and not is_synthetic


def _words(setting: Setting, *without: str) -> list[str]:
    dropped = (*without, "resume=", *(["seed="] if setting.seeds[1:] and setting.finished else []))
    run = setting.runs[0 if setting.finished else -1]
    return [word for word in run.overrides if not word.startswith(dropped)]


def _command(given: list[str]) -> str:
    kept = (clean(word) for word in given if not word.startswith("output_dir="))
    return clean(shlex.join(["grpo-frontier", "run", *kept]))
