"""The grammar of a sentence that states one value: a subject, a link, the value and its label.

The patterns read outlines, in which each value is `#` and each sentence is a line. Only a link may
lead to a value, so "is not #", "is almost #" and "differs from #" state none.
"""

import re

_VERBS = (
    "add|buy|contain|cost|count|earn|eat|end|equal|find|gain|get|give|hold|increase|decrease|keep"
    "|leave|lose|make|need|obtain|owe|pay|read|receive|save|score|sell|spend|take|total|weigh|yield"
    "|become|became|ate|bought|built|caught|drank|drove|found|gave|got|grew|held|kept|lost|made|cut"
    "|paid|ran|saw|sent|slept|sold|spent|swam|took|won|wrote|leaving|giving|making|totaling"
)
_LINK = (
    rf"(?:{_VERBS})(?:e?s|e?d)?(?: up)?(?: (?:for|in|at|with|by|\w+ing))?"
    r"|is|are|am|was|were|has|have|had|(?:it|that|there|he|she)'s|left with|results? in"
    r"|(?:will|would|must|should|\w+'ll|(?:going|needs?|has|have|out|found) to)(?: then| now)? be"
    r"|needs? (?:to \w+ )?at least|can (?!be)\w+ (?:at most|up to)"
    r"|(?:equal|equivalent|comes?(?: out)?|came|amounts?|(?:add|sum)s?(?: up)?|works out"
    r"|simplifies|evaluates|reduces|rose|fell|(?:in|de)creased|round\w*(?: up| down)?) to"
    r"|(?:sum|total|cost|price|profit|loss|value|speed|rate|area|average|age|length|distance) of"
    r"|so|thus|hence|therefore|then|altogether|yes|sure|say|choose|pick|select|go with"
    r"|answer|result|sum|solution|ist|sind|es|son|est|sont|è|é|jest|wynosi|равно|составляет"
)
_FILLER = (
    r"now|just|only|exactly|precisely|still|also|indeed|simply|actually|clearly|approximately|about"
    r"|another|an (?:additional|extra)|an?|the number|of course|worth|us|you|me|him|her|them|away"
)
LINK = re.compile(
    rf"(?:\b(?:{_LINK})\b|(?<![<>!/])[=≈]|(?<![#\d]):|:(?= )|(?<!不)(?:是|为|等于|有|は))"
    rf"(?:,? (?:{_FILLER})\b)*",
    re.IGNORECASE,
)
_LINKED = re.compile(rf"(?:{LINK.pattern}|(?:\A|\n) ?(?:{_FILLER})?)[ ,(]*\Z", re.IGNORECASE)
# Any verb leads to a value that has a label: "Ann knits # scarves", "it took Tom # days".
_VERB = re.compile(
    r"(?:\b(?i:they|we|will|would|should|can|must|to) (?!be |\w+ly )[a-z]+"
    r"|\w (?!\w*(?:wards|times))[a-z]{2,}(?:ed|[^su\W]s)(?: up)?"
    rf"|\b(?:g[ai]ves?|took|takes?|costs?|paid|pays) (?:[A-Z]|the )\w+)(?: (?:{_FILLER}))? \Z"
)
_NOT = r"(?:\b(?:not|never|cannot|no|nor|nie|non|não)|n't)"
_OR = r"(?:\b(?:or|alternatively|otherwise|maybe|perhaps)\b|或)"
# Any words may lead to a box, and any subject to a link, but for these: a sign, in symbols or in
# words; a denial of the statement; an "or" that makes it the second of two.
_OPERAND = re.compile(
    r"(?i)(?:[-+×*/÷^<>≤≥≠±√]|[<>!]=|\\(?:[lg]eq?|[lg]t|neq?|pm|sqrt)|\b(?:(?<!left )over|under"
    r"|above|below|is up to|almost|nearly|between # and|minus|negative|plus|twice|(?:root|half) of"
    r"|exceed\w*|surpass\w*|approaches|anything but|except)"
    rf"|(?:\bthan(?: or equal to)?|\bat least|\bat most|\b(?:is|be) ?{_NOT}|{_OR})[,:]?\n?"
    rf"|{_NOT}(?:(?: (?!(?:is|are|was|were|has|so|but|and)\b)\w+){{0,4}}| \w ?=)"
    rf"|(?:{_NOT} (?:think|believe|say|sure|true)|doubt|false that|if it|wrong answer)[^,;\n]*"
    rf"|(?:\A|[\n#,;]|# \w+) ?{_OR},?(?: [a-z']+){{0,4}}(?: ?[=:])?)[ (]*\Z"
)
_EXTREME = re.compile(r"(?:needs? (?:to \w+ )?at least|can (?!be)\w+ at most) ?\Z")
# What follows one of these describes the value, and may hold others: "in # days", "as # + # = #".
_DESCRIPTION = re.compile(
    r"\b(?:in|for|per|on|with|from|at|among|across|during|after|before|when|where|because|since"
    r"|(?<!well )as(?! well)|which|that|who|by \w+ing|(?:the|all|each|his|her|not|unlike)(?= #)"
    r"|(?<=[a-z] )(?<!out )(?:of|to(?= [a-z])|over(?= # [a-z])))\b"
)
_SPELT = r"(?:one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen|a half)\b"
_WORKING = re.compile(rf" \((?:[^()]*#[^()#]+#[^()]*|{_SPELT})\)|\b(?:because|since) [^,;]*")
_VERDICT = rf"(?:is|'s|be) (?:wrong|incorrect|false)|{_NOT}(?: be)? (?:right|correct|the answer)"
# A label is words, so not: a sign or another value; a variable; an operation; a verdict.
_NO_LABEL = re.compile(
    r"[#+×*÷^_<>≤≥≠≈=±√|\\π∞]|(?<![a-z])-(?! ?[a-z]{2})|/(?! ?[a-z])|\A ?\.\.\."
    r"|\A[ /]?(?![gmshlLKJNWVACF]|[aI] \w|[a-z][-.]\w)(?:[A-Za-z]|xy|pi|sqrt|sin|cos|log|ln)\b"
    r"|\b(?:plus|minus|squared|cubed|factorial|doubled|halved|divided|power|below zero|ish)\b"
    rf"|(?:\A|\b(?:and|to|times|point)) ?(?:{_SPELT}(?!-)|thirds)|\A\W*(?:\w+\W+){{0,2}}{_OR}"
    rf"|\A ?(?:not|and|negative)\b(?: \w+){{0,2}}\W*\Z|\A is (?:not|too)\b|{_VERDICT}"
)
_OPEN_ENDED = re.compile(
    rf"\?|{_OR}\W*(?:\w+\W+){{0,3}}(?:#|{_SPELT})|(?:\b(?:least|most|max|maximum|minimum|at best)"
    rf"|(?:{_OR}|\band|,)(?: \w+ly)? (?:more|less|fewer|so|up|above|below|higher|lower))\W*\Z"
)
_EXPLANATION = re.compile(rf"(?i)\n(?!.*(?:answer|{_OR})).*:\n")  # a heading, such as "Why:"
# A later sentence that begins with "or", takes the answer back, or is little more than a value.
_RETRACTION = re.compile(rf"(?i)\A\W*{_OR}(?:.*#|(\W+\w+){{1,3}}\W*\Z)|th(at|is) ?({_VERDICT})")
_BARE_VALUE = re.compile(
    r"(?<![-+×*/÷=^] )(?<![-+×*/÷=^])(?<! and )(?<! of )(?<! to )(?<! by )#[ .!?)]*\Z"
    r"|\A\W*(?:\w+,? )?#(?! is (?:wrong|incorrect|not))(?:[ )]+\w+){1,3}\W*\Z|\b(?:be|[Ii]t is) #"
)


def is_linked(lead: str, has_label: bool = False) -> bool:
    """Whether the text before a value leads straight to it."""
    return bool(_LINKED.search(lead[-60:]) or (has_label and _VERB.search(lead[-60:])))


def is_operand(lead: str) -> bool:
    """Whether the text before a value computes with it, denies it or offers it as a second one."""
    return bool(_OPERAND.search(lead[-100:])) and not _EXTREME.search(lead[-100:])


def only_describes(rest: str) -> bool:
    """Whether the text after a value leaves it as it is, and offers no other."""
    tail, *later = _EXPLANATION.split(rest[:400])[0].split("\n")
    following = next((line for line in later if "#" in line), "")
    labels = (_DESCRIPTION.split(part)[0] for part in re.split(r"[,;:()—]", _WORKING.sub("", tail)))
    return not (
        _OPEN_ENDED.search(tail)
        or any(map(_NO_LABEL.search, labels))
        or any(map(_RETRACTION.search, [*later[:1], following]))
        or _BARE_VALUE.search(_DESCRIPTION.split(following)[0].rstrip())
    )
