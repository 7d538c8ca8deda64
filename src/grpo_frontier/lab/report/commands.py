"""The commands that the page offers. They are for any machine, so they name no output folder."""

import shlex
from collections.abc import Sequence

from grpo_frontier.lab.config.overrides import literal
from grpo_frontier.lab.console.terminal import clean
from grpo_frontier.lab.report.measures import MEMORY
from grpo_frontier.lab.report.settings import Setting
from grpo_frontier.lab.results.comparison import REWARD
from grpo_frontier.spec import RunSpec, flatten

_FOR_MEASURING = ("train.steps=", "train.save_model=", "task.eval_size=", "probe.", "model.init=")
_EXACT_OPTIONS = {
    "head": "fused",
    "entropy": "exact",
    "lora": "none",
    "optimizer": "adamw",
    "preset": "none",
}
_COMPARISON = (
    "train.save_model=false",
    "hydra.sweeper.seeds=[0,1,2]",
    "hydra.sweeper.tune=[train.lr]",
    f"hydra.sweeper.minimize=[{MEMORY}]",
    f"hydra.sweeper.maximize=[{REWARD}]",
)
_MOST_COMPARISONS = 3


def again(setting: Setting) -> str:
    return _command(_words(setting))


def training(setting: Setting) -> str | None:
    """Where the run could not learn: the command without what made it a mere measurement."""
    return None if setting.can_learn else _command(_training_words(setting))


def measuring_reward(settings: Sequence[Setting]) -> list[str]:
    """Sweeps that set lossy settings beside exact ones. Those that vary the same keys share one."""
    sweeps: dict[tuple[str, ...], tuple[list[str], dict[str, list[str]]]] = {}
    dropped = ("seed=", "task.eval_size=0", "train.save_model=", "train.lr=", "budget.")
    for setting in settings:
        words = [word for word in _training_words(setting) if not word.startswith(dropped)]
        causes = _causes(setting, words)
        fixed = [word for word in words if word.partition("=")[0] not in causes]
        _, values = sweeps.setdefault(tuple(causes), (fixed, {key: [] for key in causes}))
        for key, pair in causes.items():
            values[key] += pair
    return [
        _command(
            [
                "-m",
                *fixed,
                *(f"{k}={','.join(dict.fromkeys(v))}" for k, v in values.items()),
                *_COMPARISON,
            ]
        )
        for fixed, values in list(sweeps.values())[:_MOST_COMPARISONS]
    ]


def _causes(setting: Setting, words: list[str]) -> dict[str, tuple[str, str]]:
    """The overrides that make it lossy, each with an exact value and its own."""
    typed = {key: value for key, _, value in (word.partition("=") for word in words)}
    defaults, causes = flatten(RunSpec().to_dict()), {}
    for key, value in setting.lossy.items():
        option = key.partition(".")[0]
        if key in typed:
            chosen = None
        elif option in typed and key in (f"{option}.name", "lora.rank"):
            chosen = option
        else:
            chosen = "preset" if typed.get("preset") == "minimal" else None
        if chosen in _EXACT_OPTIONS:
            causes[chosen] = _EXACT_OPTIONS[chosen], typed[chosen]
        elif value != defaults[key]:
            causes[key] = literal(defaults[key]), literal(value)
    return causes


def _training_words(setting: Setting) -> list[str]:
    if setting.can_learn:
        return _words(setting)
    idle = () if setting.spec.train.lr else ("train.lr=",)
    task = ("task=", "task.") if setting.spec.task.name == "synthetic" else ()
    return _words(setting, *_FOR_MEASURING, *idle, *task)


def _words(setting: Setting, *without: str) -> list[str]:
    dropped = (*without, "output_dir=", "resume=", *(["seed="] if setting.seeds[1:] else []))
    return [word for word in setting.runs[0].overrides if not word.startswith(dropped)]


def _command(words: list[str]) -> str:
    return clean(shlex.join(["grpo-frontier", "run", *words]))
