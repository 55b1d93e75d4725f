"""Instructions on the bits of a number."""

import math

import torch

from pomona.frontends.hlo.builder import Builder
from pomona.frontends.hlo.ops.elementwise import SIGNED_OF_WIDTH
from pomona.frontends.hlo.program import Op, Refusal
from pomona.frontends.hlo.translator import lowering
from pomona.frontends.hlo.values import Value, aten, extreme

# The bits of exponent and of mantissa.
_FLOAT_BITS = {torch.float16: (5, 10), torch.bfloat16: (8, 7), torch.float32: (8, 23), torch.float64: (11, 52)}


@lowering("shift_left", elementwise=True)
def shift_left(g: Builder, op: Op, x: Value, n: Value) -> Value:
    inside, n = _shift_amount(g, n)
    return g.where(inside, x << n, 0)


@lowering("shift_right_arithmetic", elementwise=True)
def shift_right_arithmetic(g: Builder, op: Op, x: Value, n: Value) -> Value:
    signed = SIGNED_OF_WIDTH[x.dtype.itemsize]
    return (x.to(signed) >> _shift_amount(g, n)[1].to(signed)).to(x.dtype)


@lowering("shift_right_logical", elementwise=True)
def shift_right_logical(g: Builder, op: Op, x: Value, n: Value) -> Value:
    inside, n = _shift_amount(g, n)
    if x.dtype == torch.uint8:
        return g.where(inside, x >> n, 0)
    copies_of_sign = g.scalar(extreme(x.dtype, highest=False), x.dtype) >> n << 1
    return g.where(inside, (x >> n) & ~copies_of_sign, 0)


def _shift_amount(g: Builder, n: Value) -> tuple[Value, Value]:
    """Whether a shift is by less than the width, and an amount that always is."""
    inside = (n >= 0) & (n < _width(n))
    return inside, g.where(inside, n, _width(n) - 1)


@lowering("popcnt", elementwise=True)
def count_ones(g: Builder, op: Op, x: Value) -> Value:
    for step in _doublings(x):
        # `step` ones in every 2 * step bits. The top bit is clear, so it fits a signed type.
        mask = (2 ** _width(x) - 1) // (2**step + 1)
        x = (x & mask) + ((x >> step) & mask)
    return x


@lowering("count_leading_zeros", elementwise=True)
def count_leading_zeros(g: Builder, op: Op, x: Value) -> Value:
    for step in _doublings(x):
        x = x | (x >> step)
    return count_ones(g, op, ~x)


def _width(x: Value) -> int:
    return 8 * x.dtype.itemsize


def _doublings(x: Value) -> list[int]:
    return [2**i for i in range(_width(x).bit_length() - 1)]


@lowering("bitcast_convert", elementwise=True)
def bitcast_convert(g: Builder, op: Op, x: Value) -> Value:
    dtype = op.result.carrier
    if dtype == x.dtype:
        return x
    if torch.bool in (dtype, x.dtype):
        raise Refusal("XLA does not define the bits of a bool")
    if dtype.itemsize == x.dtype.itemsize:
        return g.map(aten.view.dtype, x, dtype=dtype)
    packed = g(aten.clone.default, x.reshape([x.size]), memory_format=torch.contiguous_format)
    return g(aten.view.dtype, packed, dtype).reshape(op.result.shape)


@lowering("mhlo.bitcast", elementwise=True)
def bitcast(g: Builder, op: Op, x: Value) -> Value:
    """The same memory under another shape and layout, as a compiled module has it."""
    if x.dtype.itemsize != op.result.dtype.itemsize:
        raise Refusal("it changes the width of the elements")
    if op.operand(0).shape or op.result.shape:
        source, result = (op[name].tolist()[::-1] for name in ("source_layout", "result_layout"))
        x = x.pick(source).reshape([op.result.shape[axis] for axis in result]).place(result, op.result.shape)
    return bitcast_convert(g, op, x)


@lowering("reduce_precision", elementwise=True)
def reduce_precision(g: Builder, op: Op, x: Value) -> Value:
    exponent, mantissa = _FLOAT_BITS[x.dtype]
    bits = g.map(aten.view.dtype, x, dtype=SIGNED_OF_WIDTH[x.dtype.itemsize])
    if (dropped := mantissa - op["mantissa_bits"]) > 0:  # to the nearest, ties to even
        bits = (bits + ((bits >> dropped) & 1) + (2 ** (dropped - 1) - 1)) & -(2**dropped)
    if op["exponent_bits"] < exponent:
        bias, new_bias = 2 ** (exponent - 1) - 1, 2 ** (op["exponent_bits"] - 1) - 1
        field, sign = (bits >> mantissa) & (2**exponent - 1), bits & extreme(bits.dtype, highest=False)
        infinity = sign | (2**exponent - 1 << mantissa)
        bits = g.where(field > bias + new_bias, infinity, g.where(field <= bias - new_bias, sign, bits))
    nan = x if op["mantissa_bits"] else math.inf
    return g.where(x.differs(x), nan, g.map(aten.view.dtype, bits, dtype=x.dtype))
