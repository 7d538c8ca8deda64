"""The database behind a study, and riding out the times when its server is away."""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from optuna.exceptions import StorageInternalError
from optuna.storages import BaseStorage, RDBStorage
from sqlalchemy.exc import DBAPIError, OperationalError, SQLAlchemyError

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.tracking.live import brief
from grpo_frontier.lab.tracking.store import sqlite_url

PATIENCE_MINUTES = 30
_RETRY_S = 0.5
_CALLED_BY_THE_CACHE = (  # that Optuna puts in front of a database, besides the abstract methods
    *("_create_new_trial", "_get_trials", "_set_trial_param", "_get_best_trial_id"),
    *("get_trial_id_from_study_id_trial_number", "get_trial_user_attrs", "get_trial_system_attrs"),
)


def storage_url(folder: Path, storage: str | None) -> str:
    return storage or sqlite_url(folder / "study.db")


@contextmanager
def explained_storage_errors(url: str) -> Iterator[None]:
    try:
        yield
    except (SQLAlchemyError, StorageInternalError) as error:
        raise BadInput(
            f"Cannot use the Optuna storage {url}: {brief(error.__cause__ or error)} "
            "Finished runs are kept; the same command continues the sweep."
        ) from None


class Storage(RDBStorage):
    """Repeats each call that loses its connection. Each is one transaction, so that is safe."""

    def __init__(self, url: str) -> None:
        is_file = url.startswith("sqlite")
        options = {"connect_args": {"timeout": 60}} if is_file else {"pool_pre_ping": True}
        super().__init__(url, options)
        self.meanwhile: Callable[[], None] = lambda: None  # called between two attempts
        self.away_at = 0.0  # when the server was last out of reach
        if not is_file:
            for name in (*BaseStorage.__abstractmethods__, *_CALLED_BY_THE_CACHE):
                setattr(self, name, functools.partial(self._patiently, getattr(self, name)))

    def _patiently(self, call: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        deadline, noted = time.monotonic() + 60 * PATIENCE_MINUTES, False
        while True:
            try:
                return call(*arguments, **options)
            except (StorageInternalError, DBAPIError) as error:
                if not _is_disconnect(error) or time.monotonic() > deadline:
                    raise
            if not noted:
                noted = True
                terminal.note(
                    "The connection to the Optuna storage was lost. The runs go on, and the sweep "
                    f"tries again for {PATIENCE_MINUTES} minutes."
                )
            self.away_at = time.time()
            self.meanwhile()
            time.sleep(_RETRY_S)


def connect(url: str) -> Storage:
    try:
        try:
            return Storage(url)
        except SQLAlchemyError:  # another machine may be creating the same tables
            time.sleep(1)
            return Storage(url)
    except ImportError as error:
        raise BadInput(f"The storage {url} needs a database driver: {error.__cause__}.") from None
    except (ValueError, RuntimeError) as error:  # a port that is no number; an older schema
        raise BadInput(f"Cannot use the Optuna storage {url}: {brief(error)}") from None


def _is_disconnect(error: BaseException | None) -> bool:
    """The connection broke, or no new one could be made and so no statement was sent."""
    if isinstance(error, DBAPIError):
        unsent = isinstance(error, OperationalError) and error.statement is None
        return unsent or error.connection_invalidated
    return error is not None and _is_disconnect(error.__context__)  # Optuna wraps it, up to twice
