"""The JSON of a record: written without secrets, and read with errors that name the file."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from grpo_frontier.errors import BadInput
from grpo_frontier.records.files import append_to_file, replace_file
from grpo_frontier.spec.redact import redact

FORMAT = 1
# Control characters that JSON leaves bare, and those at which `str.splitlines` would break.
_UNSAFE_IN_A_LINE = re.compile(r"[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def append_lines(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """As UTF-8, with the letters of every language unescaped."""
    text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in redact(list(rows)))
    append_to_file(path, _UNSAFE_IN_A_LINE.sub(lambda m: f"\\u{ord(m[0]):04x}", text).encode())


def write_json(path: Path, data: Mapping[str, Any]) -> None:
    replace_file(path, (json.dumps(redact(data), indent=2) + "\n").encode())


def read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise BadInput(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(data, dict):
        raise BadInput(f"{path} must hold a JSON object.")
    return data


def read_versioned(path: Path) -> dict[str, Any]:
    data = read_json(path)
    if data.get("format", FORMAT) != FORMAT:
        raise BadInput(
            f"{path} has format {data['format']}, and this version reads format {FORMAT}. "
            "Upgrade grpo-frontier."
        )
    return data
