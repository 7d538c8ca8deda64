"""Multiple choice: the letter that a completion picks, and the letter that a row's answer means."""

import re
from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any

from grpo_frontier.rewards.answers import find_answer, joins_a_list, without_fonts
from grpo_frontier.rewards.references import listed

USUAL_CHOICE_COLUMNS = ("choices", "options")

_DRESSING = re.compile(r"[*_`$]|\\[][()]")
# "A" and "I" are also words, as in "A whale is" and "I think".
_LETTER = (
    r"(?<![A-Za-z0-9'’\\-])(?![AI] (?!is\b|or\b|and\b|because|since|as\b)[a-z])"
    r"[A-Z](?![A-Za-z0-9'’]|[-.][A-Za-z]{2})"
)
_PICK = rf"(?:[(\[]([A-Za-z])[)\]]|({_LETTER})\)?|(?<![\w'’])([a-z])(?=\)|\.?[ ]*(?:\n|\Z)))"
_LABEL = r"(?i:(?:option|choice|letter)\s{1,3})?"
_STATEMENT = re.compile(
    r"(?i:\b(?:answer|(?:correct|best|right) (?:option|choice))\b\"?(?: is| would be| must be)?"
    rf"|\bI (?:choose|pick|select)|答案是?)[\s:：=\"'-]{{0,8}}{_LABEL}{_PICK}"
)
_ALONE = re.compile(r"[(\[]?([A-Za-z])[)\]]?[.:]?")
_MENTION = re.compile(
    rf"\(([A-Z])\)|(?i:option|choice) ({_LETTER})|^[ ]*({_LETTER})(?:[.):]| -|[ ]*$)"
    rf"|({_LETTER}) is (?:the )?(?:correct|right|answer)|\b(?:is|it's) ({_LETTER})\.?\Z",
    re.MULTILINE,
)
# After a pick: another one in a list, or one that follows "or" anywhere in the sentence.
_ANOTHER = re.compile(
    rf"[ ,;/&+|]{{0,4}}(?:and )?{_LABEL}{_PICK}(?! (?:is|are|was|does|would)\b)"
    rf"|[^\n]{{0,60}}?(?:\b(?i:or|maybe|perhaps|possibly)\b|或),? ?{_LABEL}{_PICK}"
    rf"|[^\n]{{0,60}}?(?:,| and) (?:\(([A-Z])\)|([A-Z])[.)] )(?! ?(?:is|are|was|does|would)\b)"
    r"|(?<=\))[^\n]{0,60}\n[ ]*\(?([A-Z])\)(?![^\n]*\b(?:is|are|not)\b)"
)
_DENIED = re.compile(r"(?:\bnot|n't|\bexcept)(?: be)? (?:option |choice )?\Z")
_WRONG = re.compile(r" ?is (?:wrong|incorrect|false|not)\b")


def picked_letter(text: str) -> str | None:
    """The marked letter, else the one last stated as the answer, else the only one mentioned."""
    answer = find_answer(text)
    text = _DRESSING.sub("", without_fonts(answer.text)).strip()
    if alone := _ALONE.fullmatch(text):
        return alone[1].upper()
    if picks := list(_STATEMENT.finditer(text)):
        first = len(picks) - 1
        while first and joins_a_list(
            text[picks[first - 1].end() : picks[first].start()].strip(".")
        ):
            first -= 1
        picks = picks[first:]
    else:
        picks = [
            pick
            for pick in _MENTION.finditer(text)
            if not _DENIED.search(text[max(pick.start() - 20, 0) : pick.start()])
            and not _WRONG.match(text, pick.end())
        ]
        if answer.mark and not picks and (leading := re.match(_PICK, text)):
            picks = [leading]
    others = [other for pick in picks if (other := _ANOTHER.match(text, pick.end()))]
    letters = {letter.upper() for pick in picks + others for letter in pick.groups() if letter}
    return letters.pop() if len(letters) == 1 else None


def letters_meant(answer: Any, choices: Any) -> dict[str, str]:
    """The letter that `answer` means, as a "letter", an "index" from 0, or an option's "text".

    Where there are several, the likeliest is first: `2` is an index, and `"2"` a text.
    """
    labels, options = _options(choices)
    letters = letters_for(labels, len(options)) if options else ascii_uppercase
    text = str(int(answer) if isinstance(answer, float) and answer.is_integer() else answer).strip()
    if text in labels[: len(letters)]:
        return {"letter": letters[labels.index(text)]}
    if len(text) == 1 and text in letters:
        return {"letter": text}
    found: dict[str, str] = {}
    for same in (str, str.casefold):
        places = [i for i, option in enumerate(options[:26]) if same(option) == same(text)]
        if places:
            found.setdefault("text", letters[places[0]])
    if options and re.fullmatch(r"\d{1,2}", text) and int(text) < len(letters):
        index = {"index": letters[int(text)]}
        found = found | index if isinstance(answer, str) else index | found
    if not found and (letter := picked_letter(text)) and letter in letters:
        return {"letter": letter}
    return found


def letters_for(labels: Sequence[Any], count: int) -> str:
    """The options' own labels if those are letters, and else A, B, C. Prompts show the same."""
    own = [str(label).upper() for label in labels]
    are_letters = len(own) == count and set(own) <= set(ascii_uppercase)
    return "".join(own) if are_letters else ascii_uppercase[:count]


def _options(choices: Any) -> tuple[list[str], list[str]]:
    """Labels, if the data has its own, and texts: from a list, a mapping, or ARC's two lists."""
    labels: Any = []
    if isinstance(choices, Mapping):
        given = {key: text for key, text in choices.items() if text is not None}
        labels, choices = (
            (given.get("label", []), given["text"]) if "text" in given else (given, given.values())
        )
    elif isinstance(choices, str):
        choices = listed(choices)
    texts = [] if choices is None or isinstance(choices, int | float) else list(choices)
    if texts and all(isinstance(item, Mapping) for item in texts):
        labels, texts = ([item.get(key) for item in texts] for key in ("label", "text"))
    return [str(label) for label in labels], [str(text).strip() for text in texts]
