"""Settings that a user gave and that would change nothing: a notice, or else a refusal."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config import hydra_keys
from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.config.overrides import (
    KEYS,
    is_plain,
    last_of_each,
    parse,
    setting_of,
    slot,
    written,
)
from grpo_frontier.lab.console import terminal
from grpo_frontier.spec import RECORD_KEYS, RunSpec
from grpo_frontier.spec.groups import Inert

# What `eval` reads. The sizes of a training batch are also those of the sampler.
_FOR_EVALUATION = (
    *("model.", "lora.", "task.", "rollout.", "cuda_graph.", "budget."),
    *(
        "eval.samples",
        "eval.temperature",
        "eval.top_p",
        "eval.only",
        "seed",
        "device",
        *RECORD_KEYS,
    ),
    *("deterministic", "offload.stream_layers", "offload.resident_layers", "offload.disk_dir"),
    *("train.prompts", "train.group_size", "train.processes", "train.share_prefixes"),
)


def check_overrides(composer: Composer, overrides: Sequence[str], is_sweep: bool) -> None:
    """Note what a command would ignore, and raise `BadInput` where the user must rely on it."""
    if _has_steps_and_epochs(composer, overrides):
        raise BadInput(
            "train.steps and train.epochs both say how long to train. Leave out train.steps, or "
            "set train.epochs=null."
        )
    terminal.note(*hydra_keys.unused(composer, overrides, is_sweep), *overridden(overrides))
    typed = {text: parse(text) for text in overrides}
    fixed = [x for x, y in typed.items() if not (y.is_sweep_override() or y.is_hydra_override())]
    terminal.note(*outweighed(composer, fixed))


def without_effect(overrides: Iterable[str], specs: Sequence[RunSpec]) -> list[str]:
    """A notice for each override that changes none of these runs."""
    idle = [_reasons(spec) for spec in specs]
    keys = {text: setting_of(parse(text).key_or_group) for text in last_of_each(overrides)}
    return [
        f"{text} has no effect {idle[0][key]}."
        for text, key in keys.items()
        if idle and all(reasons.get(key) for reasons in idle)
    ]


def for_training_only() -> set[str]:
    return {key for key in KEYS if not key.startswith(_FOR_EVALUATION)}


def overridden(overrides: Sequence[str]) -> list[str]:
    """A notice for each override that a later one replaces."""
    last = {slot(text): text for text in overrides}
    return [
        f"{text} has no effect, because {last[slot(text)]} comes after it."
        for text in overrides
        if text != last[slot(text)]
    ]


def outweighed(composer: Composer, own: Sequence[str], earlier: Sequence[str] = ()) -> list[str]:
    """A notice for each key of the config file, or of `earlier`, that undoes part of an option."""
    base, notices = Composer(composer.loader), list[str]()
    options = [text for text in own if not is_plain(text)]
    if not options or (composer == base and not earlier):
        return notices
    with suppress(BadInput):  # a group may be one that only the file has
        used = composer.values([*earlier, *own], resolve=False)
        wanted = base.values(own, resolve=False)
        for option in options:
            group = parse(option).key_or_group
            # A default option changes no key, and stands for the one that says which is chosen.
            for key in base.set_by([option]) or {f"{group}.name", f"{group}.rank"} & set(wanted):
                if used[key] != wanted[key]:
                    theirs, mine = written(key, used[key]), written(key, wanted[key])
                    notices.append(f"{theirs} holds over the {mine} of {option}.")
    return notices


def _has_steps_and_epochs(composer: Composer, overrides: Sequence[str]) -> bool:
    """Epochs that are typed may still replace the steps of a config file."""
    typed = {parse(text).key_or_group: parse(text).value() for text in overrides}
    if "train.epochs" in typed:
        return typed["train.epochs"] is not None and "train.steps" in typed
    groups = [text for text in overrides if not (is_plain(text) or parse(text).is_sweep_override())]
    filed = composer.values(groups, resolve=False)
    if filed["train.epochs"] is None:
        return False
    usual = Composer(composer.loader).values([], resolve=False)
    return "train.steps" in typed or filed["train.steps"] != usual["train.steps"]


def _reasons(spec: RunSpec) -> Inert:
    """The inert keys, and others that have no effect but count in the names of stored runs."""
    idle = spec.inert()
    if spec.task.name == "synthetic":
        idle["rollout.stop"] = "with task=synthetic, whose completions all have the full length"
    if spec.train.updates_per_batch == spec.train.mini_batches == 1:
        idle["algo.clip_low"] = idle["algo.clip_high"] = (
            "without train.updates_per_batch above 1 or train.mini_batches above 1, "
            "since a batch's first update is never clipped"
        )
    if spec.eval.temperature == 0 and spec.task.evaluates:
        idle["eval.samples"] = idle["eval.top_p"] = (
            "with eval.temperature=0, which gives the same completion every time"
        )
    if spec.eval.only:
        keys = for_training_only() | {"model.master_weights", "lora.alpha", "lora.targets"}
        keys |= {key.partition(".")[0] for key in for_training_only()}  # groups as a whole
        if spec.lora.rank:  # an adapter comes from the model, and only `lora=none` merges it
            keys |= {"lora", "lora.rank"}
        if spec.offload.stream_layers:
            keys.remove("offload")
        idle |= dict.fromkeys(keys, "in an evaluation, which does not train")
    return idle
