"""Elementwise arithmetic, comparisons and logic."""

from functools import partial

import torch

from pomona.backends.decompositions import semantics
from pomona.backends.mlx.ir.dtypes import common_type, floating, operands_of, promoted, widened
from pomona.backends.mlx.ir.graph import Graph, broadcast_shapes, numel
from pomona.backends.mlx.ir.values import Number, Operand, Value
from pomona.backends.mlx.ops.layout import reinterpret
from pomona.backends.mlx.table import aten, lowering

_WORTH_A_READ = 1024  # Elements.

_REAL_FUNCTIONS = {
    **{name: name for name in ("sqrt", "rsqrt", "reciprocal", "exp", "expm1", "log", "log2", "log10", "log1p")},
    **{name: name for name in ("erf", "erfinv", "sin", "cos", "tan", "sinh", "cosh", "tanh", "sigmoid")},
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
}
_ON_COMMON_TYPE = {
    **{"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    **{name: name for name in ("maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor", "isnan", "isinf")},
    **{"neg": "negative", "abs": "abs"},
}
_ON_TRUTH = {"logical_and": "logical_and", "logical_or": "logical_or", "logical_not": "logical_not"}

for _op, _name in _REAL_FUNCTIONS.items():
    lowering(getattr(aten, _op))(lambda g, x, *, name=_name: g.map(name, floating(g, x)))
for _op, _name in _ON_COMMON_TYPE.items():
    lowering(getattr(aten, _op))(lambda g, *operands, name=_name: g.map(name, *promoted(g, *operands)))
for _op, _name in {**_ON_TRUTH, "logical_xor": "not_equal"}.items():
    lowering(getattr(aten, _op))(lambda g, *xs, name=_name: g.map(name, *(g.cast(x, torch.bool) for x in xs)))
for _name in ("floor", "ceil", "round"):
    lowering(getattr(aten, _name).default)(
        lambda g, x, *, name=_name: g.map(name, x) if x.dtype.is_floating_point else x
    )


@lowering(aten.trunc)
def trunc(g: Graph, x: Value) -> Value:
    return g.where(x < 0, g.ceil(x), g.floor(x)) if x.dtype.is_floating_point else x


@lowering(aten.signbit)
def signbit(g: Graph, x: Value) -> Value:
    if not x.dtype.is_floating_point:
        return x < 0
    return reinterpret(g, x, {2: torch.int16, 4: torch.int32, 8: torch.int64}[x.dtype.itemsize]) < 0


@lowering(aten.bitwise_not)
def bitwise_not(g: Graph, x: Value) -> Value:
    return ~x if x.dtype == torch.bool else g.bitwise_invert(x)


def _shift(primitive: str, g: Graph, *operands: Operand) -> Value:
    x, count = promoted(g, *operands)
    return semantics.shift(x, count, 8 * x.dtype.itemsize, partial(g.map, primitive), left=primitive == "left_shift")


lowering(aten.bitwise_left_shift, aten.__lshift__)(partial(_shift, "left_shift"))
lowering(aten.bitwise_right_shift, aten.__rshift__)(partial(_shift, "right_shift"))


def _terms(g: Graph, x: Operand, y: Operand, alpha: Number) -> list[Value]:
    x, y = operands_of(g, x, y)
    return [x, y] if alpha == 1 else [widened(g, x), widened(g, y) * alpha]


@lowering(aten.add)
def add(g: Graph, x: Value, y: Operand, alpha: Number = 1) -> Value:
    return g.add(*_terms(g, x, y, alpha))


@lowering(aten.sub)
def subtract(g: Graph, x: Value, y: Operand, alpha: Number = 1) -> Value:
    return g.subtract(*_terms(g, x, y, alpha))


@lowering(aten.mul)
def multiply(g: Graph, x: Value, y: Operand) -> Value:
    return g.multiply(*operands_of(g, x, y))


@lowering(aten.atan2)
def atan2(g: Graph, y: Value, x: Value) -> Value:
    return g.arctan2(*(floating(g, operand) for operand in operands_of(g, y, x, real=True)))


def _truncated_quotient(g: Graph, x: Value, y: Value) -> Value:
    """Of integers, as C has it. A divisor of 0 or -1 could end the process."""

    def divide(x: Value, y: Value) -> Value:
        quotient = g.floor_divide(x, y)
        return quotient + semantics.has_wrong_sign(x - quotient * y, x)  # Whichever way MLX rounds.

    if y.constant is not None and not ((y.constant == 0) | (y.constant == -1)).any():
        return divide(x, y)
    g.check(y.eq(0), "ZeroDivisionError: an integer is divided by zero.")
    y = g.where(y.eq(0), 1, y)
    return semantics.wrapping_quotient(x, y, divide) if y.dtype.is_signed else divide(x, y)


@lowering(aten.fmod)
def fmod(g: Graph, x: Operand, y: Operand) -> Value:
    x, y = promoted(g, x, y)
    if not x.dtype.is_floating_point:
        return x - _truncated_quotient(g, x, y) * y
    size = g.remainder(g.abs(widened(g, x)), g.abs(widened(g, y)))
    return g.where(x < 0, -size, size)


@lowering(aten.remainder)
def remainder(g: Graph, x: Operand, y: Operand) -> Value:
    x, y = promoted(g, x, y)
    return semantics.remainder(fmod(g, x, y), y)


@lowering(aten.div)
def divide(g: Graph, x: Value, y: Operand, *, rounding_mode: str | None = None) -> Value:
    x, y = operands_of(g, x, y, real=rounding_mode is None)
    if rounding_mode is None:
        return x / y
    if not x.dtype.is_floating_point:
        quotient = _truncated_quotient(g, x, y)
        return quotient if rounding_mode == "trunc" else quotient - semantics.has_wrong_sign(fmod(g, x, y), y)
    if rounding_mode == "trunc":
        return trunc(g, x / y)
    return semantics.floor_quotient(widened(g, x), widened(g, y), fmod(g, x, y))


@lowering(aten.pow)
def power(g: Graph, x: Operand, exponent: Operand) -> Value:
    if not common_type(x, exponent).is_floating_point:
        x, exponent = (g.cast(operand, torch.int64) for operand in promoted(g, x, exponent))
        # A negative power of an integer is 0, but for those of 1 and -1.
        result = g.power(x, g.where(exponent < 0, g.bitwise_and(exponent, 1), exponent))
        return g.where((exponent < 0) & g.abs(x).ne(1), 0, result)
    base, general = (widened(g, operand) for operand in operands_of(g, x, exponent))
    quick = {
        1: lambda: base,
        2: lambda: base * base,
        3: lambda: base * base * base,
        0.5: lambda: g.sqrt(base),
        -0.5: lambda: g.rsqrt(base),
        -1: lambda: g.reciprocal(base),
    }
    return quick[exponent]() if isinstance(exponent, int | float) and exponent in quick else g.power(base, general)


@lowering(aten.clamp)
def clamp(g: Graph, x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    return semantics.clamp(g.cast(x, common_type(x, min, max)), min, max)


@lowering(aten.where.self)
def where(g: Graph, test: Value, x: Value, y: Value) -> Value:
    """A choice between whole arrays that the host can make, as by a position, needs no kernel and no copy."""
    test, (x, y) = g.cast(test, torch.bool), promoted(g, x, y)
    shape = broadcast_shapes(test.shape, x.shape, y.shape)
    if (
        not test.host_computable
        or numel(test.shape) != 1
        or not isinstance(size := numel(shape), int)
        or size < _WORTH_A_READ
    ):
        return g.where(test, x, y)
    return g.cond(g.item(test), lambda: [g.broadcast(x, shape)], lambda: [g.broadcast(y, shape)])[0]
