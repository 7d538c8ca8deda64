"""What `run` and `preview` do with their overrides."""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from omegaconf import DictConfig, OmegaConf

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config import hydra_keys, unused
from grpo_frontier.lab.config.composer import Composer, explained, plain_data, resolved, spec_of
from grpo_frontier.lab.config.hydra_internals import sweep_context
from grpo_frontier.lab.config.inputs import fingerprints
from grpo_frontier.lab.config.overrides import for_hydra_alone, parse, value_of
from grpo_frontier.lab.config.space import check_grid, split
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.console.garbage import seldom_collected
from grpo_frontier.lab.runs.outcome import Outcome
from grpo_frontier.lab.runs.process import run_module
from grpo_frontier.lab.runs.resume import Resumption
from grpo_frontier.lab.runs.single import run_new, run_resumed
from grpo_frontier.records import RunFolder
from grpo_frontier.spec import RunSpec, flatten
from grpo_frontier.spec.redact import redact


@seldom_collected()
def run(
    composer: Composer, overrides: Sequence[str], multirun: bool, as_json: bool = False
) -> Outcome:
    """One run or a sweep."""
    is_sweep = multirun or composer.is_sweep(overrides)
    settings = without_hydras(overrides)
    notices = hydra_keys.unused(composer, overrides, is_sweep) + unused.overridden(overrides)
    note_all(notices + unused.unread_line_breaks(settings))
    if is_sweep:
        return _sweep(composer, hydra_keys.sweep_config(composer, overrides), settings, as_json)
    if resume := composer.values(settings)["resume"]:
        return run_resumed(Resumption.check(Path(str(resume)).expanduser(), composer, settings))
    return _run_new(composer.spec(settings), composer.on_base(settings))


def show(composer: Composer, overrides: Sequence[str], part: str, as_json: bool = False) -> int:
    """Print the run's settings ("job") or Hydra's, as YAML or JSON."""
    if part == "hydra":
        hydra = plain_data(composer.config(overrides).hydra, resolve=False)
        data = {"hydra": {key: hydra[key] for key in ("sweeper", "launcher")}}
    else:
        data = composer.spec(without_hydras(overrides)).to_dict()
    if as_json:
        terminal.print_json(data)
    else:
        print(OmegaConf.to_yaml(redact(data)), end="")
    return 0


def preview(composer: Composer, overrides: Sequence[str]) -> int:
    notices = hydra_keys.unused(composer, overrides, composer.is_sweep(overrides))
    spec = composer.spec(overrides)
    fingerprints(spec)
    notices += unused.overridden(overrides) + unused.unread_line_breaks(overrides)
    note_all(notices + unused.without_effect(composer.on_base(overrides), [spec]))
    with tempfile.TemporaryDirectory(prefix="grpo-frontier-") as scratch:
        folder = RunFolder(Path(scratch))
        folder.write_spec(spec)
        return run_module("grpo_frontier.worker.preview", folder.spec_file)


def _sweep(
    composer: Composer, config: DictConfig, settings: Sequence[str], as_json: bool
) -> Outcome:
    sweeper = plain_data(config.hydra.sweeper)  # Hydra would explain a bad ${…} by a traceback
    if as_json and not sweeper["_target_"].endswith(".FrontierSweeper"):
        raise BadInput(
            f"--json prints a sweep's record, and {sweeper['_target_']} keeps none. "
            "Leave out --json, or use the default sweeper."
        )
    if sweeper["_target_"].endswith(".BasicSweeper"):  # it lists every job before the first
        space = [f"{key}={value}" for key, value in (sweeper["params"] or {}).items()]
        check_grid(split([*space, *settings], composer.loader)[1])
        settings = [for_hydra_alone(text) for text in settings]
    instance = Plugins.instance().instantiate_sweeper(
        hydra_context=sweep_context(composer.loader, config),
        task_function=_run_job,
        config=config,
    )
    with explained():
        outcome = instance.sweep(list(settings))
    if isinstance(outcome, list):  # Hydra's basic sweeper: the jobs, batch by batch
        return Outcome(min(job.return_value for batch in outcome for job in batch), {})
    if isinstance(outcome, Outcome):
        return outcome
    return Outcome(outcome if isinstance(outcome, int) else 0, {})


def _run_new(spec: RunSpec, overrides: Sequence[str]) -> Outcome:
    note_all(unused.without_effect(overrides, [spec]))
    return run_new(spec, overrides)


def note_all(notices: Iterable[str]) -> None:
    for notice in notices:
        terminal.note(notice)


def without_hydras(overrides: Sequence[str]) -> list[str]:
    return [text for text in overrides if not parse(text).is_hydra_override()]


def _run_job(config: DictConfig) -> int:
    """The task function, for sweepers other than ours: each job is a single run."""
    values = flatten(plain_data(config, resolve=False))
    overrides = list(HydraConfig.get().overrides.task)
    for override in map(parse, overrides):
        if override.key_or_group == "rollout.stop":  # Hydra reads no escapes
            values["rollout.stop"] = [str(item) for item in value_of(override)]
    return _run_new(spec_of(resolved(values)), overrides).code
