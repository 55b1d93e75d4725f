"""Elementwise arithmetic, comparisons and logic."""

import math
from typing import Any

import torch

from pomona.backends.mlx.ir.dtypes import common_type, floating, operands_of, promoted, widened
from pomona.backends.mlx.ir.graph import Graph
from pomona.backends.mlx.ir.values import Value
from pomona.backends.mlx.table import lowering

aten = torch.ops.aten

_REAL_FUNCTIONS = {
    **{name: name for name in ("sqrt", "rsqrt", "reciprocal", "exp", "expm1", "log", "log2", "log10", "log1p")},
    **{name: name for name in ("erf", "erfinv", "sin", "cos", "tan", "sinh", "cosh", "tanh", "sigmoid")},
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
}
_ON_COMMON_TYPE = {
    **{"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    **{name: name for name in ("maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor", "isnan", "isinf")},
    "neg": "negative",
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


@lowering(aten.round.decimals)
def round_decimals(g: Graph, x: Value, *, decimals: int) -> Value:
    x, scale = widened(g, x), 10.0 ** abs(decimals)
    return g.round(x * scale) / scale if decimals >= 0 else g.round(x / scale) * scale


@lowering(aten.trunc)
def trunc(g: Graph, x: Value) -> Value:
    return g.where(x < 0, g.ceil(x), g.floor(x)) if x.dtype.is_floating_point else x


@lowering(aten.abs)
def absolute(g: Graph, x: Value) -> Value:
    return g.abs(x)


@lowering(aten.sign)
def sign(g: Graph, x: Value) -> Value:
    return x if x.dtype == torch.bool else g.cast(x > 0, x.dtype) - (x < 0)


@lowering(aten.signbit)
def signbit(g: Graph, x: Value) -> Value:
    if not x.dtype.is_floating_point:
        return x < 0
    bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}[x.dtype.itemsize]
    flat = g.with_rank(x, 1)
    return g.reshape(g.emit("view", flat, bits, dtype=bits, shape=flat.shape), x.shape) < 0


@lowering(aten.copysign)
def copysign(g: Graph, x: Value, y: Any) -> Value:
    x, y = operands_of(g, x, y, real=True)
    return g.where(signbit(g, y), -g.abs(x), g.abs(x))


@lowering(aten.bitwise_not)
def bitwise_not(g: Graph, x: Value) -> Value:
    return ~x if x.dtype == torch.bool else g.bitwise_invert(x)


def _shift(g: Graph, primitive: str, x: Any, count: Any) -> Value:
    """Eager shifts everything out for a count that C leaves undefined."""
    x, count = promoted(g, x, count)
    defined = (count >= 0) & (count < 8 * x.dtype.itemsize)
    emptied = -g.cast(x < 0, x.dtype) if primitive == "right_shift" else 0
    return g.where(defined, g.map(primitive, x, g.where(defined, count, 0)), emptied)


lowering(aten.bitwise_left_shift, aten.__lshift__)(lambda g, x, count: _shift(g, "left_shift", x, count))
lowering(aten.bitwise_right_shift, aten.__rshift__)(lambda g, x, count: _shift(g, "right_shift", x, count))


def _terms(g: Graph, x: Any, y: Any, alpha: Any) -> list[Value]:
    x, y = operands_of(g, x, y)
    return [x, y] if alpha == 1 else [widened(g, x), widened(g, y) * alpha]


@lowering(aten.add)
def add(g: Graph, x: Value, y: Any, alpha: Any = 1) -> Value:
    return g.add(*_terms(g, x, y, alpha))


@lowering(aten.sub)
def subtract(g: Graph, x: Value, y: Any, alpha: Any = 1) -> Value:
    return g.subtract(*_terms(g, x, y, alpha))


@lowering(aten.mul)
def multiply(g: Graph, x: Value, y: Any) -> Value:
    return g.multiply(*operands_of(g, x, y))


@lowering(aten.atan2)
def atan2(g: Graph, y: Value, x: Value) -> Value:
    return g.arctan2(*(floating(g, operand) for operand in operands_of(g, y, x, real=True)))


def _truncating_divmod(g: Graph, x: Value, y: Value) -> tuple[Value, Value]:
    """C's quotient and remainder of integers. Dividing by 0, or the lowest integer by -1, would end the process."""
    divisor = y
    if y.constant is None or bool(((y.constant == 0) | (y.constant == -1)).any()):
        g.check(y.eq(0), "ZeroDivisionError: an integer is divided by zero.")
        divisor = g.where(y.eq(0) | y.eq(-1) if y.dtype.is_signed else y.eq(0), 1, y)
    quotient = g.floor_divide(x, divisor)
    rest = x - quotient * divisor
    quotient = quotient + (rest.ne(0) & (rest < 0).ne(x < 0))  # Whichever way MLX rounds.
    if divisor is not y and y.dtype.is_signed:
        quotient = g.where(y.eq(-1), -x, quotient)
    return quotient, x - quotient * y


def _real_fmod(g: Graph, x: Value, y: Value) -> Value:
    size = g.remainder(g.abs(x), g.abs(y))
    return g.where(x < 0, -size, size)


def _has_wrong_sign(rest: Value, y: Value) -> Value:
    return rest.ne(0) & (rest < 0).ne(y < 0)


@lowering(aten.fmod)
def fmod(g: Graph, x: Value, y: Any) -> Value:
    x, y = promoted(g, x, y)
    return _real_fmod(g, widened(g, x), widened(g, y)) if x.dtype.is_floating_point else _truncating_divmod(g, x, y)[1]


@lowering(aten.remainder)
def remainder(g: Graph, x: Any, y: Any) -> Value:
    x, y = promoted(g, x, y)
    rest = fmod(g, x, y)
    return g.where(_has_wrong_sign(rest, y), rest + y, rest)


@lowering(aten.div)
def divide(g: Graph, x: Value, y: Any, *, rounding_mode: str | None = None) -> Value:
    x, y = operands_of(g, x, y, real=rounding_mode is None)
    if rounding_mode is None:
        return x / y
    if not x.dtype.is_floating_point:
        quotient, rest = _truncating_divmod(g, x, y)
        return quotient if rounding_mode == "trunc" else quotient - _has_wrong_sign(rest, y)
    if rounding_mode == "trunc":
        return trunc(g, x / y)
    # Not floor(x / y): the quotient can round up to a whole number, as 1 / 0.1 does.
    x, y = widened(g, x), widened(g, y)
    rest = _real_fmod(g, x, y)
    return g.where(y.eq(0), x / y, g.round((x - rest) / y - _has_wrong_sign(rest, y)))


@lowering(aten.pow)
def power(g: Graph, x: Any, exponent: Any) -> Value:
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
    return quick.get(exponent, lambda: g.power(base, general))()


@lowering(aten.clamp)
def clamp(g: Graph, x: Value, min: Any = None, max: Any = None) -> Value:
    x = g.cast(x, common_type(x, min, max))
    if not x.dtype.is_floating_point and x.dtype != torch.bool:  # A bound past the type's own does nothing.
        limits = torch.iinfo(x.dtype)
        min = None if isinstance(min, int) and min <= limits.min else min
        max = None if isinstance(max, int) and max >= limits.max else max
    x = x if min is None else g.maximum(x, min)
    return x if max is None else g.minimum(x, max)


@lowering(aten.where.self)
def where(g: Graph, test: Value, x: Value, y: Value) -> Value:
    return g.where(g.cast(test, torch.bool), *promoted(g, x, y))


@lowering(aten.hypot)
def hypot(g: Graph, x: Value, y: Value) -> Value:
    x, y = (g.abs(floating(g, operand)) for operand in promoted(g, x, y))
    high = g.maximum(x, y)
    length = g.where(high.eq(0), 0, high * g.sqrt(g.square(g.minimum(x, y) / high) + 1))
    return g.where(g.isinf(x) | g.isinf(y), math.inf, length)
