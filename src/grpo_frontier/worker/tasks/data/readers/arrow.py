"""Parquet files and `datasets` datasets. Their libraries are large, so they load on first use."""

import json
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from grpo_frontier.errors import BadInput, first_line
from grpo_frontier.worker.tasks.data.readers.reading import Reading
from grpo_frontier.worker.tasks.data.readers.record import Record

_BATCH_ROWS, _BATCH_BYTES = 64, 1 << 23
_TEXT_FILE = re.compile(r".*\.([ct]sv|jsonl?|ndjson)(\.gz)?", re.IGNORECASE)


def read_parquet(path: Path, name: str) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        # Opened here, since pyarrow would take a name with a colon for a URL.
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            kind = pyarrow.struct(table.schema_arrow)
            has_json = "arrow.json" in str(kind)
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            size = min((_batch_rows(g.num_rows, g.total_byte_size) for g in groups), default=1)
            batches = table.iter_batches(size, use_threads=False)
            for number, row in enumerate((row for b in batches for row in b.to_pylist()), 1):
                yield Record(
                    _parsed(row, kind) if has_json else row, f"{name}, row {number}", padded=True
                )
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise BadInput(
            f"{name} is not a whole Parquet file: {first_line(error)}. Copy or write it again."
        ) from None


def _parsed(value: Any, kind: Any) -> Any:
    """pyarrow gives the values of Arrow's JSON type as text, at any depth."""
    if isinstance(value, dict):
        return {key: _parsed(item, kind.field(key).type) for key, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_parsed(item, kind.value_type) for item in value]
    is_json = getattr(kind, "extension_name", None) == "arrow.json"
    return json.loads(value) if is_json and value is not None else value


def open_dataset(
    name: str, subset: str | None, reading: Reading, is_folder: bool
) -> Iterator[Record | str]:
    """A split's rows, or the names of a folder's text files, whose types `datasets` would guess."""
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity_error()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # else reading a local folder calls home
    split = reading.split
    try:
        if any(Path(name, file).exists() for file in ("state.json", "dataset_dict.json")):
            rows, split = datasets.load_from_disk(name), None
            if isinstance(rows, dict):
                rows = rows[split := reading.choose_split(name, list(rows))]
        else:
            reading.keys_used.update(("subset", reading.split_key))
            builder = datasets.load_dataset_builder(name, subset)
            files = {str(key): paths for key, paths in (builder.config.data_files or {}).items()}
            split = split or reading.choose_split(name, list(files or builder.info.splits))
            if is_folder and split in files and all(map(_TEXT_FILE.fullmatch, files[split])):
                yield from files[split]
                return
            rows = datasets.load_dataset(name, subset, split=split)
            if builder.name == "csv":
                text = datasets.Features(dict.fromkeys(rows.features, datasets.Value("string")))
                rows = datasets.load_dataset(
                    name, subset, split=split, features=text, na_filter=False
                )
        place = f"{name} ({split})" if split else name
        # A dataset that was saved in the torch or numpy format would give tensors.
        batches = rows.with_format(None).iter(_batch_rows(len(rows), rows.data.nbytes))
        cells = (zip(b, row, strict=True) for b in batches for row in zip(*b.values(), strict=True))
        for number, row in enumerate(cells, 1):
            yield Record(dict(row), f"{place}, row {number}", padded=True)
    except BadInput:
        raise
    except Exception as error:  # its failures share no base class
        cause = textwrap.shorten(str(error.__cause__ or error) or repr(error), 300).rstrip(".")
        part = f"split {split} of " if split else ""
        raise BadInput(
            f"Cannot load {part}the dataset {name}: {cause}. Check task.dataset, task.subset and "
            f"task.{reading.split_key}; a private dataset needs HF_TOKEN. "
            "Without a network, give a local file as task.path."
        ) from None


def _batch_rows(rows: int, size: int) -> int:
    return max(1, min(_BATCH_ROWS, _BATCH_BYTES * rows // max(size, 1)))
