"""What `run` and `preview` do with their overrides."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from omegaconf import DictConfig, OmegaConf

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config import hydra_keys, unused
from grpo_frontier.lab.config.composer import Composer, explained, plain_data
from grpo_frontier.lab.config.hydra_internals import sweep_context
from grpo_frontier.lab.config.inputs import fingerprints
from grpo_frontier.lab.config.overrides import for_hydra_alone, parse
from grpo_frontier.lab.config.space import check_grid, split
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.console.outcome import Outcome
from grpo_frontier.lab.results.labels import name_from
from grpo_frontier.lab.runs.auto_memory import start_as_chosen, until_it_fits
from grpo_frontier.lab.runs.process import run_preview
from grpo_frontier.lab.runs.resume import Resumption
from grpo_frontier.lab.runs.single import create, run_resumed, start
from grpo_frontier.spec.redact import redact


def run(
    composer: Composer, overrides: Sequence[str], multirun: bool, as_json: bool = False
) -> Outcome:
    """One run or a sweep."""
    is_sweep = multirun or composer.is_sweep(overrides)
    unused.check_overrides(composer, overrides, is_sweep)
    if is_sweep:
        return _sweep(composer, overrides, as_json)
    if resume := composer.values(overrides)["resume"]:
        path = Path(str(resume)).expanduser()
        return until_it_fits(run_resumed(Resumption.check(path, composer, overrides)), overrides)
    return until_it_fits(_run_new(composer, overrides), overrides)


def show(composer: Composer, overrides: Sequence[str], part: str, as_json: bool = False) -> int:
    """Print the run's settings ("job") or Hydra's, as YAML or JSON."""
    if part == "hydra":
        hydra = plain_data(composer.config(overrides).hydra, resolve=False)
        data = {"hydra": {key: hydra[key] for key in ("sweeper", "launcher")}}
    else:
        data = composer.spec(overrides).to_dict()
    if as_json:
        terminal.print_json(data)
    else:
        print(OmegaConf.to_yaml(redact(data)), end="")
    return 0


def preview(composer: Composer, overrides: Sequence[str]) -> int:
    unused.check_overrides(composer, overrides, composer.is_sweep(overrides))
    spec = composer.spec(overrides)
    fingerprints(spec)  # refuses a file that is missing
    terminal.note(*unused.without_effect(composer.on_base(overrides), [spec]))
    return run_preview(spec)


def _sweep(composer: Composer, overrides: Sequence[str], as_json: bool) -> Outcome:
    config = hydra_keys.sweep_config(composer, overrides)
    settings = [text for text in overrides if not parse(text).is_hydra_override()]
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
        task_function=partial(_run_job, composer),
        config=config,
    )
    with explained():
        outcome = instance.sweep(settings)
    if isinstance(outcome, list):  # Hydra's basic sweeper: the jobs, batch by batch
        return Outcome(min(job.return_value for batch in outcome for job in batch), {})
    if isinstance(outcome, Outcome):
        return outcome
    return Outcome(outcome if isinstance(outcome, int) else 0, {})


def _run_new(composer: Composer, overrides: Sequence[str]) -> Outcome:
    spec, on_base = composer.spec(overrides), composer.on_base(overrides)
    terminal.note(*unused.without_effect(on_base, [spec]))
    if not spec.train.auto_memory or spec.eval.only:
        return start(create(spec, on_base, name_from(on_base)), spec)
    return start_as_chosen(on_base)


def _run_job(composer: Composer, config: DictConfig) -> int:
    """The task function, for sweepers other than ours: each job is a single run."""
    return _run_new(composer, list(HydraConfig.get().overrides.task)).code
