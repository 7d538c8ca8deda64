"""Choosing a file's reader, by its first bytes and then by its name."""

import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from grpo_frontier.errors import BadInput
from grpo_frontier.worker.tasks.data.readers.arrow import read_parquet
from grpo_frontier.worker.tasks.data.readers.json_rows import read_json
from grpo_frontier.worker.tasks.data.readers.reading import Reading
from grpo_frontier.worker.tasks.data.readers.record import Record
from grpo_frontier.worker.tasks.data.readers.table import read_table
from grpo_frontier.worker.tasks.data.readers.text import open_bytes, open_text

# How spreadsheets, archives and Arrow files begin. Read as text, they would be refused obscurely.
_OTHER_FORMATS = re.compile(rb"PK\x03\x04|\xd0\xcf\x11\xe0|\(\xb5/\xfd|\xfd7zXZ|BZh|ARROW1|\xff{4}")


def read_file(name: str, reading: Reading) -> Iterator[Record]:
    """The rows of a JSONL, JSON, CSV, TSV or Parquet file. Text may be gzipped."""
    path = Path(os.path.expanduser(name))
    try:
        with open_bytes(path) as file:
            start = file.read(32)
        if _OTHER_FORMATS.match(start):
            raise BadInput(
                f"{name} is a spreadsheet, an archive or another binary format. "
                "Give a JSONL, JSON, CSV, TSV or Parquet file."
            )
        if start.startswith(b"version https://git-lfs"):
            raise BadInput(f"{name} is a Git LFS pointer. `git lfs pull` fetches the data.")
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        if start.startswith(b"PAR1") or suffix == ".parquet":
            yield from read_parquet(path, name)
            return
        reading.keys_used.add("encoding")
        with open_text(path, name, reading.spec.encoding, reading.notices) as text:
            first = text.read(4096).lstrip("\ufeff \t\n")
            text.seek(0)
            looks_json = first.startswith(("{", "[")) and suffix not in (".csv", ".tsv")
            if looks_json or suffix in (".json", ".jsonl", ".ndjson"):
                yield from read_json(text, name, reading)
            else:
                yield from read_table(text, name, reading, suffix)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise BadInput(f"Cannot read {name}: {cause}. Check the file, or copy it again.") from None
