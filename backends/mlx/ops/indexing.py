"""Gathers and scatters. MLX does not check indices, so every one is checked here."""

import math
from collections.abc import Sequence

import torch

from pomona.backends.decompositions.gathers import is_mask, is_one_scatter
from pomona.backends.fx.shapes import inverse
from pomona.backends.mlx.ir.dtypes import widened
from pomona.backends.mlx.ir.graph import Graph, broadcast_shapes, numel, replaced
from pomona.backends.mlx.ir.values import Number, Operand, Size, Value
from pomona.backends.mlx.ops.quantized import quantized_rows
from pomona.backends.mlx.ops.reductions import order_of
from pomona.backends.mlx.table import aten, lowering
from pomona.backends.table import Unsupported

Indices = Sequence[Value | None]


def checked(g: Graph, index: Value, size: Size, what: str, *, from_end: bool = False) -> Value:
    """`index`, safe to use. A call in which it is out of range fails before any state is written."""
    return within(g, index, -size if from_end else 0, size, what, "index", "a dimension of size")


def limits(x: Value) -> tuple[float, float]:
    """The least and the most that integers can be, as the steps that made them show: a sort, say, or a clamp."""
    if x.constant is not None and x.constant.numel():
        return int(x.constant.min()), int(x.constant.max())
    name, sources = (x.step.name, x.step.arguments) if x.step else ("", ())
    if name in ("argsort", "argmax", "argmin") and isinstance(size := sources[0].shape[sources[1]], int):
        return 0, size - 1
    if name in ("maximum", "minimum"):
        low, high = map(max if name == "maximum" else min, *map(limits, sources))
        return low, high
    is_widening = name == "astype" and x.dtype in (torch.int32, torch.int64) and not sources[0].dtype.is_floating_point
    if is_widening or name in ("reshape", "transpose", "slice", "take", "take_along_axis", "broadcast_to"):
        low, high = limits(sources[0])
        if max(-low, high) < 2**31:
            return low, high
    if name == "subtract":
        (low, high), (least, most) = map(limits, sources)
        if low >= most and least >= 0:
            return low - most, high - least
    return -math.inf, math.inf


def within(g: Graph, x: Value, low: Size, end: Size, what: str, noun: str, limit: str) -> Value:
    """`x`, with a check that low <= x < end. The words make the message."""
    if isinstance(end, int) and low <= (span := limits(x))[0] and span[1] < end:
        return x
    if x.host_computable:
        source, message = g.underlying(x), f"{what}: the {noun} {{}} is out of range for {limit} {{}}."
        g.once(
            ("indices", source, low, end), lambda: g.statement("check_indices", g.for_host(source), low, end, message)
        )
        return x
    x = g.cast(x, torch.int64)
    is_bad = (x < low) | (x >= end)
    g.check(is_bad, f"{what}: a computed {noun} is out of range.")
    return g.where(is_bad, 0, x)


@lowering(aten.embedding.default)
def embedding(g: Graph, weight: Value, indices: Value, *for_training: object) -> Value:
    indices = checked(g, indices, weight.shape[0], "embedding")
    rows = quantized_rows(g, weight, indices)
    return g.take(weight, indices, 0) if rows is None else rows


@lowering(aten.index_select.default)
def index_select(g: Graph, x: Value, dim: int, index: Value) -> Value:
    rows = g.with_rank(x, 1)
    taken = g.take(rows, checked(g, g.with_rank(index, 1), rows.shape[dim], "index_select"), dim % rows.ndim)
    return taken if x.ndim else g.reshape(taken, ())


@lowering(aten.gather.default)
def gather(g: Graph, x: Value, dim: int, index: Value, *, sparse_grad: bool = False) -> Value:
    if 0 in index.shape:
        return g.full(index.shape, 0, x.dtype)
    x, places = g.with_rank(x, 1), g.with_rank(index, 1)
    for axis in set(range(x.ndim)) - {dim % x.ndim}:  # The index may cover only a corner of x.
        x = g.slice(x, axis, 0, places.shape[axis])
    return g.reshape(g.take_along(x, checked(g, places, x.shape[dim], "gather"), dim % x.ndim), index.shape)


@lowering(aten.nonzero.default)
def nonzero(g: Graph, x: Value) -> Value:
    flat = g.reshape(g.cast(x, torch.bool), [numel(x.shape)])
    count = g.item(g.reduce("sum", g.cast(flat, torch.int32), [0]))
    places = g.reshape(g.slice(order_of(g, ~flat, 0), 0, 0, count), (count, 1)).to(torch.int64)
    if not x.ndim or 0 in x.shape:
        return g.full((count, x.ndim), 0, torch.int64)
    columns = [g.remainder(g.floor_divide(places, numel(x.shape[axis + 1 :])), n) for axis, n in enumerate(x.shape)]
    return g.concatenate(columns, 1)


class _Selection:
    """What `x[indices]` picks: the indexed axes, an index array for each, and where their shape goes in the result."""

    def __init__(self, g: Graph, x: Value, indices: Indices, what: str, from_end: bool = True) -> None:
        self.axes: list[int] = []
        self.arrays: list[Value] = []
        axis = 0
        for index in indices:
            if index is not None and is_mask(index):
                if not index.ndim:
                    raise Unsupported("it is indexed by a bool of rank 0")
                found = nonzero(g, index)
                picks = [g.reshape(g.slice(found, 1, i, i + 1), found.shape[:1]) for i in range(index.ndim)]
            else:
                picks = [] if index is None else [checked(g, index, x.shape[axis], what, from_end=from_end)]
            self.axes += range(axis, axis + len(picks))
            self.arrays += [g.cast(pick, torch.int64) if len(indices) > 1 else pick for pick in picks]
            axis += len(picks) or 1
        self.picked = broadcast_shapes(*(array.shape for array in self.arrays))
        self.others = tuple(size for axis, size in enumerate(x.shape) if axis not in self.axes)
        self.window = tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape))
        # MLX puts the picked axes first. Eager leaves them in place if they are next to each other.
        before = self.axes[0] if self.axes[-1] - self.axes[0] < len(self.axes) else 0
        rank = len(self.picked)
        self.order = [*range(rank, rank + before), *range(rank), *range(rank + before, rank + len(self.others))]
        self.shape = tuple((*self.picked, *self.others)[axis] for axis in self.order)

    def write(self, g: Graph, primitive: str, x: Value, values: Value) -> Value:
        values = g.reshape(values, values.shape[max(values.ndim - len(self.shape), 0) :])
        values = g.transpose(g.broadcast(values, self.shape), inverse(self.order))
        return _scatter(g, primitive, x, self.arrays, g.reshape(values, (*self.picked, *self.window)), self.axes)


def _scatter(g: Graph, primitive: str, x: Value, at: list[Value], values: Value, axes: Sequence[int]) -> Value:
    if 0 in values.shape:
        return x
    if primitive in ("scatter_add", "scatter_prod"):
        x = widened(g, x)
    return g.emit(primitive, x, at, g.cast(values, x.dtype), list(axes), dtype=x.dtype, shape=x.shape)


@lowering(aten.index.Tensor)
def index(g: Graph, x: Value, indices: Indices) -> Value:
    s = _Selection(g, x, indices, "index")
    if s.axes == [0] and (rows := quantized_rows(g, x, s.arrays[0])):
        return rows
    if len(s.axes) == 1:
        return g.take(x, s.arrays[0], s.axes[0])
    if 0 in s.shape:
        return g.full(s.shape, 0, x.dtype)
    gathered = g.emit("gather", x, s.arrays, s.axes, s.window, dtype=x.dtype, shape=(*s.picked, *s.window))
    return g.transpose(g.reshape(gathered, (*s.picked, *s.others)), s.order)


@lowering(aten.index_put.default)
def index_put(g: Graph, x: Value, indices: Indices, values: Value, accumulate: bool = False) -> Value:
    *skipped, mask = indices
    if mask is not None and is_mask(mask) and not any(skipped) and numel(values.shape) == 1:
        # x[mask] = number: a choice, with no need to count the mask on the host.
        mask = g.reshape(g.cast(mask, torch.bool), (*mask.shape, *[1] * (x.ndim - len(skipped) - mask.ndim)))
        value = g.cast(g.reshape(values, ()), x.dtype)
        return g.where(mask, x + value if accumulate else value, x)
    return _Selection(g, x, indices, "index_put").write(g, "scatter_add" if accumulate else "scatter", x, values)


def _write_along(g: Graph, primitive: str, x: Value, dim: int, index: Value, source: Value, what: str) -> Value:
    """Eager's index_copy and index_add take no negative index, which their decompositions would let through."""
    rows = g.with_rank(x, 1)
    selection = _Selection(g, rows, [*[None] * (dim % rows.ndim), g.with_rank(index, 1)], what, from_end=False)
    return g.reshape(selection.write(g, primitive, rows, source), x.shape)


@lowering(aten.index_copy.default)
def index_copy(g: Graph, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _write_along(g, "scatter", x, dim, index, source, "index_copy")


@lowering(aten.index_add.default)
def index_add(g: Graph, x: Value, dim: int, index: Value, source: Value, *, alpha: Number = 1) -> Value:
    scaled = source if alpha == 1 else widened(g, source) * alpha
    return _write_along(g, "scatter_add", x, dim, index, scaled, "index_add")


def _scatter_along(g: Graph, primitive: str, x: Value, dim: int, index: Value, source: Operand) -> Value:
    if 0 in index.shape:
        return x
    rows, index = g.with_rank(x, 1), g.with_rank(index, 1)
    source = g.cast(source, x.dtype)
    for axis in range(source.ndim):  # The source may be larger than the index.
        source = g.slice(source, axis, 0, index.shape[axis])
    grid = [g.cast(g.positions(index.shape, axis), torch.int64) for axis in range(rows.ndim)]
    places = replaced(grid, dim % rows.ndim, g.cast(checked(g, index, rows.shape[dim], "scatter"), torch.int64))
    source = g.reshape(g.broadcast(source, index.shape), (*index.shape, *[1] * rows.ndim))
    return g.reshape(_scatter(g, primitive, rows, list(places), source, range(rows.ndim)), x.shape)


@lowering(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def scatter(g: Graph, x: Value, dim: int, index: Value, source: Operand, *, reduce: str | None = None) -> Value:
    primitive = {None: "scatter", "add": "scatter_add", "multiply": "scatter_prod"}[reduce]
    return _scatter_along(g, primitive, x, dim, index, source)


@lowering(aten.scatter_add.default)
def scatter_add(g: Graph, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _scatter_along(g, "scatter_add", x, dim, index, source)


@lowering(aten.scatter_reduce.two, when=is_one_scatter)
def scatter_reduce(g: Graph, x: Value, dim: int, index: Value, source: Value, reduce: str, **options: object) -> Value:
    primitive = {"sum": "scatter_add", "prod": "scatter_prod", "amax": "scatter_max", "amin": "scatter_min"}[reduce]
    result = _scatter_along(g, primitive, x, dim, index, source)
    if reduce in ("sum", "prod") or not x.dtype.is_floating_point:
        return result
    missing = _scatter_along(g, "scatter_add", g.cast(g.isnan(x), torch.int32), dim, index, g.isnan(source))
    return g.where(missing > 0, float("nan"), result)  # MLX's comparison drops a NaN.
