"""An example tool. It reads arithmetic with a grammar of its own, and evaluates no Python."""

import re
from collections import deque
from decimal import Context
from fractions import Fraction

_TOKEN = re.compile(r"[0-9]+\.?[0-9]*|\.[0-9]+|\S")
_LONGEST = 200  # characters, which also bounds the depth of brackets and the size of any number
_DIGITS = Context(prec=12)


def calculator(expression: str) -> str:
    """Does arithmetic.

    Args:
        expression: Numbers, + - * / and brackets.
    """
    if len(text := str(expression)) > _LONGEST:
        raise ValueError(f"the expression is over {_LONGEST} characters long")
    tokens = deque([*_TOKEN.findall(text), ""])
    value = _sum(tokens)
    _expect(tokens, "")
    if value.denominator == 1:
        return str(value)
    return f"{_DIGITS.divide(value.numerator, value.denominator):f}"


def _sum(tokens: deque[str]) -> Fraction:
    value = _product(tokens)
    while tokens[0] in ("+", "-"):
        value += _product(tokens)  # the sign belongs to its first factor
    return value


def _product(tokens: deque[str]) -> Fraction:
    value = _factor(tokens)
    while tokens[0] in ("*", "/"):
        operator, factor = tokens.popleft(), _factor(tokens)
        if operator == "/" and not factor:
            raise ZeroDivisionError("division by zero")
        value = value * factor if operator == "*" else value / factor
    return value


def _factor(tokens: deque[str]) -> Fraction:
    token = tokens.popleft()
    if token in ("+", "-"):
        return _factor(tokens) if token == "+" else -_factor(tokens)
    if token == "(":
        value = _sum(tokens)
        _expect(tokens, ")")
        return value
    if not re.search("[0-9]", token):
        raise ValueError(f"expected a number, not {_named(token)}")
    return Fraction(token)


def _expect(tokens: deque[str], wanted: str) -> None:
    if (token := tokens.popleft()) != wanted:
        raise ValueError(f"expected {_named(wanted)}, not {_named(token)}")


def _named(token: str) -> str:
    return repr(token) if token else "the end"
