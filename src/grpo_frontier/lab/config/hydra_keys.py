"""Hydra's own settings: resolving those that are obeyed, and naming those that are not."""

import re
from collections.abc import Collection, Sequence

from omegaconf import DictConfig, OmegaConf

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.composer import Composer, plain_data
from grpo_frontier.lab.config.overrides import parse, uninterpolated

_FOLDER = "Each run gets a folder of its own under output_dir. Set output_dir=<folder> instead."
_VARIABLES = "Set the variable in your shell, which passes it on to each run."
_REFUSED = {
    "hydra.run.": _FOLDER,
    "hydra.sweep.": f"{_FOLDER} hydra.sweeper.name names the sweep's folder in it.",
    "hydra.job.chdir": "A run stays in the folder that it was started from. Leave it out.",
    "hydra.job.env_": _VARIABLES,
    "hydra.callbacks.": "Runs are made by a worker process, which calls no callback.",
}
_BOOKKEEPING = (
    *("hydra.mode", "hydra.searchpath", "hydra.runtime.", "hydra.overrides."),
    *("hydra.job.config_name", "hydra.job.override_dirname"),
)
_OF_A_SWEEP = ("hydra.sweeper.", "hydra.launcher.")
_OF_A_LAUNCHER = ("hydra.job.name", "hydra.job.chdir", "hydra.job.env_", "hydra.callbacks.")
_OF_ANOTHER_SWEEPER = ("hydra.sweep.", "hydra.job.", "hydra.callbacks.", "hydra.output_subdir")
_OURS = re.compile(r"\$\{(?!hydra\.)")  # a ${…} that is not one of Hydra's own settings
_NO_FOLDER = (".", "./", "", None, "${output_dir}")
# Values that ask for what happens anyway: no folder of Hydra's, and no change of folder.
_HARMLESS = {
    "hydra.run.dir": _NO_FOLDER,
    "hydra.sweep.dir": _NO_FOLDER,
    "hydra.sweep.subdir": _NO_FOLDER,
    "hydra.output_subdir": (None,),
    "hydra.job.chdir": (False, None),
}


def unused(composer: Composer, overrides: Sequence[str], is_sweep: bool) -> list[str]:
    """Notices for settings without effect. Raises `BadInput` for those that a user relies on."""
    changes = composer.hydra_changes(overrides)
    obeyed: tuple[str, ...] = _OF_A_SWEEP
    if "hydra.launcher._target_" in changes:
        obeyed += _OF_A_LAUNCHER
    if "hydra.sweeper._target_" in changes:
        obeyed += _OF_ANOTHER_SWEEPER
    idle = [
        key
        for key, value in changes.items()
        if not key.startswith(_BOOKKEEPING + (obeyed if is_sweep else ()))
        and value not in _HARMLESS.get(key, ())
    ]
    for key in idle:
        for start, fix in _REFUSED.items():
            if key.startswith(start) and not key.startswith(obeyed):
                raise BadInput(f"{key} has no effect here. {fix}")
    sections = dict.fromkeys(re.sub(r"^(hydra\.(job\.)?\w+).*", r"\1", key) for key in idle)
    return [
        f"{name} has no effect on a single run. Add -m to sweep."
        if f"{name}." in _OF_A_SWEEP
        else f"{name} has no effect here."
        for name in sections
    ]


def sweep_config(composer: Composer, overrides: Sequence[str]) -> DictConfig:
    """Hydra's config for a sweep, in which ${seed} is the seed that the overrides give."""
    config = composer.config(overrides)
    given = [parse(text) for text in overrides if not parse(text).is_hydra_override()]
    fixed = [str(item.input_line) for item in given if not item.is_sweep_override()]
    values = composer.values(fixed)

    changes = composer.hydra_changes(overrides)
    space = {key.removeprefix("hydra.sweeper.params.") for key in changes} - changes.keys()
    last = dict.fromkeys(space, True) | {o.key_or_group: o.is_sweep_override() for o in given}
    swept = {key for key, varies in last.items() if varies}
    once = {key: value for key, value in changes.items() if key.startswith(_OF_A_SWEEP)}
    once["output_dir"] = composer.values(fixed, resolve=False)["output_dir"]
    for key, value in once.items():
        _refuse_swept_reference(key, str(value), swept)

    scope = OmegaConf.create({"hydra": config.hydra})
    for key, value in values.items():
        OmegaConf.update(scope, key, uninterpolated(value))
    # A launcher is given Hydra's part alone, where only ${hydra.…} can still be looked up.
    for key, value in changes.items():
        if key.startswith(("hydra.launcher.", "hydra.job.name")) and _OURS.search(str(value)):
            found = plain_data(OmegaConf.create({"value": value}, parent=scope))["value"]
            OmegaConf.update(scope, key, found)
    return scope


def _refuse_swept_reference(key: str, value: str, swept: Collection[str]) -> None:
    for name in re.findall(r"(?<!\\)\$\{\s*([\w.]+)\s*\}", value):
        if name in swept or name.partition(".")[0] in swept:
            raise BadInput(
                f"{key} refers to ${{{name}}}, which varies within this sweep. {key} has one "
                "value for the whole sweep, so write that value out."
            )
