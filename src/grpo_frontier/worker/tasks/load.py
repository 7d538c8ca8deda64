"""From a run's settings to its task."""

from dataclasses import replace
from datetime import datetime
from pathlib import Path
from types import ModuleType
from typing import Any

from grpo_frontier.records import RunFolder
from grpo_frontier.spec import RunSpec, TaskSpec
from grpo_frontier.worker.tasks.arithmetic import arithmetic_examples
from grpo_frontier.worker.tasks.byte_lengths import byte_lengths_note
from grpo_frontier.worker.tasks.data.sources import source_examples
from grpo_frontier.worker.tasks.data.tokenize import DATE_FACT, PromptEncoder
from grpo_frontier.worker.tasks.dataset import DatasetTask
from grpo_frontier.worker.tasks.digits import digits_examples
from grpo_frontier.worker.tasks.generated import empty_examples
from grpo_frontier.worker.tasks.gym import gym_examples
from grpo_frontier.worker.tasks.long_sums import long_sum_examples
from grpo_frontier.worker.tasks.numbers import numbers_examples
from grpo_frontier.worker.tasks.scoring import Scorer
from grpo_frontier.worker.tasks.synthetic import SyntheticTask
from grpo_frontier.worker.tasks.tools.episodes import ToolUse
from grpo_frontier.worker.tasks.tools.toolbox import Toolbox
from grpo_frontier.worker.tasks.types import Task

_GENERATED = {
    "arithmetic": arithmetic_examples,
    "digits": digits_examples,
    "numbers": numbers_examples,
    "calculator": long_sum_examples,
    "environment": empty_examples,
    "reasoning_gym": gym_examples,
}


def load_task(spec: RunSpec, tokenizer: Any, folder: RunFolder | None = None) -> Task:
    """Read, check and encode every prompt, and load the rewards. Raises `BadInput`."""
    ignored = _ignored_keys(spec.task)
    if spec.task.name == "synthetic":
        return SyntheticTask(spec, tokenizer, ignored)
    spec.task.check_has_rows()
    if spec.resume and folder and folder.last_checkpoint():
        # Its rows passed when it began. One that a later release refuses must not strand the run.
        spec = replace(spec, task=replace(spec.task, skip_bad_rows=True))
    # The user's code comes first: a mistyped function should not wait for a large file.
    files: dict[Path, ModuleType] = {}
    toolbox = Toolbox(spec, files) if spec.task.has_tools else None
    scorer = Scorer(spec, tokenizer, files, toolbox)
    encoder = PromptEncoder(spec.task, tokenizer, _date_of_run(folder))
    tools = ToolUse(spec, toolbox, encoder, tokenizer) if toolbox else None
    examples = _GENERATED.get(spec.task.name, source_examples)(spec.task)
    examples.notices.extend(ignored)
    if toolbox:
        examples = toolbox.listed_in(examples)
        if spec.rollout.max_turns == 1 and toolbox.names:
            examples.notices.append(
                "With rollout.max_turns=1 the model can write a call, but no tool is ever run."
            )
    in_bytes = byte_lengths_note(spec.model, tokenizer)
    context = getattr(tokenizer, "model_context", None)
    return DatasetTask(spec, examples, encoder, scorer, in_bytes, tools, context)


def _date_of_run(folder: RunFolder | None) -> datetime:
    """When the run first started, which every rank and every resume reads from its events.

    Once recorded it is read as text, since a resume may be in another time zone.
    """
    events = folder.read_events()[0] if folder else []
    for event in events:
        if recorded := event.info.get("effective", {}).get(DATE_FACT):
            return datetime.fromisoformat(recorded)
    starts = [event for event in events if event.kind == "start"] or events
    return (datetime.fromtimestamp(starts[0].time) if starts else datetime.now()).astimezone()


def _ignored_keys(spec: TaskSpec) -> list[str]:
    """Notices for keys that were set and that this task does not read."""
    # The options of `task` set require_finished themselves, and weights of 1 are obeyed.
    obeyed = ("require_finished", "reward_weights", "join_columns")
    causes = {key: why for key, why in sorted(spec.inert().items()) if key not in obeyed}
    if spec.name != "synthetic":
        if not {"number", "math"} & set(spec.rewards):
            causes["decimal_mark"] = "without the reward number or math"
        if not spec.evaluates:
            causes |= dict.fromkeys(("eval_path", "eval_split"), "with task.eval_size=0")
    return [
        f"task.{key} has no effect {cause}."
        for key, cause in causes.items()
        if getattr(spec, key) != getattr(TaskSpec(), key)
    ]
