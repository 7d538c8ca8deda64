"""Keeps tokens and passwords out of logs, run folders and trackers.

A setting holds a value from the environment as its reference, `${oc.env:NAME}`, and only the
process that needs the value expands it. Whatever is shown or recorded passes through `redact`.
"""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from grpo_frontier.errors import BadInput

MASK = "***"
REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")

# A name is judged by its end, in any case. The vaguer it is, the more its value must look secret.
_CLEAR_NAME = re.compile(r"(?i)(passw(or)?d|(api|access|secret|private)_?key)$")
_LIKELY_NAME = re.compile(r"(?i)(secret|(?<![be]os_|pad_|unk_|sep_)token)$")
_VAGUE_NAME = re.compile(r"(?i)(token|pass(word|wd)?|pwd?|secret|key|auth)$")
_TEXT = re.compile(r"(?s)\s*[<\[].*|\W*[A-Za-z]{1,15}([ ,']+[A-Za-z]{1,15})*\W*")  # "<eos>", "So:"
_WORD = r"([A-Z]{1,15}|[A-Z]?[a-z]{1,15}([A-Z][a-z]{2,15})*)"
_FIELD = rf"{_WORD}([_./-]{_WORD})*([_-]v?)?\d?\d?"  # such as "answerKey" or "ground_truth_2"
_RANDOM = re.compile(rf"(?a)(?!{_FIELD}\Z)\w[\w.:+/=-]{{15,}}")
_PATTERNS = (
    re.compile(r"(://[^/\s:@]*:)(?!\$\{)[^/\s]+(?=@)"),  # scheme://user:password@host
    re.compile(r"(?i)([?&][\w-]*(?:token|password|secret|signature|key)=)(?!\$\{)[^&\s\"']+"),
    re.compile(r"(Bearer )[\w.~+/=-]{16,}"),
    re.compile(r"()\bhf_[A-Za-z0-9]{30,}"),
    re.compile(r"()(?<![\w-])sk-[\w-]{32,}"),
)
_expanded: set[str] = set()  # the variables that this process's settings refer to


def redact(value: Any) -> Any:
    """Mask credentials in a string, or in every string of a JSON-like value."""
    secrets = _secrets()

    def mask(text: str) -> str:
        for name, secret in secrets:
            text = text.replace(secret, reference(name) if name in _expanded else MASK)
        for pattern in _PATTERNS:
            text = pattern.sub(rf"\g<1>{MASK}", text)
        return text

    return _in_texts(value, mask)


def with_references(value: Any) -> Any:
    """With the reference in place of each secret of the environment, as a shell expands one."""
    for name, secret in _secrets():
        value = _in_texts(value, lambda text: text.replace(secret, reference(name)))  # noqa: B023
    return value


def first_secret(texts: Mapping[str, str]) -> str | None:
    """Describes a secret among these texts, each of which maps to the names that it goes by."""
    joined = "\n".join(texts)
    found = [name for name, secret in _secrets() if secret in joined]
    found += (x for text, names in texts.items() for x in names.split() if _is_secret(x, text))
    if found:
        return f"the value of {found[0]}"
    return "a token or a password" if redact(joined) != joined else None


def expanded(value: Any) -> Any:
    """With each reference's value in its place. From then on, `redact` masks those values."""

    def look_up(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise BadInput(f"A setting refers to {match[0]}, and that variable is not set. Set it.")
        _expanded.add(match[1])
        return os.environ[match[1]]

    return _in_texts(value, lambda text: REFERENCE.sub(look_up, text))


def reference(name: str) -> str:
    return f"${{oc.env:{name}}}"


def _is_secret(name: str, text: str) -> bool:
    """For a variable of the environment, and for one of a stored function."""
    if _CLEAR_NAME.search(name):
        return _is_distinct(text)
    if _LIKELY_NAME.search(name):
        return _is_distinct(text) and not _TEXT.fullmatch(text)
    return bool(_VAGUE_NAME.search(name) and _RANDOM.fullmatch(text))


def _is_distinct(text: str) -> bool:
    return len(text) >= (16 if text.isalpha() else 8)


def _secrets() -> list[tuple[str, str]]:
    """Longest first. A short value or a word, such as "postgres", also occurs in ordinary text.

    So a short one counts only if a setting refers to it by a name that says it is a secret, and if
    it is neither a word nor a number: masking "step" or "2026" would damage the run's own record.
    """
    found = []
    for name, text in os.environ.items():
        if name in _expanded:
            is_mixed = len(text) > 3 and not (text.isalpha() or text.isdigit())
            is_secret = _is_distinct(text) or (is_mixed and _VAGUE_NAME.search(name))
        else:
            is_usual = name.rpartition("_")[2] in ("TOKEN", "SECRET", "KEY")  # whatever it holds
            is_secret = _is_distinct(text) if is_usual else _is_secret(name, text)
        found += [(name, text)] if is_secret else []
    return sorted(found, key=lambda item: -len(item[1]))


def _in_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _in_texts(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_in_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
