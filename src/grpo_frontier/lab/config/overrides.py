"""Reading and writing one `key=value` in Hydra's grammar."""

import functools
import json
import re
from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString, Transformer
from hydra.errors import HydraException

from grpo_frontier.errors import BadInput
from grpo_frontier.spec import RunSpec, objects
from grpo_frontier.spec.fields import MAPPING_KEYS
from grpo_frontier.spec.redact import REFERENCE


def _key_types(cls: Any, prefix: str = "") -> dict[str, Any]:
    types: dict[str, Any] = {}
    for item in fields(cls):
        key = prefix + item.name
        types |= _key_types(item.type, f"{key}.") if is_dataclass(item.type) else {key: item.type}
    return types


KEYS = _key_types(RunSpec)

_TEXT = (str, str | None)
_FUNCTION = re.compile(r"(choice|range|interval|glob|tag|sort|shuffle|int|float|str|bool)\(")
# Each matches quoted text, or a bare run of text: an item ends at a comma or a square bracket, and
# a word also at a parenthesis or a quote, unless a backslash escapes that.
_ITEM = re.compile(r"""\s*(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")\s*|[^\[\],]+""", re.DOTALL)
_WORD = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|(?:\\.|[^\[\](),'"])+""", re.DOTALL)

# Stop strings are often line breaks, so \n is read as one there. In a prompt or a path it more
# likely begins \neq or \notes.
_WITH_ESCAPES = "rollout.stop"
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}
_LETTERS = {character: letter for letter, character in _ESCAPES.items()}


def setting_of(key: str) -> str:
    """The key itself; or, for one entry of a setting that is a mapping, that setting's key."""
    return next((name for name in MAPPING_KEYS if key.startswith(f"{name}.")), key)


@functools.cache
def parse(text: str) -> Override:
    """Hydra's grammar wants quotes around é, < or ~. Where they are missing, they are supplied."""
    key, equals, value = text.partition("=")
    if key.lstrip("+") in MAPPING_KEYS and re.match(r'\{\s*"', value):  # JSON, as vLLM takes it
        text = f"{key}={_quoted(value)}"
    if override := _parsed(text) or (equals and _parsed(f"{key}={_with_quotes(key, value)}")):
        return _with_numbers_as_typed(override)
    if not (equals and _parsed(f"{key}=0")):
        raise BadInput(
            f"Cannot read the override {text}. Write key=value, with no space around the = and "
            "with shell quotes around a value that has spaces."
        )
    raise BadInput(
        f"Cannot read the value in {text}. Close each quote and bracket. Put text that holds one "
        f"in quotes of another kind, as in \"{key}=['a]']\" or \"{key}='a]'\", or in a YAML file."
    )


def in_grammar(text: str) -> str:
    """An override as Hydra itself can read it."""
    return str(parse(text).input_line)


def for_hydra_alone(text: str) -> str:
    """An override that Hydra can also apply: it wants ++ before an entry that a mapping lacks."""
    in_mapping = setting_of(parse(text).key_or_group) in MAPPING_KEYS
    return f"++{in_grammar(text).lstrip('+')}" if in_mapping else in_grammar(text)


def is_plain(text: str) -> bool:
    """Whether an override sets one of the run's keys, rather than a group or one of Hydra's."""
    override = parse(text)
    known = setting_of(override.key_or_group) in KEYS
    return known and not override.is_delete() and not override.package


def slot(text: str) -> str:
    """Equal for two overrides of which the later replaces the earlier. Mappings add up."""
    override = parse(text)
    key, value = override.key_or_group, override.value()
    is_mapping = isinstance(value, dict) or (key in MAPPING_KEYS and isinstance(value, str))
    return text if is_mapping else key


def keys_of(overrides: Iterable[str]) -> frozenset[str]:
    """The keys and groups that they set."""
    return frozenset(parse(text).key_or_group for text in overrides)


def preset_names(text: str) -> list[str]:
    """The presets that an override names. A sweep over presets names none yet."""
    override = parse(text)
    if override.key_or_group != "preset" or override.is_sweep_override() or override.is_delete():
        return []
    value = override.value()
    return [str(name) for name in (value if isinstance(value, list) else [value])]


def last_of_each(overrides: Iterable[str]) -> list[str]:
    """Without those that a later one replaces."""
    return list({slot(text): text for text in overrides}.values())


def value_of(override: Override) -> Any:
    key, value = override.key_or_group, override.value()
    if key == _WITH_ESCAPES and isinstance(value, list):
        return [_unescaped(item) if isinstance(item, str) else item for item in value]
    return value


def written(key: str, value: Any) -> str:
    """The override that gives a key this value."""
    if key == _WITH_ESCAPES and isinstance(value, list):
        value = [_escaped(item) if isinstance(item, str) else item for item in value]
    return f"{key}={literal(value)}"


def with_objects_in(overrides: Iterable[str], folder: Path) -> list[str]:
    """With each stored object named in that folder."""
    given = ((text, parse(text).key_or_group, parse(text).value()) for text in overrides)
    return [
        written(key, objects.moved(value, folder)) if objects.folders_of({key: value}) else text
        for text, key, value in given
    ]


def literal(value: Any) -> str:
    """A value as the right-hand side of an override that gives it back."""
    if isinstance(value, list):
        return f"[{','.join(literal(item) for item in value)}]"
    if isinstance(value, dict):
        if all(literal(name) == name and "{" not in json.dumps(x) for name, x in value.items()):
            return "{" + ",".join(f"{name}:{literal(x)}" for name, x in value.items()) + "}"
        as_json = json.dumps(uninterpolated(value), ensure_ascii=False)  # Hydra cannot quote a name
        return _quoted(as_json)
    if not isinstance(value, str):
        return json.dumps(value)
    bare = value.replace("/", "").replace(".", "").replace("-", "").isidentifier()
    if bare and value.isascii() and parse(f"key={value}").value() == value:
        return value
    return _quoted(uninterpolated(value))


def as_typed(element: Any) -> str:
    """One value of a sweep as a right-hand side. `choice()` has taken the quotes off its text."""
    text = Transformer.str(element)
    bare = _parsed(f"key={text}")
    return (
        text
        if not isinstance(element, str) or (bare and bare.value() == element)
        else _quoted(element)
    )


def uninterpolated(value: Any) -> Any:
    """What OmegaConf resolves to `value`, even if its text holds a ${. A reference stays one."""
    if isinstance(value, dict):
        return {name: uninterpolated(item) for name, item in value.items()}
    if isinstance(value, list):
        return [uninterpolated(item) for item in value]
    if not isinstance(value, str):
        return value
    return re.sub(
        r"(\\*)(\$\{)",
        lambda m: 2 * m[1] + ("" if REFERENCE.match(value, m.start(2)) else "\\") + m[2],
        value,
    )


def _parsed(text: str) -> Override | None:
    try:
        return OverridesParser.create().parse_override(text)
    except HydraException:
        return None


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _with_numbers_as_typed(override: Override) -> Override:
    """Where a key holds text, 2024.10 is not 2024.1, be it alone, in a list or in a sweep."""
    key, _, value = str(override.input_line).partition("=")
    holds_text = KEYS.get(override.key_or_group) in (*_TEXT, list[str])
    if not holds_text or "${" in value or override.is_range_sweep() or override.is_interval_sweep():
        return override

    def as_text(match: re.Match[str]) -> str:
        word = match[0].strip()
        number = alone.value() if (alone := _parsed(f"key={word}")) else None
        return _quoted(word) if type(number) in (int, float) and str(number) != word else match[0]

    return _parsed(f"{key}={_WORD.sub(as_text, value)}") or override


def _with_quotes(key: str, value: str) -> str:
    """Quotes around each item of a list or a sweep, or else around the whole value."""
    is_text = KEYS.get(key.lstrip("+")) in _TEXT
    if listed := re.fullmatch(r"choice\((.*)\)", value, re.DOTALL):
        return f"choice({_ITEM.sub(_quoted_item, listed[1])})"
    if _FUNCTION.match(value) or (value.startswith("{") and not is_text):
        return value
    is_list = value.startswith("[") and not is_text
    is_sweep = re.fullmatch(r"[^\s,()\[\]{}]+(,[^\s,()\[\]{}]+)+", value)
    if is_list or is_sweep or value.startswith(("'", '"')):
        return _ITEM.sub(_quoted_item, value)
    return _quoted(value)


def _quoted_item(match: re.Match[str]) -> str:
    item = match[0].strip(" ")
    return item if item.startswith(("'", '"')) or _parsed(f"key={item}") else _quoted(item)


def _unescaped(text: str) -> str:
    """Before n, t or r, two backslashes stand for one. Anywhere else they are left alone."""

    def read(match: re.Match[str]) -> str:
        pairs, odd = divmod(len(match[1]), 2)
        return "\\" * pairs + (_ESCAPES[match[2]] if odd else match[2])

    return re.sub(r"(\\+)([ntr])", read, text)


def _escaped(text: str) -> str:
    def write(match: re.Match[str]) -> str:
        return 2 * match[1] + (f"\\{_LETTERS[match[2]]}" if match[2] in _LETTERS else match[2])

    return re.sub(r"(\\*)([ntr\n\t\r])", write, text)
