"""Matrix products."""

from typing import Any

import torch

from pomona.backends.mlx.arrays import Graph
from pomona.backends.mlx.ops.dtypes import widened
from pomona.backends.mlx.ops.quantized import quantized_product
from pomona.backends.mlx.table import lowering
from pomona.backends.mlx.values import Value

aten = torch.ops.aten


@lowering(aten.mm.default, aten.bmm.default, aten.matmul.default)
def matmul(g: Graph, x: Value, y: Value, bias: Value | None = None) -> Value:
    transposed = y.made_by("transpose")
    if transposed and y.ndim == 2 and (product := quantized_product(g, x, transposed[0])):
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
def addmm(g: Graph, bias: Value, x: Value, y: Value, *, beta: Any = 1, alpha: Any = 1) -> Value:
    if beta == alpha == 1:
        return matmul(g, x, y, bias)
    product = matmul(g, widened(g, x), widened(g, y)) * alpha
    return product if beta == 0 else product + widened(g, bias) * beta  # With beta 0, eager ignores even a NaN.
