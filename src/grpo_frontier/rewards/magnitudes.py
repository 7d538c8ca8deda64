"""Numerical checks on SymPy expressions, for what math-verify gets wrong or never finishes."""

from decimal import Context
from fractions import Fraction
from typing import Any

import sympy

from grpo_frontier.rewards.numerals import is_short_decimal

_MOST_DIGITS = 100_000
_LARGEST_DEGREE = 200
_GROWS = (sympy.factorial, sympy.binomial, sympy.gamma, sympy.exp)


def is_huge(expression: Any) -> bool:
    """Whether working it out would take too many digits or terms, as 9^9^9 would."""
    nodes = sympy.postorder_traversal(expression)  # so that each node's parts are modest
    return isinstance(expression, sympy.Basic) and any(map(_is_huge_step, nodes))


def exactly(expression: Any) -> Any:
    """With decimals as fractions: math-verify rounds them, and takes any tiny two for equal."""
    return expression.xreplace({x: sympy.Rational(str(x)) for x in expression.atoms(sympy.Float)})


def real_value(expression: Any) -> Fraction | None:
    """To 30 digits, if it is a real number, or assigns one."""
    is_assignment = isinstance(expression, sympy.Eq) and expression.lhs.is_Symbol
    value = exactly(expression.rhs if is_assignment else expression)
    value = value.doit() if getattr(value, "is_number", False) else sympy.nan
    value = value if value.is_Rational else value.evalf(30)
    return Fraction(str(value)) if value.is_finite and value.is_comparable else None


def rounds_to(decimal: Fraction, value: Fraction) -> bool:
    """Whether `decimal` is `value`, which has no short decimal, to six places and five digits."""
    if not is_short_decimal(decimal) or is_short_decimal(value):
        return False
    _, digits, last = Context().divide(*decimal.as_integer_ratio()).as_tuple()
    return len(digits) >= 5 and int(last) < 0 and round(value, max(-int(last), 6)) == decimal


def _is_huge_step(node: Any) -> bool:
    if isinstance(node, sympy.Pow) and node.base.free_symbols:
        return bool(not node.base.is_Atom and _size(node.exp) > _LARGEST_DEGREE)
    if isinstance(node, sympy.Pow):
        return bool(_size(node.exp) * abs(sympy.log(_size(node.base) or 1, 10.0)) > _MOST_DIGITS)
    limits = node.limits if isinstance(node, sympy.Sum | sympy.Product) else ()
    parts = node.args if isinstance(node, _GROWS) else [end for ends in limits for end in ends]
    return any(_size(part) > _MOST_DIGITS / 10 for part in parts)


def _size(expression: Any) -> Any:
    size = abs(expression.evalf(5)) if getattr(expression, "is_number", False) else None
    return size if size is not None and size.is_Float else 0
