"""Parquet files and `datasets` datasets. Their libraries are large, so they load on first use."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from grpo_frontier.errors import BadInput
from grpo_frontier.worker.tasks.data.readers.record import Record, first_line

_BATCH_ROWS = 256


def read_parquet(path: Path, name: str) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        # Opened here, since pyarrow would take a name with a colon for a URL.
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            for batch in table.iter_batches(_BATCH_ROWS, use_threads=False):
                for row in batch.to_pylist():
                    number += 1
                    yield Record(row, f"{name}, row {number}")
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise BadInput(
            f"{name} is not a whole Parquet file: {first_line(error)}. Copy or write it again."
        ) from None


def read_dataset(name: str, subset: str | None, split: str) -> Iterator[Record]:
    """A split of a hub dataset, of a folder laid out like one, or of one saved to disk."""
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity_error()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # else reading a local folder calls home
    number = 0
    try:
        for batch in _load(datasets, name, subset, split).iter(_BATCH_ROWS):
            for row in zip(*batch.values(), strict=True):
                number += 1
                yield Record(dict(zip(batch, row, strict=True)), f"{name} ({split}), row {number}")
    except Exception as error:  # its failures share no base class
        cause = first_line(error.__cause__ or error)
        if "Config name is missing" in cause:
            cause = " ".join(str(error).splitlines()[:2])
        raise BadInput(
            f"Cannot load split {split} of the dataset {name}: {cause}. Check task.dataset, "
            "task.subset and task.split; a private dataset needs HF_TOKEN. "
            "Without a network, give a local file as task.path."
        ) from None


def _load(datasets: Any, name: str, subset: str | None, split: str) -> Any:
    if Path(name, "dataset_dict.json").exists():
        splits = datasets.load_from_disk(name)
        if split not in splits:
            raise ValueError(f"its splits are {', '.join(splits)}")
        return splits[split]
    if Path(name, "state.json").exists():
        return datasets.load_from_disk(name)
    return datasets.load_dataset(name, subset, split=split)
