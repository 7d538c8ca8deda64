"""Reading an answer's whole span as one value."""

import re
from collections.abc import Callable
from fractions import Fraction

from grpo_frontier.rewards.answers import Span, stated_answer
from grpo_frontier.rewards.numerals import outline
from grpo_frontier.rewards.statements import is_linked, is_operand, only_describes
from grpo_frontier.rewards.units import Value

Outliner = Callable[[str], tuple[str, list[Value]]]  # text with each value as `#`, and the values

_LONGEST = 2000  # characters of a span that are read
# The rest of a sentence that only says how its value came about.
_REASON = re.compile(
    r"(?: ?(?!and|so)[\w%]++){0,3}(?:,? (?:(?:because|since) [^,]*"
    r"|(?:after|when|to|by \w+ing) [^,=]*)| \([^()]*\)[\w .!]*)"
)
_PREPOSITION = re.compile(r"(?i)(?:(?<!#),|\b(?:in|for|at|with|after|into)) \Z")
_ARITHMETIC = re.compile(r"(?i)(?:\A|[\n=:]|\b(?:is|so|are)) ?(#(?: ?[-+×*/÷] ?#)*) ?[=≈] ?\Z")
# The same words once more, with another value: "It is 8. It is 9", "x = 8, y = 9", "7, 8, 9".
_REPEATED = re.compile(
    r"(?i)(?:\A|\n|#,) ?(?:([^#\n]{0,30}?) ?#[ .,;\n]+(?:and )?\1|\w ?= ?#(?:,|;| and)+ \w ?=) ?\Z"
)
_JOINER = re.compile(r"[ ,]{0,3}(?:\(?(?:\bor\b|[=≈]|that is|i\.e\.)|\()[ ,]{0,3}\Z")
# A second word or expression cannot be told from a remark, as a second number can.
_SECOND_WORD = re.compile(
    r" ?(?:/|and (?!we)|(?:\w+ )?[A-Z]\w*\W*(?:\n|\Z))"
    r"|[^,;(\n]*[,;(](?! ?(?:\n|(?:the|an?|and we|so|as|because|since|which|where|for|in)\b))"
)


def read_value(span: Span, outliner: Outliner = outline) -> Value | None:
    """The one value that a span states. In prose, that is in the last sentence that has any."""
    stated = stated_answer(span)
    return (stated and _read(stated, outliner)) or _read(span, outliner)


def stands_alone(span: Span) -> bool:
    """Whether the text around an answer of any kind neither changes it nor offers another."""
    rest, (one, *_) = outline(f"1 {span.after[:800]}")
    if one.value != 1:  # "million" or "/2" follows
        return False
    if outline(span.text)[0].strip() == "#":
        return _read(span, outline) is not None
    lead = outline(span.before[-200:])[0]
    return not is_operand(lead) and only_describes(rest[1:]) and not _SECOND_WORD.match(rest, 1)


def _read(span: Span, outliner: Outliner) -> Value | None:
    text = span.text.strip()[:_LONGEST] if span.mark == "stated" else span.text.strip()[-_LONGEST:]
    inside, values = outliner(text)
    if not values or inside == "#!":  # a factorial, where "It is 9!" is only glad
        return None
    # What surrounds a mark counts too, as in "-\boxed{9}" and "\boxed{9} million".
    outer, earlier = outliner(span.before[-200:])
    index = _stated_index(inside.split("#"), values, first_only=span.mark == "stated")
    whole, values = outliner(f"{text} {span.after[:800]}") if span.after else (inside, values)
    if index is None or index >= len(values) or (found := values[index]).value is None:
        return None
    gaps = whole.split("#")
    lead, earlier = "#".join(gaps[: index + 1]), earlier + values[:index]
    follows = all(_follows(found, earlier, one[-200:]) for one in {lead, outer + lead})
    rest = _without_restatements(found, values[index + 1 :], gaps[index + 1 :])
    return found if follows and only_describes(rest) else None


def _stated_index(gaps: list[str], values: list[Value], first_only: bool) -> int | None:
    """Of the last sentence that has values: the last one that a link leads to, reasons apart."""
    if first_only:
        return 0 if is_linked(gaps[0]) and not re.search(r"\n|=.*\n|\w{2}.*=", gaps[0]) else None
    last, found = len(values) - 1, None
    first = next((i for i in range(last, 0, -1) if "\n" in gaps[i]), 0)
    for index in range(max(first, last - 50), last + 1):
        lead, tail = "#".join(gaps[: index + 1]), "#".join(gaps[index + 1 :]).partition("\n")[0]
        has_label = bool(values[index].unit or re.match(r" ?[^\W\d]", tail))
        if is_linked(lead, has_label):
            found = index
            if _REASON.fullmatch(tail[:200]):
                break
    # "It is done in 9 days" states 9, but "She earns $3 in 9 days" does not.
    return last if found is None and has_label and _PREPOSITION.search(lead[-10:]) else found


def _follows(found: Value, earlier: list[Value], lead: str) -> bool:
    """Whether the value agrees with the arithmetic before it, and is no second guess."""
    if (sums := _ARITHMETIC.search(lead)) and isinstance(found.value, Fraction):
        signs, terms = ["+", *re.findall(r"[-+×*/÷]", sums[1])], list[Fraction]()
        for sign, (value, _) in zip(signs, earlier[-len(signs) :], strict=True):
            if not isinstance(value, Fraction) or (sign in "/÷" and not value):
                return False
            if sign in "+-":
                terms.append(value if sign == "+" else -value)
            else:
                terms[-1] *= value if sign in "×*" else 1 / value
        scales = (1, 100) if {"%", "¢"} & set(found.unit) else (1, 10**6, 10**9)
        return any(abs(sum(terms) * scale - found.value) < 1 for scale in scales)
    if re.search(r"[-+×*/÷] ?#,? or ?\Z", lead) or ("#" in lead and earlier[-1].is_said_by(found)):
        return not is_operand(re.sub(r"\bor\b", "is", lead))  # "3 × 3, or 9"
    return not is_operand(lead) and not _REPEATED.search(lead)


def _without_restatements(found: Value, values: list[Value], gaps: list[str]) -> str:
    """The outline after the value, less those that say it again: "9 hours, or 540 minutes"."""
    rest = gaps[0]
    for other, gap in zip(values[:20], gaps[1:], strict=False):
        joiner, (head, newline, line) = _JOINER.search(rest[-20:]), rest.rpartition("\n")
        is_whole = not re.match(r" ?[-+×*/÷^]", gap)
        if is_whole and newline and other.value == found.value and is_linked(line):
            rest = head + newline + gap
        elif is_whole and joiner and found.is_said_by(other):
            rest = rest.removesuffix(joiner[0]) + ", as said" + gap
        else:
            rest += "#" + gap
    return rest
