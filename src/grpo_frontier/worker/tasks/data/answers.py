"""A row's answer as the built-in rewards should read it, however a spreadsheet spelled it."""

import math
import re
from typing import Any

from grpo_frontier.errors import BadInput
from grpo_frontier.rewards.options import Option, letters_meant, named_items
from grpo_frontier.rewards.reading import reference_number
from grpo_frontier.rewards.references import accepted, float_spellings
from grpo_frontier.spec import TaskSpec
from grpo_frontier.spec.task import ANSWER_REWARDS
from grpo_frontier.worker.tasks.data.cells import is_empty
from grpo_frontier.worker.tasks.data.examples import BadRow
from grpo_frontier.worker.tasks.data.readers.record import Record, shown

_SPACES = " \u00a0\u2009\u202f'’"
_NUMERAL = re.compile(
    rf"([-−+]?[$€£¥₹]?\s?)(\d[\d.,{_SPACES}]{{0,40}}(?<=\d))([eE][-+]?\d+|\s?[%$€£¥₹]|)"
)
_SPREADSHEET_ERROR = re.compile(r"#(?:DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|#{4,})")
_FIX = "Set task.decimal_mark=point or task.decimal_mark=comma."


class References:
    """Reads the answers of one source in order, since earlier ones show how to read later ones."""

    def __init__(self, spec: TaskSpec) -> None:
        self._rewards, self._mark = spec.rewards, spec.decimal_mark
        # The first answer with a decimal "point", with a "comma", and with "either", as 1,234 has.
        self._first: dict[str, str] = {}
        self._semicolons = False
        self._choice_kinds: set[str] = set()  # how earlier answers named their choice
        # With another judge in the list, `number` and `choice` may pass over what they cannot read.
        self._is_only_judge = sum(r in ANSWER_REWARDS or ":" in r for r in spec.rewards) == 1

    def read(self, value: Any, record: Record, options: list[Option]) -> str | list[str]:
        """Text, or a list of texts of which any is right, or under `choice` all."""
        items, texts = value if isinstance(value, list) and value else [value], []
        for item in items:
            text = self._text(item, record)
            if "choice" in self._rewards:
                letters = [self._letter(one, options) for one in named_items(item, options)]
                texts += letters if all(letters) else [text]
            elif isinstance(item, float) and item.is_integer():
                texts += float_spellings(item + 0.0)  # the last digits of a large one are noise
            else:
                texts.append(text)
        return texts if items is value or len(texts) > 1 else texts[0]

    def finish(self) -> None:
        if self._semicolons and self._first.keys() == {"either"}:
            raise BadInput(
                f"{self._first['either']} could hold decimals or thousands, since tables with "
                f"semicolons often have decimal commas. {_FIX}"
            )

    def _letter(self, value: Any, options: list[Option]) -> str:
        """Empty in a row that is for another reward."""
        found = letters_meant(value, options)
        if not found and (options or self._is_only_judge):
            raise BadRow(
                f"the answer {shown(value)} names no choice. The reward `choice` needs a letter, "
                "or a `choices` column and an option's text or its index from 0"
            )
        if len(found) == 1:
            self._choice_kinds |= found.keys()
        elif len(known := self._choice_kinds & found.keys()) == 1:
            return found[known.pop()]
        elif len(set(found.values())) > 1 and isinstance(value, str):
            raise BadRow(
                f"the answer {shown(value)} is the text of choice {found['text']} and the index "
                f"of choice {found['index']}, so write it as a letter"
            )
        return next(iter(found.values()), "")

    def _text(self, value: Any, record: Record) -> str:
        if is_empty(value):
            raise BadRow("the answer is empty")
        if isinstance(value, list | dict | bytes) or value in (math.inf, -math.inf):
            raise BadRow(f"the answer must be text or a number, not {shown(value)}")
        text = str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
        if text.isdecimal():
            return text
        if _SPREADSHEET_ERROR.fullmatch(text):
            raise BadRow(f"the answer is a spreadsheet's error, {text}")
        is_number = "number" in self._rewards
        # To `math`, 1,2 is a pair unless something says otherwise. To `exact` it is text.
        is_math = "math" in self._rewards and (record.semicolons or self._mark != "auto")
        if isinstance(value, str) and (is_number or is_math):
            text = self._with_point(text, record)
        if is_number and self._is_only_judge and not all(map(reference_number, accepted(text))):
            raise BadRow(
                f"the answer {shown(text)} is not one number, which the reward `number` needs "
                "(task.rewards=[math] compares expressions, [choice] an option's letter, and "
                "[exact] text)"
            )
        return text

    def _with_point(self, text: str, record: Record) -> str:
        if not (numeral := _NUMERAL.fullmatch(text)):
            return text
        before, digits, after = numeral.groups()
        readings = {
            mark: re.sub(rf"[^\d{sign}]", "", digits).replace(sign, ".")
            for mark, sign, group in (("point", ".", ","), ("comma", ",", "."))
            if re.fullmatch(rf"([1-9]\d?\d?([{group}{_SPACES}]\d{{3}})+|\d+)([{sign}]\d+)?", digits)
        }
        mark = self._infer(readings, text, record) if self._mark == "auto" else self._mark
        if mark == "comma" and readings and mark not in readings:
            raise BadRow(f"{shown(text)} does not fit task.decimal_mark=comma")
        return f"{before}{readings[mark]}{after}" if mark in readings else text

    def _infer(self, readings: dict[str, str], text: str, record: Record) -> str:
        """The point, until an answer proves the comma. Earlier ones must then have had neither."""
        first, self._semicolons = self._first, record.semicolons
        if len(readings) == 1:
            first.setdefault(min(readings), f"{record.where}: the answer {shown(text)}")
        elif len(set(readings.values())) > 1 and "comma" not in first:
            first.setdefault("either", f"{record.where}: the answer {shown(text)}")
        if "comma" in first and (other := first.get("point", first.get("either"))):
            holds = "has a decimal point" if "point" in first else "could hold thousands"
            raise BadInput(f"{other} {holds}, but {first['comma']} has a decimal comma. {_FIX}")
        return "comma" if "comma" in first else "point"
