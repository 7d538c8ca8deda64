"""The commands that the page offers. They are for any machine, so they name no output folder."""

import re
import shlex
from collections import defaultdict
from collections.abc import Sequence

from grpo_frontier.lab.config import presets
from grpo_frontier.lab.config.overrides import literal
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.console.terminal import clean
from grpo_frontier.lab.report.measures import MEMORY
from grpo_frontier.lab.report.settings import Setting
from grpo_frontier.lab.results.comparison import REWARD
from grpo_frontier.spec import RunSpec

_FOR_MEASURING = ("train.steps=", "train.save_model=", "task.eval_size=", "probe.", "model.init=")
_COMPARISON = (
    "train.save_model=false",
    "hydra.sweeper.resolution=0.05",
    "hydra.sweeper.tune=[train.lr]",
    f"hydra.sweeper.minimize=[{MEMORY}]",
    f"hydra.sweeper.maximize=[{REWARD}]",
)
_MOST_SWEEPS, _MOST_COMPARED = 3, 16


def for_this_shell(setting: Setting) -> str:
    """The one command that keeps the output folder, and names the program as this shell does."""
    try:
        return terminal.command("run", *_words(setting))
    except UnicodeEncodeError:  # a setting holds a character that no shell can pass
        return again(setting)


def again(setting: Setting) -> str:
    return _command(_words(setting))


def training(setting: Setting) -> str:
    """Where the run could not learn, without what made it a mere measurement."""
    return _command(_training_words(setting))


def measuring_reward(settings: Sequence[Setting]) -> list[str]:
    """For each amount of work, a sweep that sets these lossy settings beside an exact one."""
    by_work = defaultdict(list)
    for setting in settings:
        by_work[str(setting.trial.work)].append(setting)
    return [_comparison(group[:_MOST_COMPARED]) for group in [*by_work.values()][:_MOST_SWEEPS]]


def _comparison(settings: list[Setting]) -> str:
    dropped = ("seed=", "output_dir=", "task.eval_size=0", "train.save_model=", "budget.")
    too_few = {f"train.steps={steps}" for steps in range(RunSpec().train.steps)}  # to show reward
    named = {
        _name(s): [w for w in _training_words(s) if not (w.startswith(dropped) or w in too_few)]
        for s in settings
    }
    named = {"exact": _made_exact(settings[0], next(iter(named.values())))} | named
    shared = [word for word in named["exact"] if all(word in own for own in named.values())]
    entries = []
    for name, own in named.items():
        line = shlex.join(word for word in own if word not in shared)
        # Hydra's own single quotes are right too, but a shell makes them hard to read.
        quoted = literal(line) if re.search(r'["\\$]', line) else f'"{line}"'
        entries.append(f"+hydra.sweeper.compare.{name}={quoted}")
    return _command(["-m", *shared, *entries, *_COMPARISON])


def _name(setting: Setting) -> str:
    is_a_key = re.fullmatch(r"[A-Za-z][\w-]*", setting.name, re.ASCII) and setting.name != "exact"
    return setting.name if is_a_key else f"lossy{setting.number}"


def _made_exact(setting: Setting, given: list[str]) -> list[str]:
    """Its overrides without what makes it lossy, and without the learning rate that suits that."""
    keys = {*setting.lossy, *(key.partition(".")[0] for key in setting.lossy), "train.lr"}
    keys.discard("model")  # that option chooses the weights, and not how they train
    kept = [word for word in given if word.partition("=")[0] not in keys]
    exact = [exact for word in kept for exact in _without_minimal(word)]
    # Where a GPU is at hand, 16 bits are the default.
    return [*exact, "model.dtype=float32"] if "model.dtype" in setting.lossy else exact


def _without_minimal(word: str) -> list[str]:
    if "minimal" not in (named := presets.names_in(word)):
        return [word]
    others = [name for name in named if name != "minimal"]
    return [f"preset={presets.as_value(others)}"] if others else []


def _trains(setting: Setting) -> bool:
    """Whether its overrides train. A fit's do: only its trials ran the synthetic task."""
    run = setting.runs[0]
    if not run.is_fit:
        return setting.can_learn
    is_synthetic = {"task=synthetic", "task.name=synthetic"}.intersection(run.overrides)
    return bool(run.spec.train.lr) and not is_synthetic


def _training_words(setting: Setting) -> list[str]:
    if _trains(setting):
        return _words(setting)
    idle = () if setting.spec.train.lr else ("train.lr=",)
    task = ("task=", "task.") if setting.spec.task.name == "synthetic" else ()
    return _words(setting, *_FOR_MEASURING, *idle, *task)


def _words(setting: Setting, *without: str) -> list[str]:
    dropped = (*without, "resume=", *(["seed="] if setting.seeds[1:] else []))
    return [word for word in setting.runs[0].overrides if not word.startswith(dropped)]


def _command(given: list[str]) -> str:
    kept = (clean(word) for word in given if not word.startswith("output_dir="))
    return clean(shlex.join(["grpo-frontier", "run", *kept]))
