"""Matmuls, convolutions and batch normalisation."""

from collections.abc import Sequence

import torch

from pomona.frontends.hlo.builder import Builder
from pomona.frontends.hlo.idioms.attention import DOT, attention
from pomona.frontends.hlo.ops.elementwise import number
from pomona.frontends.hlo.ops.shapes import dilated, flipped, padded, window_padding
from pomona.frontends.hlo.program import Op, Refusal
from pomona.frontends.hlo.translator import lowering
from pomona.frontends.hlo.values import Origin, Value, aten, others

Axes = Sequence[int]


@lowering("dot")
def dot(g: Builder, op: Op, x: Value, y: Value) -> Value:
    return _contract(g, op, x, y, ([], []), ([x.rank - 1], [0]))


@lowering("dot_general")
def dot_general(g: Builder, op: Op, x: Value, y: Value) -> Value:
    numbers = op["dot_dimension_numbers"]
    batch = numbers["lhs_batching_dimensions"], numbers["rhs_batching_dimensions"]
    return _contract(g, op, x, y, batch, (numbers["lhs_contracting_dimensions"], numbers["rhs_contracting_dimensions"]))


def _contract(g: Builder, op: Op, x: Value, y: Value, batch: tuple[Axes, Axes], summed: tuple[Axes, Axes]) -> Value:
    shape = op.result.shape
    if not x.size:
        return g.scalar(0, op.result.carrier).expand(shape)
    rows, columns = others(x.rank, batch[0], summed[0]), others(y.rank, batch[1], summed[1])
    # Both operands along the result's axes, and then the contracted ones.
    space = (*shape, *(x.shape[axis] for axis in summed[0]))
    spread = (
        x.pick([*batch[0], *rows, *[None] * len(columns), *summed[0]], space),
        y.pick([*batch[1], *[None] * len(rows), *columns, *summed[1]], space),
    )
    if len(summed[0]) == 1 and (fused := attention(g, *spread) or attention(g, *reversed(spread))):
        return fused.to(op.result.carrier)

    x, y = _in_working_type(op, x, y, torch.int32)
    if batch[0]:
        x_batch, y_batch = ([[axis] for axis in axes] for axes in batch)
        product = g(aten.matmul.default, x.merge(*x_batch, rows, summed[0]), y.merge(*y_batch, summed[1], columns))
    else:
        x = x.merge(*([[axis] for axis in rows] or [[]]), summed[0])
        if y.term.known is not None and y.dtype.is_floating_point:
            product = g(aten.linear.default, x, y.merge(columns, summed[1]))
        else:
            product = g(aten.matmul.default, x, y.merge(summed[1], columns))
    product = product.reshape(shape)
    if len(summed[0]) == 1 and product.term.known is None:
        product.term.origin = Origin(DOT, tuple(v.pick([*product.layout, len(shape)]) for v in spread))
    return product.to(op.result.carrier)


def _in_working_type(op: Op, x: Value, y: Value, integer: torch.dtype) -> tuple[Value, Value]:
    """The operands in the widest of their types and the result's, which is what XLA accumulates in."""
    x, y = (
        v if op.operand(i).dtype == op.result.dtype else number(v, op.operand(i).dtype) for i, v in enumerate((x, y))
    )
    dtype = torch.promote_types(torch.promote_types(x.dtype, y.dtype), op.result.carrier)
    dtype = dtype if dtype.is_floating_point else torch.promote_types(dtype, integer)
    return x.to(dtype), y.to(dtype)


@lowering("convolution")
def convolution(g: Builder, op: Op, x: Value, weight: Value) -> Value:
    numbers, count = op["dimension_numbers"], x.rank - 2
    if count > 3:
        raise Refusal(f"it has {count} spatial axes, and PyTorch convolves over at most 3")
    if not x.size or not weight.size:
        return g.scalar(0, op.result.carrier).expand(op.result.shape)

    def axes(role: str, *leading: str) -> list[int]:
        return [*(numbers[f"{role}_{name}_dimension"] for name in leading), *numbers[f"{role}_spatial_dimensions"]]

    x, weight = _in_working_type(op, x, weight, torch.int64)  # the one integer type that every kernel has
    x, weight = (
        x.pick(axes("input", "batch", "feature")),
        weight.pick(axes("kernel", "output_feature", "input_feature")),
    )
    weight = flipped(g, weight, [2 + i for i, flag in enumerate(op.get("window_reversal", ())) if flag])
    if (groups := op["batch_group_count"]) > 1:
        x = x.reshape([groups, x.shape[0] // groups, *x.shape[1:]]).merge([1], [0, 2], *([3 + i] for i in range(count)))

    # PyTorch pads both sides alike, and the rest is done first.
    zero, ones, padding = g.scalar(0, x.dtype), [1] * count, window_padding(op, count)
    even = [max(min(pair), 0) for pair in padding]
    rest = [(0, 0)] * 2 + [(before - n, after - n) for (before, after), n in zip(padding, even, strict=True)]
    x = padded(g, dilated(g, x, zero, [1, 1, *op.get("lhs_dilation", ones)]), zero, rest)
    strides, dilation = list(op.get("window_strides", ones)), list(op.get("rhs_dilation", ones))
    if not count:
        x, weight, strides, even, dilation = x.pick([0, 1, None]), weight.pick([0, 1, None]), [1], [0], [1]
    groups *= op["feature_group_count"]
    result = g(aten.convolution.default, x, weight, None, strides, even, dilation, False, [0] * len(even), groups)
    return result.place(axes("output", "batch", "feature"), op.result.shape).to(op.result.carrier)


@lowering("batch_norm_inference")
def batch_norm_inference(g: Builder, op: Op, x: Value, *statistics: Value) -> Value:
    scale, offset, mean, variance = (v.place([op["feature_index"]], x.shape) for v in statistics)
    return (x - mean) * (scale * g.map(aten.rsqrt.default, variance + op["epsilon"])) + offset
