"""Arithmetic on sizes, as payloads store it: a number, a symbol's name, or [operator, *operands]."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

Expression: TypeAlias = int | float | str | list[Any]

# runtime_bridge/native/core/arithmetic.cpp has the same set.
OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": operator.truediv,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "pow": operator.pow,
    "min": min,
    "max": max,
    "eq": operator.eq,
    "lt": operator.lt,
    "not": operator.not_,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
    "float": float,
}


def evaluate(expression: Expression, symbols: Mapping[str, Any]) -> Any:
    """The value of `expression`, given the value of each symbol."""
    if isinstance(expression, str):
        return symbols[expression]
    if isinstance(expression, list):
        return OPERATORS[expression[0]](*(evaluate(operand, symbols) for operand in expression[1:]))
    return expression
