"""Lists and mappings that a table holds as text."""

import ast
import json
import re
import warnings
from typing import Any

_MOST_TOKENS = 1_000_000  # Python's parser takes about 1 KB for each
_TOKEN = re.compile(
    r"""\s*+(?:
        (?P<dtype>,\s*(?:dtype=[^)]*|shape=\([^)]*\)))
      | (?P<text>[bu]?(?:'[^'\\]*+(?>(?:\\.[^'\\]*+)*)'|"[^"\\]*+(?>(?:\\.[^"\\]*+)*)"))
      | (?P<call>(?:array|list|np\.\w+)\()
      | (?P<word>[-+.\w]+)
      | (?P<mark>.))""",
    re.VERBOSE | re.DOTALL,
)


def parse_cell(text: str) -> Any:
    """JSON, or the notation of Python or NumPy, which pandas and `datasets` write.

    Raises ValueError with the rest of a sentence that begins with the cell.
    """
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        source = _as_python(text.strip())
    try:
        with warnings.catch_warnings(action="ignore"):  # of LaTeX's backslashes
            return ast.literal_eval(source)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise ValueError("begins like JSON, but is not valid JSON") from None


def structured(value: Any) -> Any:
    """The list or mapping that a cell holds as text or as an array, or else the cell."""
    if isinstance(value, str) and re.match(r"\s*[\[{]", value):
        try:
            found = parse_cell(value)
        except ValueError:
            return value
        return found if isinstance(found, list | dict) else value
    return value.tolist() if hasattr(value, "tolist") else value


def _as_python(text: str) -> str:
    """NumPy puts no commas between an array's items, and wraps nested ones in `array(...)`."""
    parts: list[str] = []
    after_value = False
    for token in _TOKEN.finditer(text):
        kind = token.lastgroup or ""
        part = "(" if kind == "call" else "None" if token[kind] == "nan" else token[kind]
        if part == "...":
            raise ValueError("is a long list of which NumPy left the middle out")
        if len(parts) > _MOST_TOKENS:
            raise ValueError(f"has over {_MOST_TOKENS:,} values and marks, and needs to be JSON")
        if kind != "dtype":
            begins_value = kind != "mark" or part in "[{("
            parts.append(f",{part}" if after_value and begins_value else part)
            after_value = kind in ("text", "word") or part in "]})"
    return "".join(parts)
