"""Opening the MLflow store. MLflow takes seconds to import, so it is imported here, and late."""

import logging
import os
import shlex
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

from filelock import FileLock

from grpo_frontier.lab.tracking.moved import follow_move

if TYPE_CHECKING:
    from mlflow import MlflowClient

_FORCED = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
_DEFAULTS = {
    "MLFLOW_LOGGING_LEVEL": "CRITICAL",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # MLflow's own retries take minutes to give up. The tracker tries again by itself.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
}


class ExperimentDeleted(Exception):
    """The message names the fix."""


class FilesNotAttached(Exception):
    """A run's status, settings and metrics reached MLflow, and its artifacts did not."""


@dataclass(frozen=True)
class Store:
    client: "MlflowClient"
    experiment_id: str
    lock: FileLock  # around "find it or create it", for the processes that share an output_dir

    def require_experiment(self) -> None:
        experiment = self.client.get_experiment(self.experiment_id)
        if experiment.lifecycle_stage == "deleted":
            mlflow = shlex.join([sys.executable, "-m", "mlflow", "experiments", "restore"])
            raise ExperimentDeleted(
                f"The experiment {experiment.name} was deleted, and MLflow keeps its name taken. "
                "Set MLFLOW_EXPERIMENT_NAME to a new name, or restore it with "
                f"`MLFLOW_TRACKING_URI={shlex.quote(self.client.tracking_uri)} {mlflow} "
                f"--experiment-id {self.experiment_id}`"
            )


def tracking_uri(output_dir: Path) -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or sqlite_url(output_dir / "mlflow.db")


def is_server(uri: str) -> bool:
    return uri.startswith(("http://", "https://", "databricks"))


def sqlite_url(file: Path) -> str:
    return f"sqlite:///{quote(str(file.absolute()), safe='/ ')}"


def open_store(output_dir: Path) -> Store:
    os.environ.update(_DEFAULTS | dict(os.environ) | _FORCED)
    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException

    logging.getLogger("alembic").setLevel(logging.CRITICAL)
    uri, database = tracking_uri(output_dir), output_dir / "mlflow.db"
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "grpo-frontier"
    output_dir.mkdir(parents=True, exist_ok=True)
    lock = FileLock(output_dir / ".mlflow.lock")
    with lock:
        if uri == sqlite_url(database) and not database.exists():
            # Built aside and moved in whole: a store cut short in its migrations never opens again.
            with tempfile.TemporaryDirectory(prefix=".mlflow-", dir=output_dir) as scratch:
                MlflowClient(sqlite_url(Path(scratch, "new.db"))).search_experiments(max_results=1)
                Path(scratch, "new.db").replace(database)
        client = MlflowClient(uri)
        artifacts = (output_dir / "mlartifacts").absolute()
        if found := client.get_experiment_by_name(name):
            if uri.startswith("sqlite:///"):
                file = Path(unquote(uri.removeprefix("sqlite:///").partition("?")[0]))
                follow_move(file, found.artifact_location, artifacts)
        else:
            try:
                kind = {"mlflow.experimentKind": "custom_model_development"}  # opens on the runs
                client.create_experiment(name, None if is_server(uri) else artifacts.as_uri(), kind)
            except MlflowException as error:  # another machine was first
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
        experiment = client.get_experiment_by_name(name)
    assert experiment is not None
    store = Store(client, experiment.experiment_id, lock)
    store.require_experiment()
    return store
