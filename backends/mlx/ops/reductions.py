"""Reductions, scans and sorting."""

import math
from functools import partial

import torch

from pomona.backends.decompositions import semantics
from pomona.backends.decompositions.registry import Dims, axes_of
from pomona.backends.mlx.ir.dtypes import floating, wide, widened
from pomona.backends.mlx.ir.graph import Graph, numel, replaced
from pomona.backends.mlx.ir.values import Size, Value
from pomona.backends.mlx.table import aten, lowering


def _accumulator(g: Graph, x: Value, dtype: torch.dtype | None) -> Value:
    x = g.cast(x, dtype or x.dtype)
    return g.cast(x, wide(x.dtype) if x.dtype.is_floating_point else torch.int64)


@lowering(aten.sum.dim_IntList)
def total(g: Graph, x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Value:
    return g.reduce("sum", _accumulator(g, x, dtype), axes_of(x.ndim, dim), keepdim)


@lowering(aten.prod.default, aten.prod.dim_int)
def product(g: Graph, x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Value:
    return g.reduce("prod", _accumulator(g, x, dtype), axes_of(x.ndim, dim), keepdim)


@lowering(aten.mean.default, aten.mean.dim)
def mean(g: Graph, x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Value:
    return total(g, x, dim, keepdim, dtype=dtype) / numel([x.shape[axis] for axis in axes_of(x.ndim, dim)])


@lowering(aten.amax, aten.max.default)
def highest(g: Graph, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return g.reduce("max", x, axes_of(x.ndim, dim), keepdim)


@lowering(aten.amin, aten.min.default)
def lowest(g: Graph, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return g.reduce("min", x, axes_of(x.ndim, dim), keepdim)


@lowering(aten.any.default, aten.any.dim, aten.any.dims)
def any_of(g: Graph, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    axes = [] if dim in ([], ()) else axes_of(x.ndim, dim)  # Here, none means none.
    return g.reduce("any", g.cast(x, torch.bool), axes, keepdim)


def _sortable(g: Graph, x: Value) -> Value:
    """Metal cannot sort bools, and MLX sorts nothing of rank 0."""
    return g.with_rank(g.cast(x, torch.uint8) if x.dtype == torch.bool else x, 1)


def _position_of(primitive: str, g: Graph, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    axes = axes_of(x.ndim, dim)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdim or axis not in axes]
    rows = _sortable(g, g.reshape(x, [numel(x.shape)]) if dim is None else x)
    axis = (dim or 0) % rows.ndim

    def find(name: str, among: Value) -> Value:
        return g.emit(name, _sortable(g, among), axis, dtype=torch.uint32, shape=replaced(rows.shape, axis, 1))

    found = semantics.nan_first(
        rows, find(primitive, rows), partial(find, "argmax"), lambda flags: g.reduce("any", flags, [axis])
    )
    return g.reshape(found, shape)


lowering(aten.argmax)(partial(_position_of, "argmax"))
lowering(aten.argmin)(partial(_position_of, "argmin"))


def scan(g: Graph, primitive: str, x: Value, dim: int) -> Value:
    if not x.ndim or 0 in x.shape:
        return x
    return g.emit(primitive, x, dim % x.ndim, dtype=x.dtype, shape=x.shape)


@lowering(aten.cumsum.default)
def cumsum(g: Graph, x: Value, dim: int, *, dtype: torch.dtype | None = None) -> Value:
    return scan(g, "cumsum", _accumulator(g, x, dtype), dim)


@lowering(aten.cumprod.default)
def cumprod(g: Graph, x: Value, dim: int, *, dtype: torch.dtype | None = None) -> Value:
    return scan(g, "cumprod", _accumulator(g, x, dtype), dim)


@lowering(aten.logcumsumexp.default)
def logcumsumexp(g: Graph, x: Value, dim: int) -> Value:
    return scan(g, "logcumsumexp", floating(g, x), dim)


def _running(g: Graph, primitive: str, x: Value, dim: int) -> tuple[Value, Value]:
    """The extreme so far, and the last place where it was met. A NaN stays once it is met."""
    if not x.ndim:
        return x, g.scalar(0, torch.int64)
    x = widened(g, _sortable(g, x))
    best, missing = scan(g, primitive, x, dim), g.isnan(x)
    if x.dtype.is_floating_point:
        best = g.where(scan(g, "cummax", _sortable(g, missing), dim).ne(0), math.nan, best)
    return best, scan(g, "cummax", g.where(x.eq(best) | missing, g.positions(x.shape, dim % x.ndim), 0), dim)


lowering(aten.cummax.default)(lambda g, x, dim: _running(g, "cummax", x, dim))
lowering(aten.cummin.default)(lambda g, x, dim: _running(g, "cummin", x, dim))


def _reversed_keys(g: Graph, x: Value) -> Value:
    """Integers that fall where `x` rises. Both zeros have one key, and every NaN has the lowest."""
    if not x.dtype.is_floating_point:
        return g.bitwise_invert(x)
    dtype = {2: torch.int16, 4: torch.int32, 8: torch.int64}[x.dtype.itemsize]
    bits, limits = g.emit("view", x, dtype, dtype=dtype, shape=x.shape), torch.iinfo(dtype)
    size = g.bitwise_and(bits, limits.max)
    is_nan = size > int(torch.tensor(math.inf, dtype=x.dtype).view(dtype))
    return g.where(is_nan, limits.min, g.where(bits < 0, size, -size))


def order_of(g: Graph, rows: Value, axis: int, descending: bool = False) -> Value:
    """The indices that sort `rows`, with equal elements in their first order."""
    rows = _sortable(g, rows)
    keys = _reversed_keys(g, rows) if descending else rows
    return g.emit("argsort", keys, axis, dtype=torch.uint32, shape=rows.shape)


@lowering(aten.sort.default, aten.sort.stable)
def sort(
    g: Graph, x: Value, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> tuple[Value, Value]:
    return top_k(g, x, x.shape[dim] if x.ndim else 1, dim, descending)


@lowering(aten.topk.default)
def top_k(g: Graph, x: Value, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Value, Value]:
    if not x.ndim:
        return x, g.scalar(0, torch.int64)
    axis = dim % x.ndim
    if not isinstance(k, int) or not isinstance(x.shape[axis], int):
        g.require(k <= x.shape[axis], "topk: k is {}, more than there are elements.", k)
    indices = g.slice(order_of(g, x, axis, largest), axis, 0, k)
    return g.take_along(x, indices, axis), indices
