"""Matmuls and convolutions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pomona.backends.coreai.ir.bindings import ops, tensor_type, unsigned
from pomona.backends.coreai.ir.graph import Graph
from pomona.backends.coreai.ir.hiding import hidden_matmul
from pomona.backends.coreai.ir.sums import is_long_matmul, long_matmul
from pomona.backends.coreai.ir.values import Operand, Value
from pomona.backends.coreai.ops.reductions import reduce
from pomona.backends.coreai.resolvers import resolve
from pomona.backends.coreai.table import aten, floats_only, is_static, lowering
from pomona.backends.decompositions.registry import each_axis
from pomona.backends.fx.fused_ops import GATHER_MM
from pomona.backends.reasons import Kind, Reason
from pomona.compile_specs.options import Compute


@lowering(aten.mm.default, aten.bmm.default, empty=True)
def matmul(g: Graph, a: Value, b: Value) -> Value:
    if a.is_empty:
        return g.broadcast(g.operand(0, a.dtype), [*g.sizes(a)[:-1], g.size(b, -1)])
    if not a.dtype.is_floating_point:  # Core AI's own matmul ends the process where integers would wrap around.
        return reduce(g, ops.reduce_sum, g.unsqueeze(a.to(torch.int32), -1) * g.unsqueeze(b, -3), -2)
    if is_long_matmul(terms := g.scalars.most(a.sizes[-1])):
        return long_matmul(a, b, terms)
    # On a CPU Core AI sums a float16 matmul in float16. The loader widens those of a graph that is shaped otherwise.
    dtype = torch.float32 if a.dtype == torch.float16 and g.compute == Compute.CPU else a.dtype
    return a.to(dtype).map(hidden_matmul, b.to(dtype))


def _plain_layer(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> str | None:
    return floats_only(x) or (None if weight.ndim == 2 else "its weight is not a matrix")


@lowering(aten.linear.default, when=_plain_layer)
def linear(g: Graph, x: Value, weight: Value, bias: Value | None = None) -> Value:
    # Apple's own graphs keep the batch. But on a CPU, Core AI would sum that in bfloat16, and lose 5% over 2,048 terms.
    keeps_batch = x.ndim > 2 and x.dtype != torch.bfloat16 and not is_long_matmul(g.scalars.most(x.sizes[-1]))
    result = matmul(g, x, g.transpose(weight)) if keeps_batch else _of_rows(g, x, weight)
    return result if bias is None else result + bias


def _of_rows(g: Graph, x: Value, weight: Value) -> Value:
    *leading, width = g.sizes(x)
    matrix = x if x.ndim == 2 else g.reshape(x, [g.product(leading), width])
    matrix.sizes = [matrix.sizes[0], x.sizes[-1]]
    rows = matmul(g, matrix, g.transpose(weight))
    return rows if x.ndim == 2 else g.reshape(rows, [*leading, g.size(weight, 0)])


@lowering(aten.addmm.default, empty=True)
def addmm(g: Graph, bias: Value, a: Value, b: Value, beta: Operand = 1, alpha: Operand = 1) -> Value:
    def scaled(x: Value, factor: Operand) -> Value:
        return x if factor == 1 else x * factor

    product = scaled(matmul(g, a, b), alpha)
    # With a beta of 0 even a NaN in the bias is ignored.
    return product if beta == 0 else product + scaled(bias, beta)


@lowering(GATHER_MM)
def gather_mm(g: Graph, x: Value, weights: Value, chosen: Value) -> Value:
    def body(rows: Value, every: Value, at: Value) -> Value:
        rows.sizes = x.sizes
        return matmul(g, rows, every.map(ops.gather_nd, g.unsqueeze(at, -1))).to(rows.dtype)

    inputs = {"lhs": x, "rhs": weights, "rhs_indices": g.checks.index(chosen, weights, 0, wraps=True)}
    return g.composite("gather_mm", inputs, {"num_batch_axes": 0}, body)


def _static_kernel(x: Tensor, weight: Tensor, bias: Tensor | None, *options: object) -> str | None:
    if not is_static(list(weight.shape), options):
        return Reason(Kind.DYNAMIC, "its kernel has a dynamic size")
    return floats_only(x)


@lowering(aten.convolution.default, when=_static_kernel)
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
    rank = x.ndim - 2
    options = [each_axis(each, rank) for each in (stride, padding, dilation, output_padding)]
    if not transposed:
        return resolve(g, aten.convolution.default, x, weight, bias, *options[:3], False, [0] * rank, groups)
    shape = list(g.result_shape)
    if rank == 1:
        x, weight = g.unsqueeze(x, 2), g.unsqueeze(weight, 2)
        options = [[first, *each] for first, each in zip((1, 0, 1, 0), options, strict=True)]
        shape.insert(2, 1)
    dtype = x.dtype
    if rank == 3 or (dtype == torch.float16 and g.compute == Compute.CPU):  # Core AI would sum in half precision.
        x, weight = x.to(torch.float32), weight.to(torch.float32)
    op = ops.ConvTranspose3dOp if rank == 3 else ops.ConvTranspose2dOp
    made = op(tensor_type(shape, x.dtype), x.ir, weight.ir, *map(unsigned, options), unsigned(groups))
    result = g.wrap(made.result, x.dtype).to(dtype)
    result = g.squeeze(result, 2) if rank == 1 else result
    return result if bias is None else result + g.unsqueeze(bias, *range(1, rank + 1))
