"""Following an output folder that was moved or copied.

MLflow stores where artifacts lie as absolute paths, and has no call that changes them.
"""

import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import unquote, urlparse

_URIS = (("experiments", "artifact_location"), ("runs", "artifact_uri"))


def follow_move(database: Path, location: str, artifacts: Path) -> None:
    """Point the store at `artifacts`, if that is where the folder at `location` has gone."""
    old = Path(unquote(urlparse(location).path))
    if not location.startswith("file:") or old.name != artifacts.name or old == artifacts:
        return
    # A store elsewhere may serve several output folders, and keeps the first while that exists.
    came_along = database.parent.samefile(artifacts.parent) and artifacts.exists()
    if old.parent.exists() and not came_along:
        return
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        for table, column in _URIS:
            _replace_start(connection, table, column, location, artifacts.as_uri())
        homes = f"{old.parent}/", f"{artifacts.parent}/"
        _replace_start(connection, "tags", "value", *homes, where="key = 'folder'")


def _replace_start(
    connection: sqlite3.Connection, table: str, column: str, old: str, new: str, where: str = "1"
) -> None:
    connection.execute(
        f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
        f"WHERE {where} AND substr({column}, 1, length(:old)) = :old",
        {"old": old, "new": new},
    )
