"""Matmuls and convolutions. MLX wants the channels of a convolution last, in the input and in the weight."""

from collections.abc import Sequence

import torch

from pomona.backends.decompositions.registry import each_axis
from pomona.backends.fx.fused_ops import GATHER_MM
from pomona.backends.mlx.ir.dtypes import widened
from pomona.backends.mlx.ir.graph import Graph, floor_div
from pomona.backends.mlx.ir.values import Number, Value
from pomona.backends.mlx.ops.indexing import checked, limits
from pomona.backends.mlx.ops.quantized import packed_parts, quantized_matmul
from pomona.backends.mlx.table import aten, lowering
from pomona.backends.reasons import Kind
from pomona.backends.table import Unsupported


@lowering(aten.mm.default, aten.bmm.default, aten.matmul.default)
def matmul(g: Graph, x: Value, y: Value, bias: Value | None = None) -> Value:
    transposed = y.made_by("transpose")
    if transposed and y.ndim == 2 and (product := quantized_matmul(g, x, transposed[0])):
        return product if bias is None else product + bias
    rows, columns = g.with_rank(x, 2), y if y.ndim > 1 else g.reshape(y, (*y.shape, 1))
    product = g.matmul(rows, columns, bias)
    *batch, height, width = product.shape
    return g.reshape(product, (*batch, *[height][: x.ndim - 1], *[width][: y.ndim - 1]))


@lowering(aten.linear.default)
def linear(g: Graph, x: Value, weight: Value, bias: Value | None = None) -> Value:
    columns = g.transpose(weight, range(weight.ndim)[::-1])
    if bias is None or (bias.ndim == 1 and weight.ndim == 2):
        return matmul(g, x, columns, bias)
    return matmul(g, x, columns) + bias


@lowering(aten.addmm.default)
def addmm(g: Graph, bias: Value, x: Value, y: Value, *, beta: Number = 1, alpha: Number = 1) -> Value:
    if beta == alpha == 1:
        return matmul(g, x, y, bias)
    product = matmul(g, widened(g, x), widened(g, y)) * alpha
    return product if beta == 0 else product + widened(g, bias) * beta  # With beta 0, eager ignores even a NaN.


@lowering(GATHER_MM)
def gather_mm(g: Graph, x: Value, weights: Value, chosen: Value) -> Value:
    count, shape = weights.shape[0], (*x.shape[:2], weights.shape[2])
    if 0 in (*x.shape, *weights.shape):
        return g.full(shape, 0, x.dtype)
    chosen = checked(g, chosen, count, "index", from_end=True)
    if limits(chosen)[0] < 0:
        chosen = g.where(chosen < 0, chosen + count, chosen)
    chosen = g.cast(chosen, torch.uint32)  # Or each matmul would do it.
    if packed := packed_parts(g.move_axis(weights, -1, -2)):
        return g.emit("gather_qmm", x, *packed, chosen, dtype=x.dtype, shape=shape)
    return g.emit("gather_mm", x, weights, chosen, dtype=x.dtype, shape=shape)


@lowering(aten.convolution.default)
def convolution(
    g: Graph,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    rank = weight.ndim - 2
    if not x.dtype.is_floating_point:
        raise Unsupported("MLX convolves only floats")
    if transposed and not all(isinstance(size, int) for size in weight.shape[2:]):
        raise Unsupported("the size of its kernel is dynamic", Kind.DYNAMIC)
    if rank == 3 and groups != 1:  # Metal has no such kernel.
        parts = zip(_split(g, x, 1, groups), _split(g, weight, 0, groups), strict=True)
        ys = [convolution(g, a, b, None, stride, padding, dilation, transposed, output_padding, 1) for a, b in parts]
        y = g.concatenate(ys, 1)
        return y if bias is None else y + g.reshape(bias, (*bias.shape, 1, 1, 1))

    stride, low, dilation, extra = (each_axis(each, rank) for each in (stride, padding, dilation, output_padding))
    reach = [step * (size - 1) for step, size in zip(dilation, weight.shape[2:], strict=True)]
    high, spread, crop = low, [1] * rank, [(0, 0)] * rank
    if transposed:  # A plain convolution, with the kernel mirrored, over an input with zeros between its elements.
        weight, spread, stride = _mirrored(g, weight, groups), stride, spread
        low = [span - pad for span, pad in zip(reach, low, strict=True)]
        high = [pad + more for pad, more in zip(low, extra, strict=True)]
        crop = [(max(-before, 0), max(-after, 0)) for before, after in zip(low, high, strict=True)]
        low, high = ([max(pad, 0) for pad in side] for side in (low, high))
    sizes = [
        floor_div((x.shape[2 + i] - 1) * spread[i] + low[i] + high[i] - reach[i], stride[i]) + 1 for i in range(rank)
    ]
    shape, channels_last = (x.shape[0], *sizes, weight.shape[0]), [0, *range(2, rank + 2), 1]
    x, weight = g.transpose(x, channels_last), g.stored(weight, channels_last)
    if 0 in x.shape:
        y = g.full(shape, 0, x.dtype)
    elif groups == 1 and set(weight.shape[1:-1]) == set(spread) == {1} and not any([*low, *high]):
        for axis, step in enumerate(stride, 1):  # A kernel of one element is a matmul.
            x = g.slice(x, axis, 0, x.shape[axis], step)
        y, bias = g.matmul(x, g.transpose(g.reshape(weight, (shape[-1], x.shape[-1])), [1, 0]), bias), None
    else:
        y = g.emit("convolution", x, weight, stride, low, high, dilation, spread, groups, dtype=x.dtype, shape=shape)
    for axis, (before, after) in enumerate(crop, 1):
        y = g.slice(y, axis, before, y.shape[axis] - after)
    return g.move_axis(y if bias is None else y + bias, -1, 1)


def _split(g: Graph, x: Value, axis: int, count: int) -> list[Value]:
    size = floor_div(x.shape[axis], count)
    return [g.slice(x, axis, part * size, (part + 1) * size) for part in range(count)]


def _mirrored(g: Graph, weight: Value, groups: int) -> Value:
    """The weight of a transposed convolution as that of a plain one."""
    inputs, outputs, *kernel = weight.shape
    grouped, shape = (groups, inputs // groups, outputs, *kernel), (groups * outputs, inputs // groups, *kernel)
    spatial = list(range(2, weight.ndim))
    if (stored := weight.constant) is not None:
        return g.once(
            ("mirrored", weight, groups),
            lambda: g.constant(stored.flip(spatial).reshape(grouped).transpose(1, 2).reshape(shape)),
        )
    for axis in spatial:
        weight = g.flip(weight, axis)
    return g.reshape(g.move_axis(g.reshape(weight, grouped), 1, 2), shape)
