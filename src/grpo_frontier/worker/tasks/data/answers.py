"""A row's answer as the built-in rewards should read it, however a spreadsheet spelled it."""

import math
import re
from typing import Any

from grpo_frontier.errors import BadInput
from grpo_frontier.rewards.letters import USUAL_CHOICE_COLUMNS, letters_meant, right_letters
from grpo_frontier.rewards.reading import reference_number
from grpo_frontier.rewards.references import accepted, float_spellings
from grpo_frontier.spec import TaskSpec
from grpo_frontier.spec.task import ANSWER_REWARDS
from grpo_frontier.worker.tasks.data.cells import unpacked
from grpo_frontier.worker.tasks.data.choices import CHOICE_COLUMNS
from grpo_frontier.worker.tasks.data.examples import BadRow
from grpo_frontier.worker.tasks.data.readers.columns import fold
from grpo_frontier.worker.tasks.data.readers.record import Record, shown

_SPACES = " \u00a0\u2009\u202f'’"
_NUMERAL = re.compile(
    rf"([-−+]?[$€£¥₹]?\s?)(\d[\d.,{_SPACES}]{{0,40}}(?<=\d))([eE][-+]?\d+|\s?[%$€£¥₹]|)"
)
_SPREADSHEET_ERROR = re.compile(r"#(?:DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|#{4,})")
_FIX = "Set task.decimal_mark=point or task.decimal_mark=comma."


class References:
    """Reads the answers of one source, in order: earlier ones show its decimal mark."""

    def __init__(self, spec: TaskSpec) -> None:
        self._spec = spec
        self._shown: dict[str, str] = {}  # decimal mark -> the first answer that proves it
        self._assumed: str | None = None  # the first answer like 1,234 that was read with a point
        self._semicolons = False
        self._choice_kinds: set[str] = set()  # how earlier answers named their choice
        # With another judge in the list, `number` and `choice` may pass over what they cannot read.
        self._judges = sum(name in ANSWER_REWARDS or ":" in name for name in spec.rewards)
        self._numbers_only = "number" in spec.rewards and self._judges == 1

    def read(self, value: Any, record: Record) -> str | list[str]:
        """Text, or a list of texts of which any is right, or under `choice` all."""
        items = value if isinstance(value, list) and value else [value]
        texts = [text for item in items for text in self._texts(item, record)]
        return texts if items is value or len(texts) > 1 else texts[0]

    def finish(self) -> None:
        if self._assumed and self._semicolons and "point" not in self._shown:
            raise BadInput(
                f"{self._assumed} could hold decimals or thousands, since tables with semicolons "
                f"often have decimal commas. {_FIX}"
            )

    def _texts(self, value: Any, record: Record) -> list[str]:
        text = self._one(value, record)
        if "choice" in self._spec.rewards:
            items = [value] if letters_meant(value, _choices(record)) else accepted(value)
            if len(items) == 1 and len(letters := right_letters(value, _choices(record))) > 1:
                return letters  # the cell "A, D"
            return [self._letter(item, text, record) for item in items]
        # As text, a whole number no longer shows that it was a float, whose last digits are noise.
        is_whole = isinstance(value, float) and value.is_integer()
        return float_spellings(value + 0.0) if is_whole else [text]

    def _letter(self, value: Any, text: str, record: Record) -> str:
        found = letters_meant(value, _choices(record))
        answer = f"{record.where}: the answer {shown(value)}"
        if not found and self._judges > 1 and not _choices(record):
            return text  # a row for another reward
        if not found:
            raise BadRow(
                f"{answer} names no choice. The reward `choice` needs a letter, or a `choices` "
                "column and an option's text or its index from 0"
            )
        if len(found) == 1:
            self._choice_kinds |= found.keys()
        elif len(known := self._choice_kinds & found.keys()) == 1:
            return found[known.pop()]
        elif len(set(found.values())) > 1 and isinstance(value, str):
            raise BadRow(
                f"{answer} is the text of choice {found['text']} and the index of choice "
                f"{found['index']}, so write it as a letter"
            )
        return next(iter(found.values()))

    def _one(self, value: Any, record: Record) -> str:
        where = record.where
        if isinstance(value, dict | bytes) or (isinstance(value, list) and value):
            raise BadRow(f"{where}: the answer must be text or a number, not {shown(value)}")
        if isinstance(value, float):
            if not math.isfinite(value):
                raise BadRow(f"{where}: the answer is {value}")
            value = int(value) if value.is_integer() else value
        text = "" if value is None or value == [] else str(value).strip()
        if not text:
            raise BadRow(f"{where}: the answer is empty")
        if _SPREADSHEET_ERROR.fullmatch(text):
            raise BadRow(f"{where}: the answer is a spreadsheet's error, {text}")
        if text.isdecimal():
            return text
        if isinstance(value, str) and self._reads_numerals(record):
            text = self._with_point(text, record)
        if self._numbers_only and not all(map(reference_number, accepted(text))):
            raise BadRow(
                f"{where}: the answer {shown(text)} is not one number, which the reward `number` "
                "needs (task.rewards=[math] compares expressions, [choice] an option's letter, "
                "and [exact] text)"
            )
        return text

    def _reads_numerals(self, record: Record) -> bool:
        """To `math`, 1,2 is a pair unless something says otherwise. To `exact` it is text."""
        rewards, mark = self._spec.rewards, self._spec.decimal_mark
        return "number" in rewards or ("math" in rewards and (record.semicolons or mark != "auto"))

    def _with_point(self, text: str, record: Record) -> str:
        if not (numeral := _NUMERAL.fullmatch(text)):
            return text
        before, digits, after = numeral.groups()
        readings = {
            mark: re.sub(rf"[^\d{sign}]", "", digits).replace(sign, ".")
            for mark, sign, group in (("point", ".", ","), ("comma", ",", "."))
            if re.fullmatch(rf"([1-9]\d?\d?([{group}{_SPACES}]\d{{3}})+|\d+)([{sign}]\d+)?", digits)
        }
        mark = self._spec.decimal_mark
        if mark == "auto" and readings:
            self._semicolons = record.semicolons
            mark = self._infer(readings, f"{record.where}: the answer {shown(text)}")
        if mark == "comma" and readings and mark not in readings:
            raise BadRow(f"{record.where}: {shown(text)} does not fit task.decimal_mark=comma")
        return f"{before}{readings[mark]}{after}" if mark in readings else text

    def _infer(self, readings: dict[str, str], answer: str) -> str:
        if len(set(readings.values())) > 1:
            if "comma" in self._shown:
                return "comma"
            self._assumed = self._assumed or answer
        if len(readings) > 1:
            return "point"
        (mark,) = readings
        self._shown.setdefault(mark, answer)
        if "comma" in self._shown and (other := self._shown.get("point", self._assumed)):
            holds = "has a decimal point" if "point" in self._shown else "could hold thousands"
            raise BadInput(
                f"{other} {holds}, but {self._shown['comma']} has a decimal comma. {_FIX}"
            )
        return mark


def _choices(record: Record) -> Any:
    columns = {fold(name): value for name, value in record.values.items()}
    names = (*USUAL_CHOICE_COLUMNS, *filter(CHOICE_COLUMNS.fullmatch, columns))
    choices = next((columns[name] for name in names if name in columns), None)
    if isinstance(choices, str) and choices.startswith(("{", "[{")):
        return unpacked(choices, record.where)
    return choices
