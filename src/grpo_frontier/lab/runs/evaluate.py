"""`grpo-frontier eval`: score a model, with the settings of the run that saved it, if one did."""

import os
from collections.abc import Sequence
from contextlib import chdir
from operator import attrgetter
from pathlib import Path

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config import unused
from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.config.inputs import changed_files
from grpo_frontier.lab.config.models import model_size
from grpo_frontier.lab.config.overrides import is_plain, parse, written
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.console.outcome import Outcome
from grpo_frontier.lab.results.labels import RunLabel, name_from
from grpo_frontier.lab.results.sweep import is_sweep
from grpo_frontier.lab.runs.single import create, start
from grpo_frontier.records import RunFolder, planned_steps
from grpo_frontier.spec import RECORD_KEYS, flatten
from grpo_frontier.spec.defaults import AUTOMATIC, DEVICE_KEYS
from grpo_frontier.spec.objects import by_name

# These describe the run's own process, and the model that it started from rather than saved.
_NOT_BROUGHT = (
    *(*RECORD_KEYS, "budget.", "eval.only"),
    *("model.name", "model.init", "model.revision"),
)


def evaluate(composer: Composer, words: Sequence[str]) -> Outcome:
    given = _overrides(composer, words)
    overrides = _completed(composer, given)
    spec = composer.spec(overrides)
    terminal.note(*unused.without_effect(given, [spec]))
    return start(create(spec, overrides, f"eval {name_from(given) if given else ''}".strip()), spec)


def _overrides(composer: Composer, words: Sequence[str]) -> list[str]:
    """What the user asks for, on the base config. A word that is no override names the model."""
    models = [word for word in words if "=" not in word or os.path.isdir(word)]
    overrides = [word for word in words if word not in models]
    named = models + [text for text in overrides if parse(text).key_or_group == "model.name"]
    named += [text for text in overrides if text.startswith("model=")]
    if models and len(named) > 1:
        raise BadInput(f"eval scores one model, and got {' and '.join(named)}. Keep one of them.")
    if composer.is_sweep(overrides) or any(parse(text).is_sweep_override() for text in overrides):
        raise BadInput(
            "eval scores one model with one value of each key. For a grid, use "
            f"{terminal.command('run', '-m', 'eval.only=true')} with those overrides."
        )
    settings = overrides + [written("model.name", model) for model in models]
    if resume := composer.values(settings)["resume"]:
        command = terminal.command("eval", str(resume))
        raise BadInput(f"resume= continues training. To score that run's model: {command}")
    if "eval.only=false" in map(str.lower, settings):
        raise BadInput(f"eval never trains. Remove eval.only, or use {terminal.command('run')}.")
    unused.check_overrides(composer, settings, is_sweep=False)
    if any(text.startswith("preset=") for text in settings):
        terminal.note("Of a preset, only its model and sampling settings, if any, apply here.")
    return composer.on_base(settings)


def _completed(composer: Composer, given: list[str]) -> list[str]:
    """With the run's own settings before the user's, and the model's folder after them."""
    asked, usual = composer.values(given), composer.values([], resolve=False)
    usual |= {key: asked[key] for key in DEVICE_KEYS}
    brought: dict[str, object] = {}
    last: dict[str, object] = {"eval.only": True}
    if found := _run_and_model(asked["model.name"]):
        brought, last["model.name"] = _settings_of(*found), found[1]
    # A group's option speaks for its whole group, and for whatever else it changes.
    options = [text for text in given if not is_plain(text)]
    groups = {parse(text).key_or_group for text in options} - {"model"}
    if "task" in groups and "task.name" in brought:  # such as the one-token answers of digits
        of_its_task = composer.set_by([f"task={brought['task.name']}"])
        brought = {key: x for key, x in brought.items() if x != of_its_task.get(key, ...)}
    chosen = composer.set_by(options)
    brought = {
        key: value
        for key, value in brought.items()
        if value != usual[key] and key not in chosen and key.partition(".")[0] not in groups
    }
    overrides = [*(written(*item) for item in brought.items()), *given]
    task = composer.draft(overrides).task
    if task.eval_path and task.name in ("file", "gsm8k") and not (task.path or task.dataset):
        last["task.path"] = task.eval_path  # no training rows are needed
    kept = [text for text in overrides if parse(text).key_or_group not in last]
    return [*kept, *(written(*item) for item in last.items())]


def _run_and_model(name: str) -> tuple[RunFolder, str] | None:
    """The run that `name` is or lies in, and the model of it that is meant."""
    path = Path(os.path.expanduser(name))
    if is_sweep(path):
        raise BadInput(f"{name} is a sweep. Name one of the run folders in it.")
    if path.name == "adapter" and RunFolder.of_model(str(path.parent)):
        path = path.parent
    run = RunFolder.of_model(str(path))
    if run is None:
        run = RunFolder(path)
        if not os.path.exists(run.spec_file):
            return None
        if (stored := run.spec_to_load()).eval.only:
            return run, stored.model.name
        path = run.model_dir
    if not path.is_dir():
        raise BadInput(
            f"The run has no saved model in {path}. It saves model/ when it finishes, and "
            "best_model/ with eval.keep_best=true. To score a checkpoint, save its model first: "
            + terminal.command("export", str(run.path))
        )
    return run, str(path.absolute())


def _settings_of(run: RunFolder, model: str) -> dict[str, object]:
    stored, result = run.spec_to_load(), run.outcome()
    left_out = unused.for_training_only() - {"train.steps"}  # a reward may read that one
    # What a rule chose stays `auto`, so that it follows the user's overrides.
    size = model_size(stored.model)
    left_out |= {k for k, rule in AUTOMATIC.items() if rule(stored, size) == attrgetter(k)(stored)}
    settings = {
        key: value
        for key, value in flatten(stored.to_dict()).items()
        if key not in left_out and not key.startswith(_NOT_BROUGHT)
    }
    if stored.train.epochs:
        settings["train.steps"] = planned_steps(result.effective) or stored.train.steps
    code = filter(None, [*stored.task.rewards, *stored.task.tools, stored.task.environment])
    terminal.say(
        f"Taking the task, seed and sampling settings of {run.path}. Unless you name others, "
        f"this runs its reward functions and any tools: {', '.join(map(by_name, code))}."
    )
    is_last = Path(model).name == run.model_dir.name
    if stored.eval.only:
        settings |= {"model.init": stored.model.init, "model.revision": stored.model.revision}
    elif is_last and result.status != "ok" and run.model_step() != result.steps:
        terminal.note("That run has not finished, so this model is from before its last resume.")
    label = RunLabel.read(run)
    with chdir(home := label.home(run)):
        changed = changed_files(label.inputs)
    if home != Path.cwd():
        settings = {key: _from(home, value, key, label) for key, value in settings.items()}
    for name in changed:
        if name != stored.model.name or stored.eval.only:
            terminal.note(f"{name} has changed since that run began, or is not found from here.")
        elif stored.lora.rank:
            terminal.note(f"Its base, {name}, has changed or moved, so the score may differ.")
            settings = {k: v for k, v in settings.items() if not k.startswith("lora.")}
    return settings


def _from(home: Path, value: object, key: str, label: RunLabel) -> object:
    """A setting with each of the run's own files named from the folder where the run began."""
    if isinstance(value, list):
        return [_from(home, item, key, label) for item in value]
    if not (isinstance(value, str) and key.startswith("task.")):
        return value
    source, colon, name = value.rpartition(":")
    for file, rest in ((value, ""), (source, colon + name), (f"{source}.py", colon + name)):
        if file in label.inputs:
            return f"{home / os.path.expanduser(file)}{rest}"
    return value
