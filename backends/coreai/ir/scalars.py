"""Sizes and other Python numbers, computed inside a graph from its tensors' shapes."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import sympy
import torch
from torch.fx import Node

from pomona.backends.coreai.ir.bindings import INT32_MAX, INT32_MIN
from pomona.backends.coreai.ir.values import Value
from pomona.backends.fx.operators import functional
from pomona.backends.fx.sizes import linear_form, to_expression, to_sympy
from pomona.backends.private.of_torch import bound_sympy
from pomona.backends.reasons import Kind, Reason
from pomona.backends.table import Unsupported
from pomona.compile_specs.expressions import OPERATORS, Expression, evaluate

if TYPE_CHECKING:
    from pomona.backends.coreai.ir.graph import Graph

_MOST_TRIALS = 1 << 16
_ROUNDINGS = {"floor": Value.floor, "ceil": Value.ceil, "trunc": Value.trunc, "round": Value.round}
_ON_VALUES: dict[str, Callable[..., Value]] = {
    "add": Value.__add__,
    "mul": Value.__mul__,
    "div": Value.__truediv__,
    "floordiv": lambda a, b: (a / b).floor() if a.dtype.is_floating_point else a // b,
    "mod": lambda a, b: a - _ON_VALUES["floordiv"](a, b) * b,
    "pow": Value.__pow__,
    "min": Value.minimum,
    "max": Value.maximum,
    "eq": Value.eq,
    "lt": Value.__lt__,
    "not": lambda a: a.eq(0),
    "float": lambda a: a,
}


class Scalars:
    """What the symbols of one function stand for. `fixed` has those that its variant makes static."""

    def __init__(self, g: "Graph", fixed: dict[sympy.Symbol, int]) -> None:
        self._g, self._fixed = g, fixed
        self.ranges: dict[sympy.Symbol, Any] = {}
        self.sources: dict[str, Callable[[], Value]] = {}

    def simplify(self, value: Any) -> Any:
        """A plain number, or else a sympy expression."""
        if hasattr(value, "node") and value.node.shape_env is not None:
            self.ranges = value.node.shape_env.var_to_range
        expression = to_sympy(value)
        if isinstance(expression, sympy.Basic) and self._fixed:
            return to_sympy(expression.xreplace({symbol: sympy.Integer(n) for symbol, n in self._fixed.items()}))
        return expression

    def shape(self, fake: torch.Tensor) -> list[Any]:
        return [self.simplify(size) for size in fake.shape]

    def most(self, size: int | sympy.Expr | None) -> int:
        """The largest value that a size can have."""
        if isinstance(size, int):
            return size
        if size is None or not size.free_symbols <= self.ranges.keys():
            return INT32_MAX
        return int(min(bound_sympy(size, {each: self.ranges[each] for each in size.free_symbols}).upper, INT32_MAX))

    def learn_sizes(self, x: Value) -> None:
        for dim, size in enumerate(x.sizes):
            if isinstance(size, sympy.Basic) and not x.is_empty:
                self.learn(size, lambda dim=dim: self._g.size(x, dim))

    def learn(self, expression: sympy.Basic, source: Callable[..., Any]) -> None:
        self.sources.setdefault(repr(to_expression(expression)), source)
        if form := linear_form(expression):
            symbol, scale, offset = form
            self.sources.setdefault(repr(str(symbol)), lambda: (source() - offset) // scale)

    def value(self, scalar: object) -> Any:
        """A plain number where it is static, or else a Value of rank 0."""
        expression = self.simplify(scalar)
        if not isinstance(expression, sympy.Basic):
            return expression
        stored = to_expression(expression)
        if expression.is_integer and expression.free_symbols <= self.ranges.keys():
            span = bound_sympy(expression, {symbol: self.ranges[symbol] for symbol in expression.free_symbols})
            if span.lower < INT32_MIN or span.upper > INT32_MAX:
                self._g.checks.require_small(expression)
        value = self._emit(stored)
        value.is_number = True
        return value

    def _emit(self, expression: Expression) -> Value:
        g, key = self._g, repr(expression)
        if not isinstance(expression, str | list):
            return g.operand(expression, torch.float32 if isinstance(expression, float) else torch.int32)
        if key not in g.memo:
            if key in self.sources:
                g.memo[key] = self.sources[key]()
            elif isinstance(expression, str):
                raise Unsupported(f"no tensor of the partition has the size {expression}")
            else:
                g.memo[key] = self._apply(expression[0], [self._emit(operand) for operand in expression[1:]])
        return g.memo[key]

    def _apply(self, name: str, operands: list[Value]) -> Value:
        real = name in ("div", "float") or any(each.dtype.is_floating_point for each in operands)
        operands = [each.to(torch.float32 if real else torch.int32) for each in operands]
        if name in _ROUNDINGS:
            return _ROUNDINGS[name](operands[0]).to(torch.int32) if real else operands[0]
        return _ON_VALUES[name](*operands)


def known_from(values: Iterable[object]) -> set[str]:
    """The keys of the expressions that follow from these sizes or numbers, as `Scalars.learn` finds them."""
    known = set()
    for value in values:
        if isinstance(expression := to_sympy(value), sympy.Basic):
            known.add(repr(to_expression(expression)))
            if form := linear_form(expression):
                known.add(repr(str(form[0])))
    return known


def is_derivable(expression: Expression, known: Collection[str]) -> bool:
    if repr(expression) in known or not isinstance(expression, str | list):
        return True
    return isinstance(expression, list) and all(is_derivable(operand, known) for operand in expression[1:])


def refusal(scalar: Any) -> str | None:
    """Why Core AI's 32-bit arithmetic may not give this number. Python computes it in 64 bits."""
    try:
        expression = to_expression(scalar)
    except Unsupported as error:
        return Reason(Kind.DYNAMIC, str(error))
    if isinstance(scalar, torch.SymFloat | float) or not _has_fractions(expression):
        return None
    ranges = {str(symbol): scalar.node.shape_env.var_to_range[symbol] for symbol in to_sympy(scalar).free_symbols}
    if all(span.is_int and span.upper - span.lower < _MOST_TRIALS for span in ranges.values()):
        spans = [range(int(span.lower), int(span.upper) + 1) for span in ranges.values()]
        if math.prod(map(len, spans)) <= _MOST_TRIALS:
            trials = (dict(zip(ranges, sizes, strict=True)) for sizes in itertools.product(*spans))
            if all(_agrees(expression, sizes) for sizes in trials):
                return None
    return Reason(Kind.DYNAMIC, "it rounds a fraction of a size, and float32 may round that differently")


def _has_fractions(expression: Expression) -> bool:
    if isinstance(expression, list):
        return expression[0] in ("div", "float") or any(map(_has_fractions, expression[1:]))
    return isinstance(expression, float)


def _in_single_precision(expression: Expression, sizes: dict[str, int]) -> float:
    if isinstance(expression, list):
        value = OPERATORS[expression[0]](*(_in_single_precision(each, sizes) for each in expression[1:]))
    else:
        value = evaluate(expression, sizes)
    return float(np.float32(value)) if isinstance(value, float) else value


def _agrees(expression: Expression, sizes: dict[str, int]) -> bool:
    try:
        return bool(evaluate(expression, sizes) == _in_single_precision(expression, sizes))
    except ZeroDivisionError:  # Eager raises at this size, so it has no value to match.
        return True


def made_by(node: Node, sized_by_data: Collection[object]) -> list[Any]:
    """The symbolic numbers that `node` finds in its data."""
    op, fake = functional(node.target), node.meta.get("val")
    if op is torch.ops.aten._local_scalar_dense.default:
        return list(getattr(to_sympy(fake), "free_symbols", ()))
    return list(fake.shape) if op in sized_by_data and isinstance(fake, torch.Tensor) else []
