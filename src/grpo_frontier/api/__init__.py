"""`run`, `sweep` and `predict` from Python. docs/python.md describes their arguments."""

import sys
from pathlib import Path
from typing import Any, TypedDict, Unpack

from grpo_frontier.api.command import OnStep, carry_out
from grpo_frontier.api.request import Overrides
from grpo_frontier.records import RunResult


class Arguments(TypedDict, total=False):
    model: Any  # a name, a path, a loaded model, or (model, tokenizer)
    dataset: Any  # a datasets.Dataset, a DataFrame, a list of rows, a path or a hub id
    eval_dataset: Any
    rewards: Any  # functions, and entries of task.rewards
    tools: Any
    on_step: OnStep | None  # gets (step, metrics) or (step, metrics, folder), and may return "stop"


def run(overrides: Overrides = (), **arguments: Unpack[Arguments]) -> RunResult:
    """One run, given a dict of settings or the words that follow `grpo-frontier run`.

    It also takes `model=`, `dataset=`, `eval_dataset=`, `rewards=`, `tools=` and `on_step=`.
    Raises `BadInput`. A run that fails in another way is returned, with that `status`. A
    `KeyboardInterrupt` stops the run as Ctrl-C does, and is raised again once the run has saved.
    """
    document = carry_out("run", overrides, **arguments)
    folder = Path(document.pop("folder"))
    return RunResult(**document).found_in(folder)


def sweep(overrides: Overrides = (), **arguments: Unpack[Arguments]) -> dict[str, Any]:
    """What `grpo-frontier run -m --json` prints. In a dict, a list gives a key's values."""
    return carry_out("sweep", overrides, **arguments)


def predict(
    overrides: Overrides = (), *, gpu: str | None = None, **arguments: Unpack[Arguments]
) -> dict[str, Any]:
    """What `grpo-frontier predict --json` prints, for this machine or for the card `gpu`."""
    if arguments.pop("on_step", None):
        print("Note: on_step has no effect in a prediction, which takes no step.", file=sys.stderr)
    return carry_out("predict", overrides, *([] if gpu is None else ["--gpu", gpu]), **arguments)
