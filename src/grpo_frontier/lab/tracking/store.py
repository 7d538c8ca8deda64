"""Opening the MLflow store. MLflow takes seconds to import, so it is imported here, and late."""

import logging
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, cast
from urllib.parse import quote, unquote, urlparse

from filelock import FileLock

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.results.shareable import is_text_asked_for
from grpo_frontier.lab.tracking.folders import find_folders

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Experiment

_FORCED = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
_DEFAULTS = {
    "MLFLOW_LOGGING_LEVEL": "CRITICAL",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # MLflow's own retries take minutes to give up. The tracker tries again by itself.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
}
# A pooled connection would go on using an mlflow.db that has been replaced.
_UNPOOLED = {"MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool"}


@dataclass(frozen=True)
class Store:
    client: "MlflowClient"
    experiment_id: str
    lock: FileLock  # around "find it or create it", for the processes that share an output_dir
    takes_text: bool  # more than is shareable: it lies in the output folder, or the user asked
    lost: list[Path]  # the folders to mirror again, if opening it left it without their runs


def tracking_uri(output_dir: Path) -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or sqlite_url(output_dir / "mlflow.db")


def is_server(uri: str) -> bool:
    return uri.startswith(("http://", "https://", "databricks"))


def sqlite_url(file: Path) -> str:
    return f"sqlite:///{quote(str(file.absolute()), safe='/ ')}"


def open_store(output_dir: Path) -> Store:
    asked = is_text_asked_for()
    uri, database = tracking_uri(output_dir), output_dir.resolve() / "mlflow.db"
    is_own = _sqlite_file(uri) == database
    os.environ.update(_DEFAULTS | dict(os.environ) | _FORCED | (_UNPOOLED if is_own else {}))
    from mlflow import MlflowClient

    for logger in ("alembic", "mlflow.store.db"):
        logging.getLogger(logger).setLevel(logging.CRITICAL)
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "grpo-frontier"
    artifacts = database.with_name("mlartifacts")
    database.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(database.with_name(".mlflow.lock"))
    with lock:
        emptied = is_own and _make_usable(uri, database)
        client = MlflowClient(uri)
        moved = is_own and _follow_move(client, name, artifacts)
        experiment = _experiment(client, name, None if is_server(uri) else artifacts.as_uri())
    if experiment.lifecycle_stage == "deleted":
        restore = [sys.executable, "-m", "mlflow", "experiments", "restore", "--experiment-id"]
        raise BadInput(
            f"The experiment {name} was deleted, and MLflow keeps its name taken. Set "
            "MLFLOW_EXPERIMENT_NAME to a new name, or restore it with "
            f"`MLFLOW_TRACKING_URI={shlex.join([uri, *restore, experiment.experiment_id])}`"
        )
    is_private = is_own and _artifact_folder(experiment) == artifacts
    found = find_folders([output_dir]) if emptied or moved else {}
    lost = [folder for folder, live in found.items() if not live]
    return Store(client, experiment.experiment_id, lock, asked or is_private, lost)


def _sqlite_file(uri: str) -> Path | None:
    path = unquote(uri.removeprefix("sqlite:///").partition("?")[0])
    return Path(path).resolve() if uri.startswith("sqlite:///") else None


def _make_usable(uri: str, database: Path) -> bool:
    """Give the file the schema of the installed MLflow. True if its runs were lost by that."""
    from alembic.util import CommandError
    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException

    if existed := database.exists():
        with suppress(MlflowException, CommandError):  # how it refuses another version's schema
            MlflowClient(uri)
            return False
    # Built aside and moved in whole: a store cut short in its migrations never opens again.
    with tempfile.TemporaryDirectory(prefix=".mlflow-", dir=database.parent) as scratch:
        built = Path(scratch, "new.db")
        upgraded = existed and _upgrade(shutil.copyfile(database, built))
        if not upgraded:  # MLflow has no way back from a newer schema
            built.unlink(missing_ok=True)
        MlflowClient(sqlite_url(built)).search_experiments(max_results=1)
        if existed:
            kept = database.rename(database.with_stem(f"mlflow-{datetime.now():%Y%m%d-%H%M%S}"))
            how = "upgraded" if upgraded else "rebuilt from the run folders"
            terminal.note(
                f"{database} is from another version of MLflow, so it is {how}. "
                f"The file as it was is now {kept.name}."
            )
        built.replace(database)
    return existed and not upgraded


def _upgrade(database: Path) -> bool:
    command = [sys.executable, "-m", "mlflow", "db", "upgrade", sqlite_url(database)]
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


def _follow_move(client: "MlflowClient", name: str, artifacts: Path) -> bool:
    """MLflow cannot move an experiment's files, so a moved output folder starts a new one."""
    found = client.get_experiment_by_name(name)
    if found is None or found.lifecycle_stage == "deleted":
        return False
    old = _artifact_folder(found)
    if old is None or old.name != artifacts.name or old == artifacts:
        return False
    retired = f"{name} {found.experiment_id} in {old.parent}"
    client.rename_experiment(found.experiment_id, retired)
    terminal.note(
        f"{artifacts.parent} was moved or copied here, so its runs are mirrored again. "
        f'What MLflow had of them is in the experiment "{retired}".'
    )
    return True


def _artifact_folder(experiment: "Experiment") -> Path | None:
    location = urlparse(experiment.artifact_location)
    folder = Path(unquote(location.path))
    # Only its parent is resolved, so that mlartifacts may be a link to another disk.
    return folder.parent.resolve() / folder.name if location.scheme == "file" else None


def _experiment(client: "MlflowClient", name: str, location: str | None) -> "Experiment":
    from mlflow.exceptions import MlflowException

    if found := client.get_experiment_by_name(name):
        return found
    try:
        kind = {"mlflow.experimentKind": "custom_model_development"}  # opens on the runs
        client.create_experiment(name, location, kind)
    except MlflowException as error:  # another machine was first
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    return cast("Experiment", client.get_experiment_by_name(name))
