"""Symbolic sizes: from torch's SymInt to sympy, and from sympy to a payload's expressions."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import sympy
import torch

from pomona.backends.reasons import Kind
from pomona.backends.table import Unsupported
from pomona.compile_specs.expressions import Expression

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

# By class name, because torch has its own classes beside sympy's. A bool is 0 or 1, so "and" is a minimum.
_OPERATORS = {
    **dict.fromkeys(["FloorDiv", "CleanDiv"], "floordiv"),
    **dict.fromkeys(["Mod", "PythonMod"], "mod"),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], "div"),
    **dict.fromkeys(["Pow", "PowByNatural", "FloatPow"], "pow"),
    **dict.fromkeys(["Min", "And"], "min"),
    **dict.fromkeys(["Max", "Or"], "max"),
    **dict.fromkeys(["floor", "FloorToInt"], "floor"),
    **dict.fromkeys(["ceiling", "CeilToInt"], "ceil"),
    **dict.fromkeys(["TruncToInt", "TruncToFloat"], "trunc"),
    **{"Add": "add", "Mul": "mul", "RoundToInt": "round", "ToFloat": "float", "Not": "not"},
    **{"Equality": "eq", "StrictLessThan": "lt"},
}
_IN_OTHER_TERMS: dict[str, Callable[..., Expression]] = {
    "Unequality": lambda a, b: ["not", ["eq", a, b]],
    "LessThan": lambda a, b: ["not", ["lt", b, a]],
    "GreaterThan": lambda a, b: ["not", ["lt", a, b]],
    "StrictGreaterThan": lambda a, b: ["lt", b, a],
    "Abs": lambda a: ["max", a, ["mul", -1, a]],
    "Identity": lambda a: a,
    "OpaqueUnaryFn_sqrt": lambda a: ["pow", a, 0.5],
}


def to_sympy(value: object) -> Any:
    """A symbolic scalar as a sympy expression, or as a plain number where it is one. Comparing these adds no guard."""
    expression = value.node.expr if isinstance(value, SYMBOLIC) else value
    if isinstance(expression, sympy.logic.boolalg.BooleanAtom):
        return bool(expression)
    if isinstance(expression, sympy.Number):
        return int(expression) if expression.is_Integer else float(expression)
    return expression


def to_expression(value: Any) -> Expression:
    """A number, SymInt or sympy expression in the form that payloads store."""
    value = to_sympy(value)
    if not isinstance(value, sympy.Basic):
        return int(value) if isinstance(value, bool) else value
    if value.is_Symbol:
        return str(value)
    kind = type(value).__name__
    if kind in ("Add", "Mul", "Pow"):
        numerator, denominator = value.as_numer_denom()
        if denominator != 1:  # One division, so that 3 * (n / 3) is not rounded twice.
            return ["div", to_expression(numerator), to_expression(denominator)]
    if kind == "Piecewise":
        (chosen, condition), *others = value.args
        test, then, otherwise = map(to_expression, (condition, chosen, sympy.Piecewise(*others)))
        return ["add", ["mul", test, then], ["mul", ["not", test], otherwise]]
    operands = [to_expression(operand) for operand in value.args]
    if kind in _IN_OTHER_TERMS:
        return _IN_OTHER_TERMS[kind](*operands)
    if kind not in _OPERATORS:
        raise Unsupported(f"it needs {kind} of a symbolic size", Kind.DYNAMIC)
    if len(operands) == 1:
        return [_OPERATORS[kind], operands[0]]
    return reduce(lambda left, right: [_OPERATORS[kind], left, right], operands)


def linear_form(value: object) -> tuple[sympy.Symbol, int, int] | None:
    """(symbol, scale, offset) where `value` is scale * symbol + offset, so that the symbol follows from it."""
    expression = to_sympy(value)
    if not isinstance(expression, sympy.Expr):
        return None
    offset, term = expression.as_coeff_Add()
    scale, symbol = term.as_coeff_Mul()
    if symbol.is_Symbol and symbol.is_integer and scale.is_Integer and offset.is_Integer:
        return symbol, int(scale), int(offset)
    return None
