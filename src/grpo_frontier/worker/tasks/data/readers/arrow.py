"""Parquet files and `datasets` datasets. Their libraries are large, so they load on first use."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from grpo_frontier.errors import BadInput
from grpo_frontier.worker.tasks.data.readers.reading import Reading
from grpo_frontier.worker.tasks.data.readers.record import (
    MAX_ROW_CHARACTERS,
    Record,
    first_line,
    too_large,
)

_BATCH_ROWS, _BATCH_BYTES = 256, 1 << 23


def read_parquet(path: Path, name: str) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        # Opened here, since pyarrow would take a name with a colon for a URL.
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            for index in range(table.num_row_groups):
                group = table.metadata.row_group(index)
                if group.total_byte_size > 4 * MAX_ROW_CHARACTERS * group.num_rows > 0:
                    for _ in range(group.num_rows):  # too large on average, so none is unpacked
                        where = f"{name}, row {(number := number + 1)}"
                        yield Record({}, where, fault=too_large(where))
                    continue
                size = _batch_rows(group.num_rows, group.total_byte_size)
                for batch in table.iter_batches(size, [index], use_threads=False):
                    for row in _rows(batch):
                        number += 1
                        yield Record(row, f"{name}, row {number}", padded=True)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise BadInput(
            f"{name} is not a whole Parquet file: {first_line(error)}. Copy or write it again."
        ) from None


def read_dataset(name: str, subset: str | None, reading: Reading) -> Iterator[Record]:
    """A split of a hub dataset, of a folder laid out like one, or of one saved to disk."""
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity_error()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # else reading a local folder calls home
    number, split = 0, reading.split
    try:
        rows, split = _load(datasets, name, subset, reading)
        for batch in rows.iter(_batch_rows(len(rows), rows.data.nbytes)):
            for row in zip(*batch.values(), strict=True):
                number += 1
                where = f"{name} ({split}), row {number}" if split else f"{name}, row {number}"
                yield Record(dict(zip(batch, row, strict=True)), where, padded=True)
    except BadInput:
        raise
    except Exception as error:  # its failures share no base class
        cause = first_line(error.__cause__ or error)
        if "Config name is missing" in cause:
            cause = " ".join(str(error).splitlines()[:2])
        part, key = f"split {split} of " if split else "", "eval_" if reading.held_out else ""
        raise BadInput(
            f"Cannot load {part}the dataset {name}: {cause}. Check task.dataset, "
            f"task.subset and task.{key}split; a private dataset needs HF_TOKEN. "
            "Without a network, give a local file as task.path."
        ) from None


def _load(datasets: Any, name: str, subset: str | None, reading: Reading) -> tuple[Any, str | None]:
    """The rows, and the name of their split if the dataset has splits."""
    if Path(name, "state.json").exists():
        return datasets.load_from_disk(name), None
    if Path(name, "dataset_dict.json").exists():
        splits = datasets.load_from_disk(name)
        if (split := reading.choose_split(name, list(splits))) not in splits:
            raise ValueError(f"its splits are {', '.join(splits)}")
        return splits[split], split
    reading.keys_used.add("subset")
    names = [reading.split] if reading.split else list(datasets.load_dataset(name, subset))
    split = reading.choose_split(name, names)
    return datasets.load_dataset(name, subset, split=split), split


def _batch_rows(rows: int, size: int) -> int:
    return max(1, min(_BATCH_ROWS, _BATCH_BYTES * rows // max(size, 1)))


def _rows(batch: Any) -> Iterator[dict[str, Any]]:
    """A file's sizes are those of its distinct values, so a batch may still be large."""
    step = _batch_rows(len(batch), batch.nbytes)
    for start in range(0, len(batch), step):
        yield from batch.slice(start, step).to_pylist()
