"""Numerical checks on SymPy expressions, for what math-verify gets wrong or never finishes."""

import random
from decimal import Context
from fractions import Fraction
from typing import Any

import sympy

from grpo_frontier.rewards.numerals import is_short_decimal

_MOST_DIGITS = 100_000
_LARGEST_DEGREE = 200
_ROUNDING = 2e-5  # 0.033333 for 1/30
_GROWS = (sympy.factorial, sympy.binomial, sympy.gamma, sympy.exp)


def is_huge(expression: Any) -> bool:
    """Whether working it out would take too many digits or terms, as 9^9^9 would."""
    if not isinstance(expression, sympy.Basic):
        return False
    for node in sympy.postorder_traversal(expression):  # so each node's parts are modest
        if isinstance(node, _GROWS):
            if any(_size(part) > _MOST_DIGITS / 10 for part in node.args):
                return True
        elif isinstance(node, sympy.Sum | sympy.Product):
            if any(_size(end) > _MOST_DIGITS / 10 for limits in node.limits for end in limits):
                return True
        elif isinstance(node, sympy.Pow) and (power := _size(node.exp)):
            if node.base.free_symbols:
                if not node.base.is_Atom and power > _LARGEST_DEGREE:
                    return True
            elif (base := _size(node.base)) and power * abs(sympy.log(base, 10.0)) > _MOST_DIGITS:
                return True
    return False


def surely_differ(wanted: Any, given: Any) -> bool:
    """math-verify rounds to six decimals, and so takes any two tiny numbers for equal."""
    ours, theirs = _values(wanted), _values(given)
    if not ours or len(ours) != len(theirs):
        return False
    return any(
        all(_differ(one, other) for other in others)
        for ones, others in ((ours, theirs), (theirs, ours))
        for one in ones
    )


def rounds_to(decimal: Fraction, value: Fraction) -> bool:
    """Whether `decimal` is `value`, which has no short decimal, to six places and five digits."""
    if not is_short_decimal(decimal) or is_short_decimal(value):
        return False
    _, digits, last = Context().divide(*decimal.as_integer_ratio()).as_tuple()
    return len(digits) >= 5 and int(last) < 0 and round(value, max(-int(last), 6)) == decimal


def _size(expression: Any) -> Any:
    size = abs(expression.evalf(5)) if getattr(expression, "is_number", False) else None
    return size if size is not None and size.is_Float else 0


def _values(expression: Any) -> list[Any]:
    """The values of an expression, an assignment, or the items of a set, tuple or matrix."""
    if isinstance(expression, sympy.Eq) and expression.lhs.is_Symbol:
        return _values(expression.rhs) if not expression.rhs.free_symbols else []
    if isinstance(expression, sympy.Interval):
        return [expression.start, expression.end]
    if isinstance(expression, sympy.FiniteSet | sympy.Tuple | sympy.MatrixBase):
        items = [_values(item) for item in expression]
        return [value for item in items for value in item] if all(items) else []
    is_value = isinstance(expression, sympy.Expr) and not expression.is_Symbol
    return [expression] if is_value and not expression.has(sympy.UnevaluatedExpr) else []


def _differ(one: Any, other: Any) -> bool:
    first, second = _at_a_point(one), _at_a_point(other)
    if not (gap := _size_of_gap(first - second)):
        return False
    # Only a decimal may be a rounded value, and only of what has no short decimal of its own.
    rounded = any(
        decimal.has(sympy.Float) and not _is_short(value)
        for decimal, value in ((one, second), (other, first))
    )
    return not rounded or bool(gap > _size(first) * _ROUNDING)


def _at_a_point(expression: Any) -> Any:
    """With decimals as exact fractions, and each variable as a number that its name decides."""
    exact = {x: sympy.Rational(str(x)) for x in expression.atoms(sympy.Float)}
    for symbol in expression.free_symbols:
        exact[symbol] = sympy.Rational(random.Random(str(symbol).lower()).randint(60, 96), 97)
    binds = expression.has(sympy.Integral, sympy.Derivative, sympy.Sum, sympy.Product, sympy.Limit)
    return sympy.nan if binds else expression.xreplace(exact)


def _size_of_gap(gap: Any) -> Any:
    """0 unless some digit of it is certain: evalf marks a zero that it cannot prove."""
    parts = gap.evalf(15).as_real_imag() if gap.is_number else ()
    return max((abs(part) for part in parts if part.is_Float and part.is_comparable), default=0)


def _is_short(value: Any) -> bool:
    value = value.doit()
    return bool(value.is_Rational) and is_short_decimal(Fraction(value.p, value.q))
