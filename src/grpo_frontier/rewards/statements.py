"""What may stand before and after a value in a sentence that states it.

The functions read outlines, in which each value is `#` and each sentence is a line.
"""

import functools
import re

_pattern = functools.partial(re.compile, flags=re.IGNORECASE)

# A link is a word that states the value after it: "is #", "pays #", "comes to #", "a total of #".
_VERBS = (
    "add|buy|contain|cost|count|earn|eat|end|equal|find|gain|get|give|hold|increase|decrease|keep"
    "|leave|lose|make|need|obtain|owe|pay|read|receive|save|score|sell|spend|take|total|weigh|yield"
    "|become|became|ate|bought|built|caught|drank|drove|found|gave|got|grew|held|kept|lost|made|cut"
    "|paid|ran|saw|sent|slept|sold|spent|swam|took|won|wrote|leaving|giving|making|totaling"
)
_EXTREME = r"needs? (?:to \w+ )?at least|can (?!be)\w+ (?:at most|up to)"  # answers "how few?"
_LINKS = (
    rf"(?:{_VERBS})(?:e?s|e?d)?(?: up)?(?: (?:for|in|at|with|by|\w+ing))?|{_EXTREME}"
    r"|is|are|am|was|were|has|have|had|(?:it|that|there|he|she)'s|left with|results? in"
    r"|(?:will|would|must|should|\w+'ll|(?:going|needs?|has|out|found) to) be"
    r"|(?:equal|equivalent|comes?|came|amounts?|(?:comes|works) out|(?:add|sum)s? up|simplifies"
    r"|evaluates|reduces|rose|fell|(?:in|de)creased|round\w*(?: up| down)?) to"
    r"|(?:sum|total|cost|price|profit|loss|value|speed|rate|area|average|age|length|distance) of"
    r"|so|thus|hence|therefore|then|altogether|yes|sure|choose|pick|select|go with|answer|result"
    r"|ist|sind|es|son|est|sont|è|é|jest|wynosi|равно|составляет"
)
# These may stand between a link and its value: "is exactly #", "gives us #".
_FILLERS = (
    "now|just|only|exactly|still|also|indeed|simply|actually|approximately|about|another"
    "|an additional|an extra|an?|the number|worth|us|you|me|him|her|them|away"
)
LINK = _pattern(  # also "x = #", "Total: #" and "答案是#", but not "x <= #" or the ratio "#:#"
    rf"(?:\b(?:{_LINKS})\b|(?<![<>!/])[=≈]|(?<![#\d]):|:(?= )|(?<!不)(?:是|为|等于|有|は))"
    rf"(?:,? (?:{_FILLERS})\b)*"
)
_LINKED = _pattern(rf"(?:{LINK.pattern}|(?:\A|\n) ?(?:{_FILLERS})?)[ ,(]*\Z")  # or "# apples"
# Before a value with a label, any verb is a link: "Ann knits # scarves", "they walk # miles".
_ANY_VERB = _pattern(
    r"(?:\b(?:they|we|will|would|should|can|must|to) (?!be |\w+ly )[a-z]+"
    r"|\w (?!\w*(?:wards|times))[a-z]{2,}(?:ed|[^su\W]s)(?: up)?"
    rf"|\b(?:g[ai]ves?|took|takes?) (?-i:[A-Z])\w+)(?: (?:{_FILLERS}))? \Z"  # "took Tom # days"
)

_SIGN = r"[+×*÷^<>≤≥≠±√]|[<>!]="
_OR = r"(?:\b(?:or|alternatively|otherwise|maybe|perhaps)\b|或)"
_NOT = r"(?:\b(?:not|never|cannot|no|nor|nie|non|não)\b|n't)"
# Straight before a value, these make it part of another: "# + #", "over #", "# to #", "\le #".
_OPERATOR = _pattern(
    rf"(?:{_SIGN}|[-/]|\\(?:[lg]eq?|[lg]t|neq?|pm|sqrt)|# (?:to|up to|through)|between # and"
    r"|\b(?:than|at least|at most|is up to|(?<!left )over|under|above|below|almost|nearly|minus"
    r"|negative|plus|twice|root of|half of|exceed\w*|surpass\w*|approaches|except|anything but"
    r"|(?:wrong|incorrect) answer(?::| is)|(?:bound|guess|guess #):))[ (]*\Z"  # "Lower bound: #"
)
# Late in its clause, these keep a value from being stated: "does not have #", "I doubt it is #".
_DOUBT = _pattern(rf"(?:{_OR}|{_NOT})(?!(?: \S+){{5}})|{_NOT} think|\b(?:doubt|false that|if it)\b")
_CLAUSE_END = _pattern(r"[,;\n]|:(?= \w)|\b(?:so|but|and|then)\b")  # "It is not odd, so it is #"
# A comma or a line end after these ends no clause: "Alternatively, #".
_UNFINISHED = _pattern(rf"({_OR}|\b(?:than|at least|at most|is not))[,:]?\s")
# A subject may hold any word: "The number who did not pass is".
_SUBJECT = _pattern(r"\b(?:the|who) .*?(?:(?<!that )(?<!who )\b(?:is|are|was|were|be)\b|[=:])")

_SPELT = _pattern(  # "two" is a value like any other, but not in "two-digit"
    r"\b(?:one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen|twenty|half)\b"
    r"(?!-| of)"
)
# After a value, a clause that explains it may hold others: "because # + # = #", "(# red, # green)".
_EXPLANATION = _pattern(
    r"\b(?:because|since|(?<!well )as(?! well)|which|that|who|when|where|after|before|by \w+ing"
    r"|(?<=[a-z] )to(?= [a-z])(?! the power))\b[^,;]*|\([^()]*#[^()#]+#[^()]*\)"
)
# So may a phrase that describes it: "in # days", "for # cats and # dogs", "not #", "#-digit".
_PHRASE = _pattern(
    r"\b(?:in|for|per|on|with|from|at|among|across|during|the|all|each|every|his|her|not|unlike"
    r"|(?<=[a-z] )(?<!out )(?:of|over))(?: \w+)? #(?: \w+ and # [a-z])?|#-[a-z]{3}"
)
# What then remains must be a label, such as "apples left". None of these is one.
_VERDICT = rf"(?:is|'s|be) (?:wrong|incorrect|false)|{_NOT}(?: be)? (?:right|correct|the answer)"
_NO_LABEL = _pattern(
    rf"[#_≈=|\\π∞]|{_SIGN}|\A(?:\.\.\.|-?ish)"  # another value, a formula, "#-ish"
    r"|(?<![a-z])-(?! ?[a-z]{2})|/(?! ?[a-z])"  # "# - x", but not "#-year-old" or "#/hour"
    r"|\b(?:plus|minus|squared|cubed|factorial|doubled|halved|divided|power|thirds|below zero)\b"
    r"|(?:\A[ /]?|\b(?:than|times) )"  # a variable, as in "#x" or "# more than x", but no unit
    r"(?-i:(?![gmshlLKJNWVACF]|[aI] \w|[a-z][-.]\w)(?:[A-Za-z]|xy|pi|sqrt|sin|cos|log|ln))\b"
    rf"|\A\W*(?:\w+\W+){{0,2}}{_OR}"  # "# or so", but not "# pupils like chess or draughts"
    r"|\A ?(?:not|but not|and|negative)\b(?: \w+){0,2}\W*\Z"  # "# and change"
    rf"|\A is (?:not|too)\b|{_VERDICT}"  # "# is too small"
)
# No part of the sentence may leave the value open: "#?", "# in all or #", "# in all at most".
_OPEN_ENDED = _pattern(
    rf"\?|{_OR}\W*(?:\w+\W+){{0,3}}#|(?:at (?:least|most|best)|(?-i:max)|maximum|minimum"
    rf"|(?:{_OR}|\band|\wly|,) (?:more|less|fewer|so|up|above|below|higher|lower)) ?(?:[,;)]|\W*\Z)"
)
# What follows may not take it back: "Or maybe #", "Actually, no", "That is wrong", "It is not 9".
_RETRACTION = _pattern(
    rf"\n\W*(?:{_OR}(?:.*#|(?:\W+\w+){{1,3}}\W*(?:\n|\Z))|(?:no |but )?wait\b|actually\b|no[,.!])"
    rf"|\A(?:[^#]*\bth(?:at|is)|[^#\n]*which) ?(?:is )?(?:{_VERDICT})|\bnot the same value"
)
# Nor may the next one with a value just give it: "It might be #", "So she has #", "# is possible".
_OTHER_VALUE = _pattern(
    r"\b(?:be|it is|answer is) #|\A[^#]*#[ .!?)]*\Z|\A[#\W]*\Z"
    r"|\A\W*(?:\w+,? )?#(?! is (?:wrong|incorrect|not))(?:[ )]+\w+){1,3}\W*\Z"
)
_HEADING = _pattern(rf"\n(?!.*(?:answer|{_OR})).*:\n")  # "Why:", under which any value may come up


def is_linked(lead: str, has_label: bool = False) -> bool:
    """Whether the text before a value leads straight to it, as "is" does and "is close to" not."""
    return bool(_LINKED.search(lead[-60:]) or (has_label and _ANY_VERB.search(lead[-60:])))


def is_operand(lead: str) -> bool:
    """Whether the text before a value computes with it, denies it or offers it as a second one."""
    lead = _UNFINISHED.sub(r"\1 ", re.sub(_EXTREME, "is", lead[-100:]))
    clause = _SUBJECT.sub("", _CLAUSE_END.split(lead)[-1])
    return bool(_OPERATOR.search(lead) or _DOUBT.search(clause))


def only_describes(rest: str) -> bool:
    """Whether the text after a value leaves it as it is, and offers no other."""
    rest = _HEADING.split(rest[:400])[0]
    tail, *later = rest.split("\n")
    tail = _SPELT.sub("#", tail)
    label = _PHRASE.sub("", _EXPLANATION.sub("", tail))
    following = next((line for line in later if "#" in _PHRASE.sub("", line)), None)
    return not (
        _NO_LABEL.search(label)
        or _OPEN_ENDED.search(tail)
        or _RETRACTION.search(rest)
        or (following and _OTHER_VALUE.search(following))
    )
