"""Arithmetic, comparisons, logic and activations."""

import math
import operator
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from pomona.backends.coreai.ir.bindings import HALVES, narrowed, ops
from pomona.backends.coreai.ir.graph import Graph
from pomona.backends.coreai.ir.values import Operand, Value
from pomona.backends.coreai.resolvers import resolve, use_resolvers
from pomona.backends.coreai.table import aten, floats_only, lowering
from pomona.backends.decompositions import semantics
from pomona.backends.decompositions.registry import wide

use_resolvers(
    *(getattr(aten, name).default for name in ("acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh")),
    *(getattr(aten, name).default for name in ("sin", "sinh", "tan", "tanh", "erf", "exp", "exp2", "log", "log2")),
    *(getattr(aten, name).default for name in ("log10", "sqrt", "rsqrt", "reciprocal", "sigmoid", "relu")),
)
use_resolvers(aten.gelu.default, aten.silu.default, aten.hardsigmoid.default, aten.hardswish.default, when=floats_only)


def operands(g: Graph, *given: Operand) -> list[Value]:
    """The operands in the result's dtype, or in float32 if half precision would spoil a number among them."""

    def survives(each: Operand) -> bool:
        if isinstance(each, Value):
            return not each.is_number and each.dtype != torch.float32
        rounded = torch.tensor(float(each), dtype=g.dtype).item()
        return rounded == each or (g.dtype == torch.float16 and math.isclose(rounded, each, rel_tol=2**-11))

    dtype = g.dtype if g.dtype not in HALVES or all(map(survives, given)) else torch.float32
    return [g.operand(each, dtype) for each in given]


def promoted(g: Graph, a: Operand, b: Operand) -> list[Value]:
    """Both in the dtype that PyTorch compares them in."""

    def example(each: Operand) -> Tensor | float:
        if not isinstance(each, Value):
            return each
        tensor = torch.zeros([1] if each.ndim else [], dtype=each.dtype)
        return tensor.item() if each.is_number else tensor

    dtype = narrowed(torch.result_type(example(a), example(b)))
    return [g.operand(each, dtype) for each in (a, b)]


@lowering(aten.add.Tensor, aten.add.Scalar)
def add(g: Graph, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    if alpha != 1:
        a, b, alpha = (g.operand(each, wide(g.dtype)) for each in (a, b, alpha))
        return a + b * alpha
    return operator.add(*operands(g, a, b))


@lowering(aten.sub.Tensor, aten.sub.Scalar)
def sub(g: Graph, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    return operator.sub(*operands(g, a, b)) if alpha == 1 else add(g, a, b, -alpha)


@lowering(aten.mul.Tensor, aten.mul.Scalar)
def mul(g: Graph, a: Operand, b: Operand) -> Value:
    return operator.mul(*operands(g, a, b))


def _division_operands(g: Graph, a: Operand, b: Operand) -> list[Value]:
    return [g.operand(each, g.dtype).to(torch.float32 if g.dtype.is_floating_point else torch.int32) for each in (a, b)]


def _may_trap(g: Graph, divisor: Operand) -> bool:
    """Whether it may be an integer 0 or -1, which could end the process."""
    return not g.dtype.is_floating_point and (isinstance(divisor, Value) or divisor % 256 in (0, 255))


def _truncating_quotient(x: Value, y: Value) -> Value:
    """Not Core AI's own division, whose optimizer turns `x / 16 * 16` into `x` for integers too."""
    return (x - x.fmod(y)) // y


@lowering(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
def div(g: Graph, a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return operator.truediv(*operands(g, a, b))
    if not g.dtype.is_floating_point:
        x, y = _division_operands(g, a, b)
        divide = operator.floordiv if rounding_mode == "floor" else _truncating_quotient
        return semantics.wrapping_quotient(x, g.checks.divisor(y), divide) if _may_trap(g, b) else divide(x, y)
    a, b = g.operand(a, torch.float32), g.operand(b, torch.float32)
    return (a / b).to(g.dtype).trunc() if rounding_mode == "trunc" else semantics.floor_quotient(a, b, a.fmod(b))


@lowering(aten.fmod.Tensor, aten.fmod.Scalar)
def fmod(g: Graph, a: Operand, b: Operand) -> Value:
    x, y = _division_operands(g, a, b)
    return x.fmod(g.where(y.eq(-1), 1, g.checks.divisor(y)) if _may_trap(g, b) else y)


@lowering(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def remainder(g: Graph, a: Operand, b: Operand) -> Value:
    return semantics.remainder(fmod(g, a, b), _division_operands(g, a, b)[1])


def _real_power(a: Tensor | float, b: Tensor | float) -> str | None:
    exact = torch.result_type(a, b).is_floating_point or (isinstance(b, int) and 0 <= b <= 64)
    return None if exact else "Core AI raises integers to a power through floats"


@lowering(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar, when=_real_power)
def power(g: Graph, a: Operand, b: Operand) -> Value:
    if isinstance(b, Value) or (g.dtype.is_floating_point and b not in (1, 2)):
        a = g.operand(a, torch.float32)
        return a.map(ops.sqrt if b > 0 else ops.rsqrt) if isinstance(b, float) and abs(b) == 0.5 else a**b
    a = result = g.operand(a, g.dtype)
    for bit in f"{int(b):b}"[1:]:
        result = result * result * a if bit == "1" else result * result
    return result if b else g.broadcast(g.operand(1, g.dtype), g.sizes(a))


def _compare(test: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    def emit(g: Graph, a: Operand, b: Operand) -> Value:
        if (
            isinstance(a, Value)
            and test in (Value.eq, Value.ne)
            and b in (math.inf, -math.inf)
            and a.dtype.is_floating_point
        ):
            # Core AI folds a comparison of constants with a tolerance, by which every number equals an infinity.
            is_equal = a > torch.finfo(a.dtype).max if b > 0 else a < torch.finfo(a.dtype).min
            return is_equal if test is Value.eq else ~is_equal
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


def _shift(g: Graph, a: Operand, b: Operand, *, left: bool) -> Value:
    def move(x: Value, count: Value) -> Value:
        """Core AI has no shifts. The last power of 2 wraps around."""
        factor = g.constant((2 ** torch.arange(32)).to(torch.int32)).map(ops.gather_nd, g.unsqueeze(count, -1))
        return x * factor if left else g.where(factor > 0, x // factor, -(x < 0).to(torch.int32))

    x, count = (g.operand(each, g.dtype).to(torch.int32) for each in (a, b))
    return semantics.shift(x, count, torch.iinfo(g.dtype).bits, move, left=left)


lowering(aten.bitwise_left_shift, aten.__lshift__)(partial(_shift, left=True))
lowering(aten.bitwise_right_shift, aten.__rshift__)(partial(_shift, left=False))


@lowering(aten.where.self)
def where(g: Graph, condition: Value, a: Operand, b: Operand) -> Value:
    return g.where(condition.to(torch.bool), g.operand(a, g.dtype), g.operand(b, g.dtype))


@lowering(aten.clamp.default, aten.clamp.Tensor)
def clamp(g: Graph, x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    return semantics.clamp(x.to(g.dtype), min, max)


lowering(aten.neg.default)(lambda g, x: -x)


@lowering(aten.abs.default)
def absolute(g: Graph, x: Value) -> Value:
    # Core AI's own turns the lowest integer into the highest.
    return x.map(ops.abs_) if x.dtype.is_floating_point else g.where(x < 0, -x, x) if x.dtype.is_signed else x


def _rounding(round_floats: Callable[[Value], Value]) -> Callable[..., Value]:
    return lambda g, x: round_floats(x) if x.dtype.is_floating_point else x


lowering(aten.floor.default)(_rounding(Value.floor))
lowering(aten.ceil.default)(_rounding(Value.ceil))
lowering(aten.trunc.default)(_rounding(Value.trunc))
lowering(aten.round.default)(_rounding(Value.round))


lowering(aten.isnan.default)(lambda g, x: x.isnan())


@lowering(aten.isinf.default)
def isinf(g: Graph, x: Value) -> Value:
    return x.map(ops.abs_).eq(math.inf) if x.dtype.is_floating_point else x.ne(x)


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
def atan2(g: Graph, y: Operand, x: Operand) -> Value:
    return resolve(g, aten.atan2.default, g.operand(y, torch.float32), g.operand(x, torch.float32))
