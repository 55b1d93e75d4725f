"""Arithmetic, comparisons and conversions, with XLA's meaning at the edges."""

import math
import operator
from typing import Any

import torch

from pomona.frontends.hlo.builder import Builder
from pomona.frontends.hlo.idioms import activations, norms
from pomona.frontends.hlo.program import CARRIERS, Op, Refusal
from pomona.frontends.hlo.translator import lowering
from pomona.frontends.hlo.values import Value, aten, extreme

SIGNED_OF_WIDTH = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_SAME_IN_ATEN = {
    "atan2": aten.atan2,
    "ceil": aten.ceil,
    "cosine": aten.cos,
    "exponential": aten.exp,
    "exponential_minus_one": aten.expm1,
    "floor": aten.floor,
    "log": aten.log,
    "log_plus_one": aten.log1p,
    "logistic": aten.sigmoid,
    "round_nearest_even": aten.round,
    "rsqrt": aten.rsqrt,
    "sine": aten.sin,
    "sqrt": aten.sqrt,
    "tan": aten.tan,
    "tanh": aten.tanh,
    "chlo.digamma": aten.digamma,
    "chlo.erf_inv": aten.erfinv,
    "chlo.erfc": aten.erfc,
    "chlo.lgamma": aten.lgamma,
    "chlo.next_after": aten.nextafter,
    "chlo.tan": aten.tan,
} | {
    f"{dialect}.{name}": getattr(aten, name)
    for dialect in ("chlo", "mhlo")
    for name in ("acos", "acosh", "asin", "asinh", "atan", "atanh", "cosh", "erf", "sinh")
}
_SAME_IN_PYTHON: dict[str, Any] = {
    "abs": abs,
    "and": operator.and_,
    "negate": operator.neg,
    "not": operator.invert,
    "or": operator.or_,
    "subtract": operator.sub,
    "xor": operator.xor,
}
COMPARISONS = {
    "EQ": aten.eq.Tensor,
    "NE": aten.ne.Tensor,
    "LT": aten.lt.Tensor,
    "LE": aten.le.Tensor,
    "GT": aten.gt.Tensor,
    "GE": aten.ge.Tensor,
}


@lowering(*_SAME_IN_ATEN, elementwise=True)
def same_in_aten(g: Builder, op: Op, *operands: Value) -> Value:
    return g.map(_SAME_IN_ATEN[op.name].default, *operands)


@lowering(*_SAME_IN_PYTHON, elementwise=True)
def same_in_python(g: Builder, op: Op, *operands: Value) -> Value:
    return _SAME_IN_PYTHON[op.name](*operands)


@lowering("add", elementwise=True)
def add(g: Builder, op: Op, x: Value, y: Value) -> Value:
    return norms.with_bias(g, x, y) or norms.with_bias(g, y, x) or x + y


@lowering("multiply", elementwise=True)
def multiply(g: Builder, op: Op, x: Value, y: Value) -> Value:
    return _recognised(g, x * y)


@lowering("chlo.square", elementwise=True)
def square(g: Builder, op: Op, x: Value) -> Value:
    return x * x


@lowering("divide", elementwise=True)
def divide(g: Builder, op: Op, x: Value, y: Value) -> Value:
    if x.dtype.is_floating_point:
        return _recognised(g, x / y)
    return g.where(y.equals(0), 255 if x.dtype == torch.uint8 else -1, _divide_integers(g, op, x, y))


@lowering("remainder", elementwise=True)
def remainder(g: Builder, op: Op, x: Value, y: Value) -> Value:
    if x.dtype.is_floating_point:
        return g.map(aten.fmod.Tensor, x, y)
    return x - _divide_integers(g, op, x, y) * y


def _divide_integers(g: Builder, op: Op, x: Value, y: Value) -> Value:
    """Truncating division that never traps: the lowest number over -1 wraps, and over 0 anything goes."""
    dtype = op.result.dtype
    x, y = number(x, dtype), number(y, dtype)
    safe = g.where(y.equals(0), 1, y)
    if not dtype.is_signed:
        return g.map(aten.div.Tensor_mode, x, safe, rounding_mode="trunc").to(op.result.carrier)
    negates = y.equals(-1)
    return g.where(negates, -x, g.map(aten.div.Tensor_mode, x, g.where(negates, 1, safe), rounding_mode="trunc"))


def _recognised(g: Builder, product: Value) -> Value:
    if not product.dtype.is_floating_point or product.term.known is not None:
        return product
    idioms = (norms.mean, norms.norm, norms.with_weight, activations.softmax, activations.gelu)
    return next(filter(None, (idiom(g, product) for idiom in idioms)), product)


@lowering("power", elementwise=True)
def power(g: Builder, op: Op, x: Value, y: Value) -> Value:
    if y.scalar == 2:
        return x * x
    return g.map(aten.pow.Tensor_Tensor, number(x, op.result.dtype), number(y, op.result.dtype)).to(x.dtype)


@lowering("maximum", "minimum", elementwise=True)
def maximum_or_minimum(g: Builder, op: Op, x: Value, y: Value) -> Value:
    pick, dtype = g.maximum if op.name == "maximum" else g.minimum, op.result.dtype
    return ordered(pick(ordered(x, dtype), ordered(y, dtype)), dtype)


@lowering("clamp", elementwise=True)
def clamp(g: Builder, op: Op, *operands: Value) -> Value:
    low, x, high = (ordered(operand, op.result.dtype) for operand in operands)
    return ordered(g.minimum(g.maximum(x, low), high), op.result.dtype)


@lowering("select", elementwise=True)
def select(g: Builder, op: Op, condition: Value, x: Value, y: Value) -> Value:
    return g.where(condition, x, y)


@lowering("sign", elementwise=True)
def sign(g: Builder, op: Op, x: Value) -> Value:
    return g.where(x > 0, 1, g.where(x < 0, -1, x))  # aten.sign loses NaN and -0.0


@lowering("is_finite", elementwise=True)
def is_finite(g: Builder, op: Op, x: Value) -> Value:
    return abs(x) < math.inf


@lowering("cbrt", elementwise=True)
def cbrt(g: Builder, op: Op, x: Value) -> Value:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    root = g.map(aten.pow.Tensor_Tensor, abs(wide), 1 / 3).to(x.dtype)
    return g.where(x > 0, root, g.where(x < 0, -root, x))


@lowering("round_nearest_afz", elementwise=True)
def round_away_from_zero(g: Builder, op: Op, x: Value) -> Value:
    whole = g.map(aten.trunc.default, x)
    return g.where(abs(x - whole) >= 0.5, whole + sign(g, op, x), whole)


@lowering("compare", elementwise=True)
def compare(g: Builder, op: Op, x: Value, y: Value) -> Value:
    dtype = op.operand(0).dtype
    if op.get("compare_type") == "TOTALORDER" and dtype.is_floating_point:
        x, y = total_order(g, x), total_order(g, y)
    else:
        x, y = (v.to(torch.int32) if dtype == torch.bool else ordered(v, dtype) for v in (x, y))
    return g.map(COMPARISONS[op["comparison_direction"]], x, y)


@lowering("convert", elementwise=True)
def convert(g: Builder, op: Op, x: Value) -> Value:
    source, target = op.operand(0).dtype, op.result.dtype
    if target == torch.bool:
        return x if source == target else x.differs(0)
    if source.is_floating_point and not target.is_floating_point:
        return _saturate(g, x, target)
    if not target.is_floating_point and target.itemsize <= source.itemsize:
        return x.to(op.result.carrier)
    return number(x, source).to(op.result.carrier)


def _saturate(g: Builder, x: Value, dtype: torch.dtype) -> Value:
    """XLA's float to integer: NaN is 0, and a number out of range is the nearest one in range."""
    holder = _holder(dtype)
    x, bounds = x.to(torch.promote_types(x.dtype, torch.float32)), torch.iinfo(dtype)
    low, beyond = float(bounds.min), float(bounds.max + 1)  # powers of two, so exact
    inside = g.where(x < beyond, g.maximum(x, low), 0).to(holder)
    return g.where(x >= beyond, bounds.max, inside).to(CARRIERS.get(dtype, dtype))


def number(x: Value, dtype: torch.dtype) -> Value:
    """`x`, whose true type is `dtype`, in a type where its bits mean the same number."""
    return x.to(_holder(dtype)) & torch.iinfo(dtype).max if dtype in CARRIERS else x


def _holder(dtype: torch.dtype) -> torch.dtype:
    if dtype == torch.uint64:
        raise Refusal("PyTorch has no type in which to compute this on uint64")
    return SIGNED_OF_WIDTH[2 * dtype.itemsize] if dtype in CARRIERS else dtype


def ordered(x: Value, dtype: torch.dtype) -> Value:
    """Make a signed comparison order `x` as its true type `dtype` does. Applied twice, this gives `x` back."""
    return x ^ extreme(x.dtype, highest=False) if dtype in CARRIERS else x


def total_order(g: Builder, x: Value) -> Value:
    """Integers in the order -NaN, -inf, ..., -0.0, 0.0, ..., inf, NaN."""
    bits = g.map(aten.view.dtype, x, dtype=SIGNED_OF_WIDTH[x.dtype.itemsize])
    return g.where(bits < 0, bits ^ extreme(bits.dtype, highest=True), bits)
