"""The source avoids what some supported Python gets wrong."""

import re
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src"


def test_no_pattern_repeats_a_group_possessively():
    """Before Python 3.11.5, as in Debian 12, `(?:…)*+` can miss a match. Write `(?>(?:…)*)`."""
    files = list(SOURCE.rglob("*.py"))
    possessive = re.compile(r"[)}](?:[*+?]|\{\d*,?\d*\})\+")
    assert files
    assert [file.name for file in files if possessive.search(file.read_text())] == []
