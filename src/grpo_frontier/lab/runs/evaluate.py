"""`grpo-frontier eval`: score a model, with the settings of the run that saved it, if one did."""

import os
from collections.abc import Sequence
from contextlib import chdir
from operator import attrgetter
from pathlib import Path

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config import hydra_keys, unused
from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.config.inputs import changed_files
from grpo_frontier.lab.config.models import model_size
from grpo_frontier.lab.config.overrides import is_plain, parse, written
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.console.garbage import seldom_collected
from grpo_frontier.lab.results.labels import RunLabel, name_from
from grpo_frontier.lab.results.sweep import SWEEP_FILE
from grpo_frontier.lab.runs.launch import note_all, without_hydras
from grpo_frontier.lab.runs.single import create, start
from grpo_frontier.records import RunFolder, exported_step
from grpo_frontier.spec import flatten
from grpo_frontier.spec.defaults import AUTOMATIC

# A saved model is a folder of weights, wherever the run's own start came from.
_WHERE_FROM = ("model.name", "model.init", "model.revision")
_NOT_BROUGHT = ("output_dir", "resume", "budget.", "eval.only", *_WHERE_FROM)


@seldom_collected()
def evaluate(composer: Composer, words: Sequence[str], as_json: bool) -> int:
    """Returns the exit code."""
    with terminal.all_on_stderr(as_json):
        given = _overrides(composer, words)
        overrides = _completed(composer, given)
        spec = composer.spec(overrides)
        note_all(unused.without_effect(given, [spec]))
        folder = create(spec, overrides, f"eval {name_from(given) if given else ''}".strip())
        code, document = start(folder, spec)
    if as_json:
        terminal.print_json(document)
    return code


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
    settings = without_hydras(overrides) + [written("model.name", model) for model in models]
    if resume := composer.values(settings)["resume"]:
        command = terminal.command("eval", str(resume))
        raise BadInput(f"resume= continues training. To score that run's model: {command}")
    notices = hydra_keys.unused(composer, overrides, False) + unused.overridden(settings)
    notices += [
        f"{text} is for training. Only its model and sampling settings, if any, apply here."
        for text in settings
        if text.startswith("preset=")
    ]
    if "eval.only=false" in map(str.lower, settings):
        raise BadInput(f"eval never trains. Remove eval.only, or use {terminal.command('run')}.")
    note_all(notices + unused.unread_line_breaks(settings))
    return composer.on_base(settings)


def _completed(composer: Composer, given: list[str]) -> list[str]:
    """With the run's own settings before the user's, and the model's folder after them."""
    asked, usual = composer.values(given), composer.values([], resolve=False)
    brought: dict[str, object] = {}
    last: dict[str, object] = {"eval.only": True}
    if found := _run_and_model(asked["model.name"]):
        brought, last["model.name"] = _settings_of(*found), found[1]
    # A group's option speaks for its whole group, and for whatever else it changes.
    options = [text for text in given if not is_plain(text)]
    groups = {parse(text).key_or_group for text in options} - {"model"}
    chosen = composer.values(options, resolve=False)
    if "task" in groups and "task.name" in brought:  # such as the one-token answers of digits
        of_its_task = composer.values([f"task={brought['task.name']}"], resolve=False)
        brought = {key: value for key, value in brought.items() if value != of_its_task[key]}
    brought = {
        key: value
        for key, value in brought.items()
        if value != usual[key] and key.partition(".")[0] not in groups and chosen[key] == usual[key]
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
    if os.path.exists(path / SWEEP_FILE):
        raise BadInput(f"{name} is a sweep. Name one of the run folders in it.")
    if path.name == "adapter" and RunFolder.of_model(str(path.parent)):
        path = path.parent
    run = RunFolder.of_model(str(path))
    if run is None:
        run = RunFolder(path)
        if not os.path.exists(run.spec_file):
            return None
        if (stored := run.read_spec()).eval.only:
            return run, stored.model.name
        path = run.model_dir
    if not path.is_dir():
        raise _no_model(run, path)
    return run, str(path.absolute())


def _no_model(run: RunFolder, path: Path) -> BadInput:
    result = run.outcome()
    if path.name == run.best_model_dir.name:
        return BadInput(f"There is no {path}. A run saves it with eval.keep_best=true.")
    if run.best_model_dir.is_dir():
        fix = f"Score its best one: {terminal.command('eval', str(run.best_model_dir))}"
    elif result.status == "running":
        return run.still_going()
    elif run.last_checkpoint():
        fix = f"Save that of its checkpoint first: {terminal.command('export', str(run.path))}"
    else:
        fix = "A run saves it when it finishes, with train.save_model=true."
    return BadInput(f"The run in {run.path} has no saved model. {fix}")


def _settings_of(run: RunFolder, model: str) -> dict[str, object]:
    stored, result = run.read_spec(), run.outcome()
    left_out = unused.for_training_only() - {"train.steps"}  # a reward may read that one
    # What a rule chose stays `auto`, so that it follows the user's overrides.
    size = model_size(stored.model)
    left_out |= {k for k, rule in AUTOMATIC.items() if rule(stored, size) == attrgetter(k)(stored)}
    settings = {
        key: value
        for key, value in flatten(stored.to_dict()).items()
        if key not in left_out and not key.startswith(_NOT_BROUGHT)
    }
    is_best = Path(model).name == run.best_model_dir.name and not stored.eval.only
    best = run.best_score() if is_best else None
    recorded = best[1] if best else result.summary.get("reward/eval_after")
    if step := exported_step(Path(model)):
        recorded = run.evaluations().get(step, {}).get("eval/reward")
    score = "" if recorded is None else f", which recorded a held-out reward of {recorded:.3g}"
    terminal.say(f"Taking the task, seed and sampling settings of {run.path}{score}.")
    if stored.eval.only:
        settings |= {"model.init": stored.model.init, "model.revision": stored.model.revision}
    elif result.status != "ok" and not (is_best or step or run.model_step() == result.steps):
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
