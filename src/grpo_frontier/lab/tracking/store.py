"""Opening the MLflow store. MLflow takes seconds to import, so it is imported here, and late."""

import logging
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from filelock import FileLock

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


@dataclass(frozen=True)
class Store:
    client: "MlflowClient"
    experiment_id: str
    lock: FileLock  # around "find it or create it", for the processes that share an output_dir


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
        if client.get_experiment_by_name(name) is None:
            artifacts = None if is_server(uri) else (output_dir / "mlartifacts").absolute().as_uri()
            try:
                kind = {"mlflow.experimentKind": "custom_model_development"}  # opens on the runs
                client.create_experiment(name, artifacts, kind)
            except MlflowException as error:  # another machine was first
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
        experiment = client.get_experiment_by_name(name)
    assert experiment is not None
    return Store(client, experiment.experiment_id, lock)
