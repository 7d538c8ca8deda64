"""Keeps tokens and passwords out of logs, run folders and MLflow."""

import os
import re
from typing import Any

MASK = "***"

_SECRET_VARIABLE = re.compile(r"(^|_)(TOKEN|PASSWORD|PASSWD|SECRET|(API|ACCESS)_KEY)$|^PGPASSWORD$")
_SHORTEST_SECRET = 8  # masking "1" or "true" wherever it occurs would only garble the text
_PATTERNS = (
    re.compile(r"(://[^/\s:@]*:)[^/\s]+(?=@)"),  # scheme://user:password@host
    re.compile(r"(?i)([?&][\w-]*(?:token|password|secret|signature|key)=)[^&\s\"']+"),
    re.compile(r"(Bearer )[\w.~+/=-]{16,}"),
    re.compile(r"()\bhf_[A-Za-z0-9]{30,}"),
)


def redact(value: Any) -> Any:
    """Mask credentials in a string, or in every string of a JSON-like value."""
    secrets = [
        secret
        for name, secret in os.environ.items()
        if _SECRET_VARIABLE.search(name) and len(secret) >= _SHORTEST_SECRET
    ]
    return _mask(value, sorted(secrets, key=len, reverse=True))


def _mask(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {key: _mask(item, secrets) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_mask(item, secrets) for item in value]
    if isinstance(value, str):
        for secret in secrets:
            value = value.replace(secret, MASK)
        for pattern in _PATTERNS:
            value = pattern.sub(rf"\g<1>{MASK}", value)
    return value
