"""Reductions, scans and sorting."""

from collections.abc import Callable

import numpy as np
import torch

from pomona.backends.coreai.ir.bindings import ops
from pomona.backends.coreai.ir.graph import Graph
from pomona.backends.coreai.ir.sums import Axes
from pomona.backends.coreai.ir.values import Size, Value
from pomona.backends.coreai.resolvers import resolve
from pomona.backends.coreai.table import aten, floats_only, lowering
from pomona.backends.decompositions import semantics
from pomona.backends.decompositions.registry import Dims, axes_of, wide


def numeric(x: Value) -> Value:
    return x.to(torch.uint8) if x.dtype == torch.bool else x


def _axes(x: Value, dim: Dims) -> Axes:
    return Axes.of(x, axes_of(x.ndim, dim))


def _reduced(g: Graph, along: Callable[[Value], Value], x: Value, axes: Axes, keepdim: bool) -> Value:
    if not x.ndim:
        return x
    return along(x) if keepdim else g.squeeze(along(x), *axes.most)


def reduce(g: Graph, op: Callable[..., object], x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    axes = _axes(x, dim)
    return _reduced(g, lambda values: values.map(op, list(axes.most)), x, axes, keepdim)


def _accumulator(g: Graph, x: Value) -> Value:
    """`x` as the result's dtype holds it, in a type where sums and products wrap or round as PyTorch's do."""
    return x.to(g.dtype).to(wide(g.dtype) if g.dtype.is_floating_point else torch.int32)


@lowering(aten.sum.dim_IntList)
def total(g: Graph, x: Value, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Value:
    axes = _axes(x, dim)
    return _reduced(g, axes.sum, x.to(g.dtype) if g.dtype.is_floating_point else _accumulator(g, x), axes, keepdim)


@lowering(aten.mean.default, aten.mean.dim)
def mean(g: Graph, x: Value, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Value:
    axes = _axes(x, dim)
    return _reduced(g, axes.mean, x.to(g.dtype), axes, keepdim)


@lowering(aten.prod.default, aten.prod.dim_int)
def prod(g: Graph, x: Value, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Value:
    return reduce(g, ops.reduce_product, _accumulator(g, x), dim, keepdim)


@lowering(aten.amax.default, aten.max.default)
def amax(g: Graph, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return reduce(g, ops.reduce_max, numeric(x), dim, keepdim)


@lowering(aten.amin.default, aten.min.default)
def amin(g: Graph, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return reduce(g, ops.reduce_min, numeric(x), dim, keepdim)


@lowering(aten.any.default, aten.any.dim, aten.any.dims)
def any_true(g: Graph, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    x = x.to(torch.bool)
    return x if dim in ([], ()) else reduce(g, ops.any_, x, dim, keepdim)


def _reversed_order(x: Value) -> Value:
    return -x if x.dtype.is_floating_point else ~x


@lowering(aten.argmax.default)
def argmax(g: Graph, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    if dim is None or not x.ndim:
        flat = x.map(ops.reshape, [-1])
        return g.reshape(argmax(g, flat, 0), [1] * x.ndim if keepdim else [])
    dim %= x.ndim

    def first_largest(values: Value) -> Value:
        return g.wrap(ops.cast(ops.argmax(numeric(values).ir, dim), np.int32), torch.int32)

    found = semantics.nan_first(x, first_largest(x), first_largest, lambda flags: flags.map(ops.any_, [dim]))
    return found if keepdim else g.squeeze(found, dim)


@lowering(aten.argmin.default)
def argmin(g: Graph, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return argmax(g, _reversed_order(x), dim, keepdim)


@lowering(aten.cumsum.default)
def cumsum(g: Graph, x: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    return g.checks.accumulate(_axes(x, dim).running_sum, _accumulator(g, x)) if x.ndim else x


@lowering(aten.cumprod.default)
def cumprod(g: Graph, x: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    if not x.ndim:
        return x
    axis = np.uint32(dim % x.ndim)
    return g.checks.accumulate(lambda values: values.map(ops.scan, axis, False, "product"), _accumulator(g, x))


@lowering(aten.sort.default, aten.sort.stable)
def sort(
    g: Graph, x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Value, Value]:
    if not x.ndim:
        return x, g.operand(0, torch.int32)
    dim %= x.ndim

    def ascending(keys: Value) -> Value:  # Core AI's own descending sort puts NaN last.
        return g.wrap(ops.argsort(numeric(keys).ir, dim, False, True), torch.int32)

    if descending:
        last = g.operand(g.size(x, dim) - 1, torch.int32)
        order = semantics.descending_order(numeric(x), last, ascending, lambda each: each.map(ops.reverse, [dim]))
    else:
        order = ascending(x)
    return x.map(ops.gather_along_axis, order, dim), order


@lowering(aten.topk.default)
def topk(g: Graph, x: Value, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Value]:
    return [g.slice(part, dim, 0, k) if x.ndim else part for part in sort(g, x, dim, largest)]


@lowering(aten._softmax.default, when=floats_only)
def softmax(g: Graph, x: Value, dim: int, half_to_float: bool) -> Value:
    return resolve(g, aten._softmax.default, x.to(g.dtype), dim) if x.ndim else x - x + 1


@lowering(aten._log_softmax.default, when=floats_only)
def log_softmax(g: Graph, x: Value, dim: int, half_to_float: bool) -> Value:
    if not x.ndim:
        return x - x
    axes = _axes(x, dim)

    def body(given: Value) -> Value:
        shifted = given.to(torch.float32) - given.map(ops.reduce_max, [dim % x.ndim])
        return (shifted - axes.sum(shifted.map(ops.exp)).map(ops.log)).to(given.dtype)

    return g.composite("log_softmax", {"input": x.to(g.dtype)}, {"axis": dim % x.ndim}, body)
