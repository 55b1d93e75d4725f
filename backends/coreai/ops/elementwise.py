"""Arithmetic, comparisons, logic and activations."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pomona.backends.coreai.ir.bindings import HALVES, narrowed, ops
from pomona.backends.coreai.ir.graph import Graph
from pomona.backends.coreai.ir.values import Value
from pomona.backends.coreai.resolvers import resolve, use_resolvers
from pomona.backends.coreai.table import aten, decomposition, floats_only, lowering
from pomona.backends.fallback import repairs

use_resolvers(
    *(getattr(aten, name).default for name in ("acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh")),
    *(getattr(aten, name).default for name in ("sin", "sinh", "tan", "tanh", "erf", "exp", "exp2", "log", "log2")),
    *(getattr(aten, name).default for name in ("log10", "sqrt", "rsqrt", "reciprocal", "sigmoid", "relu")),
)
use_resolvers(aten.gelu.default, aten.silu.default, aten.hardsigmoid.default, aten.hardswish.default, when=floats_only)


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type that PyTorch computes in for a result of `dtype`."""
    return torch.float32 if dtype in HALVES else dtype


def operands(g: Graph, *given: Any) -> list[Value]:
    """The operands in the result's dtype, or in float32 if half precision would spoil a number among them."""

    def survives(each: Any) -> bool:
        if isinstance(each, Value):
            return not each.is_number and each.dtype != torch.float32
        rounded = torch.tensor(float(each), dtype=g.dtype).item()
        return rounded == each or (g.dtype == torch.float16 and math.isclose(rounded, each, rel_tol=2**-11))

    dtype = g.dtype if g.dtype not in HALVES or all(map(survives, given)) else torch.float32
    return [g.operand(each, dtype) for each in given]


def promoted(g: Graph, a: Any, b: Any) -> list[Value]:
    """Both in the dtype that PyTorch compares them in."""

    def example(each: Any) -> Any:
        if not isinstance(each, Value):
            return each
        tensor = torch.zeros([1] * bool(each.ndim), dtype=each.dtype)
        return tensor.item() if each.is_number else tensor

    dtype = narrowed(torch.result_type(example(a), example(b)))
    return [g.operand(each, dtype) for each in (a, b)]


def _is_one(number: Any) -> bool:
    return not isinstance(number, Value) and number == 1


@lowering(aten.add.Tensor, aten.add.Scalar)
def add(g: Graph, a: Any, b: Any, alpha: Any = 1) -> Value:
    if not _is_one(alpha):
        a, b, alpha = (g.operand(each, wide(g.dtype)) for each in (a, b, alpha))
        return a + b * alpha
    a, b = operands(g, a, b)
    return a + b


@lowering(aten.sub.Tensor, aten.sub.Scalar)
def sub(g: Graph, a: Any, b: Any, alpha: Any = 1) -> Value:
    if not _is_one(alpha):
        return add(g, a, b, -alpha)
    a, b = operands(g, a, b)
    return a - b


@lowering(aten.mul.Tensor, aten.mul.Scalar)
def mul(g: Graph, a: Any, b: Any) -> Value:
    a, b = operands(g, a, b)
    return a * b


def _integer_operands(g: Graph, a: Any, b: Any) -> tuple[Value, Value, Value | None]:
    """Dividend, divisor, and where the divisor was -1. Both 0 and the lowest integer over -1 would end the process."""
    x, y = g.operand(a, g.dtype).to(torch.int32), g.operand(b, g.dtype).to(torch.int32)
    if not isinstance(b, Value) and b % 256 not in (0, 255):
        return x, y, None
    y = g.checks.divisor(y)
    negates = y.eq(-1)
    return x, g.where(negates, 1, y), negates


def _signs_differ(rest: Value, divisor: Value) -> Value:
    return rest.ne(0) & ((rest < 0) ^ (divisor < 0))


@lowering(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
def div(g: Graph, a: Any, b: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        a, b = operands(g, a, b)
        return a / b
    if not g.dtype.is_floating_point:
        a, b, negates = _integer_operands(g, a, b)
        quotient = a // b if rounding_mode == "floor" else a / b
        return quotient if negates is None else g.where(negates, -quotient, quotient)
    a, b = g.operand(a, torch.float32), g.operand(b, torch.float32)
    if rounding_mode == "trunc":
        return (a / b).to(g.dtype).trunc()
    # As Python does it: 1 // 0.1 is 9, where the floor of the rounded quotient is 10.
    rest = a.fmod(b)
    quotient = ((a - rest) / b).map(ops.round_)
    return g.where(b.eq(0), a / b, quotient - _signs_differ(rest, b))


@decomposition(aten.floor_divide.default, aten.floor_divide.Scalar)
def floor_divide(a: Tensor, b: Any) -> Tensor:
    return torch.div(a, b, rounding_mode="floor")


def _division_operands(g: Graph, a: Any, b: Any) -> tuple[Value, ...]:
    if g.dtype.is_floating_point:
        return g.operand(a, g.dtype).to(torch.float32), g.operand(b, g.dtype).to(torch.float32)
    return _integer_operands(g, a, b)[:2]


@lowering(aten.fmod.Tensor, aten.fmod.Scalar)
def fmod(g: Graph, a: Any, b: Any) -> Value:
    a, b = _division_operands(g, a, b)
    return a.fmod(b)


@lowering(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def remainder(g: Graph, a: Any, b: Any) -> Value:
    a, b = _division_operands(g, a, b)
    rest = a.fmod(b)
    return g.where(_signs_differ(rest, b), rest + b, rest)


def _real_power(a: Any, b: Any) -> str | None:
    exact = torch.result_type(a, b).is_floating_point or (isinstance(b, int) and 0 <= b <= 64)
    return None if exact else "Core AI raises integers to a power through floats"


@lowering(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar, when=_real_power)
def power(g: Graph, a: Any, b: Any) -> Value:
    if g.dtype.is_floating_point and (isinstance(b, Value) or b not in (1, 2)):
        a = g.operand(a, torch.float32)
        return a.map(ops.sqrt if b > 0 else ops.rsqrt) if isinstance(b, float) and abs(b) == 0.5 else a**b
    a = result = a.to(g.dtype)
    for bit in f"{int(b):b}"[1:]:
        result = result * result * a if bit == "1" else result * result
    return result if b else g.broadcast(g.operand(1, g.dtype), g.sizes(a))


@decomposition(aten.pow.Tensor_Tensor, aten.pow.Scalar)
def integer_power(a: Any, b: Tensor) -> Any:
    dtype = torch.result_type(a, b)
    if dtype.is_floating_point or dtype in (torch.bool, torch.int64):
        return NotImplemented
    return repairs.power(a, b)


def _compare(test: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    def emit(g: Graph, a: Any, b: Any) -> Value:
        a, b = promoted(g, a, b)
        return test(a.to(torch.uint8), b.to(torch.uint8)) if a.dtype == torch.bool else test(a, b)

    return emit


def _combine(join: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    return lambda g, a, b: join(g.operand(a, g.dtype), g.operand(b, g.dtype))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _test = getattr(Value, _name, None) or getattr(operator, _name)
    lowering(getattr(aten, _name).Tensor, getattr(aten, _name).Scalar)(_compare(_test))
for _name, _join in {"and": operator.and_, "or": operator.or_, "xor": operator.xor}.items():
    lowering(getattr(aten, f"logical_{_name}").default, getattr(aten, f"bitwise_{_name}"))(_combine(_join))
lowering(aten.maximum.default)(_combine(Value.maximum))
lowering(aten.minimum.default)(_combine(Value.minimum))


@lowering(aten.logical_not.default, aten.bitwise_not.default)
def invert(g: Graph, x: Value) -> Value:
    return ~x.to(g.dtype)


def _shift_operands(g: Graph, a: Any, b: Any) -> tuple[Value, Value, Value]:
    """The value, 2 to the power of the shift, and where the shift is within the type. Core AI has no shifts."""
    a, b = (g.operand(each, g.dtype).to(torch.int32) for each in (a, b))
    powers = g.constant((2 ** torch.arange(32)).to(torch.int32))
    factor = powers.map(ops.gather_nd, g.unsqueeze(b & 31, -1))
    return a, factor, (b >= 0) & (b < torch.iinfo(g.dtype).bits)


@lowering(aten.bitwise_left_shift, aten.__lshift__)
def shift_left(g: Graph, a: Any, b: Any) -> Value:
    a, factor, inside = _shift_operands(g, a, b)
    return g.where(inside, a * factor, 0)


@lowering(aten.bitwise_right_shift, aten.__rshift__)
def shift_right(g: Graph, a: Any, b: Any) -> Value:
    a, factor, inside = _shift_operands(g, a, b)
    return g.where(inside & (factor > 0), a // factor, -(a < 0).to(torch.int32))


@lowering(aten.where.self)
def where(g: Graph, condition: Value, a: Any, b: Any) -> Value:
    return g.where(condition.to(torch.bool), g.operand(a, g.dtype), g.operand(b, g.dtype))


@lowering(aten.clamp.default, aten.clamp.Tensor)
def clamp(g: Graph, x: Value, min: Any = None, max: Any = None) -> Value:
    x = x.to(g.dtype)
    if not g.dtype.is_floating_point and g.dtype != torch.bool:  # A bound beyond the type has no effect.
        limits = torch.iinfo(g.dtype)
        min = None if isinstance(min, int) and min < limits.min else min
        max = None if isinstance(max, int) and max > limits.max else max
    x = x if min is None else x.maximum(min)
    return x if max is None else x.minimum(max)


@lowering(aten.hardtanh.default)
def hardtanh(g: Graph, x: Value, min_val: Any = -1, max_val: Any = 1) -> Value:
    return clamp(g, x, max(min_val, 0) if x.dtype == torch.uint8 else min_val, max_val)


@lowering(aten.leaky_relu.default, when=floats_only)
def leaky_relu(g: Graph, x: Value, negative_slope: float = 0.01) -> Value:
    return g.where(x > 0, x, mul(g, x, negative_slope))


@lowering(aten.elu.default, when=floats_only)
def elu(g: Graph, x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    x = x.to(torch.float32)
    return g.where(x > 0, x * scale, expm1(g, x * input_scale) * (alpha * scale))


@lowering(aten.neg.default)
def neg(g: Graph, x: Value) -> Value:
    return -x


@lowering(aten.abs.default)
def absolute(g: Graph, x: Value) -> Value:
    # Core AI's own turns the lowest integer into the highest.
    return x.map(ops.abs_) if x.dtype.is_floating_point else g.where(x < 0, -x, x) if x.dtype.is_signed else x


@lowering(aten.sign.default)
def sign(g: Graph, x: Value) -> Value:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0)


def _rounding(round_floats: Callable[[Value], Value]) -> Callable[..., Value]:
    return lambda g, x: round_floats(x) if x.dtype.is_floating_point else x


lowering(aten.floor.default)(_rounding(Value.floor))
lowering(aten.ceil.default)(_rounding(Value.ceil))
lowering(aten.trunc.default)(_rounding(Value.trunc))
lowering(aten.round.default)(_rounding(lambda x: x.map(ops.round_)))


@lowering(aten.round.decimals, when=floats_only)
def round_decimals(g: Graph, x: Value, *, decimals: int) -> Value:
    x, scale = x.to(torch.float32), 10.0 ** abs(decimals)
    return (x * scale).map(ops.round_) / scale if decimals >= 0 else (x / scale).map(ops.round_) * scale


@lowering(aten.isnan.default)
def isnan(g: Graph, x: Value) -> Value:
    return x.ne(x)


@lowering(aten.isinf.default)
def isinf(g: Graph, x: Value) -> Value:
    return x.map(ops.abs_).eq(math.inf) if x.dtype.is_floating_point else x.ne(x)


@lowering(aten.signbit.default)
def signbit(g: Graph, x: Value) -> Value:
    x = x.to(torch.float32)
    return (x < 0) | (1 / x < 0)


@decomposition(aten.copysign.Tensor, aten.copysign.Scalar)
def copysign(x: Tensor, other: Any) -> Tensor:
    dtype = torch.result_type(x, other)
    size = x.to(dtype if dtype.is_floating_point else torch.float32).abs()
    if not isinstance(other, Tensor):
        return size * math.copysign(1, other)
    return torch.where(torch.signbit(other), -size, size)


@lowering(aten.expm1.default)
def expm1(g: Graph, x: Value) -> Value:
    x = x.to(torch.float32)
    grown = x.map(ops.exp)
    return g.where(x.map(ops.abs_) < 1, (x * 0.5).map(ops.tanh) * (grown + 1), grown - 1)


@lowering(aten.log1p.default)
def log1p(g: Graph, x: Value) -> Value:
    x = x.to(torch.float32)
    return g.where(x.map(ops.abs_) < 0.5, (x / (x + 2)).map(ops.atanh) * 2, (x + 1).map(ops.log))


@lowering(aten.atan2.default)
def atan2(g: Graph, y: Any, x: Any) -> Value:
    return resolve(g, aten.atan2.default, g.operand(y, torch.float32), g.operand(x, torch.float32))
