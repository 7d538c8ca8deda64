"""The trackers by name. Each library takes seconds to import, so it is imported when it is used."""

import shlex
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.results.shareable import SHARE_TEXT
from grpo_frontier.lab.tracking.files import holds_text
from grpo_frontier.lab.tracking.mirror import Mirror
from grpo_frontier.lab.tracking.store import open_store, tracking_uri
from grpo_frontier.spec.run import TRACKERS

MLFLOW = "mlflow"
# Each name is also that of the package, of our extra, and of the folder in the output folder.
TITLES = {MLFLOW: "MLflow", **TRACKERS}
_NEXT_STEP = {
    "tensorboard": "See it in TensorBoard:  tensorboard --logdir",
    "wandb": "Upload it to W&B:  wandb sync",
}


def require(report_to: Iterable[str]) -> None:
    for name in report_to:
        found = find_spec(name)
        if not (found and found.origin):  # a folder named wandb is found too, and has no origin
            raise BadInput(
                f"report_to names {name}, which is not installed. "
                f"Install it with: pip install 'grpo-frontier[{name}]'"
            )


def open_mirror(name: str, output_dir: Path) -> Mirror:
    if name == MLFLOW:
        store = open_store(output_dir)  # first, as it turns off the telemetry of MLflow's import
        from grpo_frontier.lab.tracking.mlflow_mirror import MlflowMirror

        return MlflowMirror(store)
    require([name])
    if name == "tensorboard":
        from grpo_frontier.lab.tracking.tensorboard_mirror import TensorBoardMirror

        return TensorBoardMirror(output_dir / name)
    from grpo_frontier.lab.tracking.wandb_mirror import WandbMirror

    return WandbMirror(output_dir / name)


def cannot_write(name: str, output_dir: Path) -> str:
    place = tracking_uri(output_dir) if name == MLFLOW else output_dir / name
    return f"Cannot write to {TITLES[name]} at {place}"


def say_next_step(name: str, output_dir: Path) -> None:
    """For a tracker other than MLflow."""
    terminal.say(f"{_NEXT_STEP[name]} {shlex.quote(str(output_dir / name))}")
    if holds_text(output_dir / name):
        terminal.say(f"Some runs there hold samples and messages, as {SHARE_TEXT}=1 asked.")
