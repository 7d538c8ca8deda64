"""The database behind a study, and riding out the times when its server is away."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from optuna.exceptions import StorageInternalError
from optuna.storages import RDBStorage
from sqlalchemy.exc import DBAPIError, OperationalError, SQLAlchemyError

from grpo_frontier.errors import BadInput, brief
from grpo_frontier.lab.console import terminal
from grpo_frontier.records.stops import SignalLog

T = TypeVar("T")
_PATIENCE_MINUTES = 30
_RETRY_S = 0.5


class Database:
    def __init__(self, url: str, signals: SignalLog) -> None:
        self.url, self._signals = url, signals
        self._is_file = url.startswith("sqlite")
        self.away_at = 0.0  # when the server was last out of reach

    def connect(self) -> RDBStorage:
        options = {"connect_args": {"timeout": 60}} if self._is_file else {"pool_pre_ping": True}
        try:
            try:
                return RDBStorage(self.url, options)
            except SQLAlchemyError:  # another machine may be creating the same tables
                time.sleep(1)
                return RDBStorage(self.url, options)
        # Its driver is not installed, its port is no number, or its schema is an older one.
        except (ImportError, ValueError, RuntimeError) as error:
            raise self._refusal(error) from None

    @contextmanager
    def explained_errors(self) -> Iterator[None]:
        try:
            yield
        except (SQLAlchemyError, StorageInternalError) as error:
            raise self._refusal(error) from None

    def patiently(self, call: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """Repeat a call to Optuna for as long as it loses its connection, or until Ctrl-C."""
        began = time.time()
        while True:
            try:
                return call(*arguments, **options)
            except (StorageInternalError, DBAPIError) as error:
                is_late = time.time() > began + 60 * _PATIENCE_MINUTES
                if self._is_file or is_late or not _is_disconnect(error):
                    raise
            if self.away_at < began:
                terminal.note(
                    "The connection to the Optuna storage was lost. The runs go on, and the sweep "
                    f"tries again for {_PATIENCE_MINUTES} minutes."
                )
            self.away_at = time.time()
            if self._signals.count:
                raise KeyboardInterrupt
            time.sleep(_RETRY_S)

    def _refusal(self, error: Exception) -> BadInput:
        return BadInput(
            f"Cannot use the Optuna storage {self.url}: {brief(error.__cause__ or error)} "
            "Finished runs are kept; the same command continues the sweep."
        )


def _is_disconnect(error: BaseException | None) -> bool:
    """The connection broke, or no new one could be made and so no statement was sent."""
    if isinstance(error, DBAPIError):
        unsent = isinstance(error, OperationalError) and error.statement is None
        return unsent or error.connection_invalidated
    return error is not None and _is_disconnect(error.__context__)  # Optuna wraps it, up to twice
