"""Gathers and scatters. Every index passes through `g.checks.index` before it is used."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pomona.backends.coreai.ir import counts
from pomona.backends.coreai.ir.bindings import ir, ops
from pomona.backends.coreai.ir.graph import Graph
from pomona.backends.coreai.ir.values import Operand, Size, Value
from pomona.backends.coreai.table import TABLE, aten, decomposition, lowering
from pomona.backends.decompositions.gathers import is_mask, is_one_scatter
from pomona.backends.fx.shapes import inverse
from pomona.backends.reasons import Kind, Reason

_MODES = {"sum": "add", "add": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}


def take(g: Graph, x: Value, dim: int, index: Value) -> Value:
    """`x` with its dimension `dim` replaced by the dimensions of `index`."""
    if dim == 0:
        return x.map(ops.gather_nd, g.unsqueeze(index, -1))
    sizes = g.sizes(x)
    picked = x.map(ops.gather_along_axis, _spread(g, index, sizes, dim), dim)
    return g.reshape(picked, [*sizes[:dim], *g.sizes(index), *sizes[dim + 1 :]])


def _spread(g: Graph, index: Value, sizes: Sequence[Size], dim: int) -> Value:
    """`index`, flattened along `dim` and repeated along the other dimensions of `sizes`."""
    count = g.product(g.sizes(index))
    flat = g.reshape(index, [count if d == dim else 1 for d in range(len(sizes))])
    return g.broadcast(flat, [*sizes[:dim], count, *sizes[dim + 1 :]])


def _scatter(
    g: Graph, x: Value, dim: int, index: Value, updates: Value, mode: str, start: Value | None = None
) -> Value:
    """`index` and `updates` have the shape of `x`, except along `dim`. With `start`, the index counts up from it."""
    dtype = x.dtype
    if mode != "update":
        x = x.to(torch.float32 if dtype.is_floating_point else torch.int32)
    shape = [None if d == dim else size for d, size in enumerate(x.shape)]
    index, updates = g.retype(index, shape), g.retype(updates.to(dtype).to(x.dtype), shape)
    index, updates = g.retype(index, updates.shape), g.retype(updates, index.shape)
    failed = g.checks.failed if mode == "update" and isinstance(x.source, str) else None
    if failed is not None:  # Guarding the few new rows of a cache spares a pass over all of it at the end.
        updates = g.where(failed.eq(0), updates, x.map(ops.gather_along_axis, index, dim))
    how = ir.Attribute.parse(f"#coreai.scatter_mode<{mode}>")

    def scattered(base: Value, new: Value) -> Value:
        if start is not None:
            return base.map(ops.slice_update, *g.window(base, dim, start, start + g.size(new, dim), 1), new)
        return g.wrap(
            ops.scatter_along_axis(base.ir.type, base.ir, index.ir, new.ir, dim, scatter_mode=how), base.dtype
        )

    result = g.checks.accumulate(scattered, x, updates) if mode in ("add", "mul") else scattered(x, updates)
    if failed is not None:
        g.checks.guarded[result.ir] = x.ir, failed
    return result.to(dtype)


def _put(g: Graph, x: Value, dim: int, index: Value, values: Value, mode: str) -> Value:
    """The inverse of `take`. `values` broadcasts to the shape that `take` would give."""
    sizes = g.sizes(x)
    taken = [*sizes[:dim], *g.sizes(index), *sizes[dim + 1 :]]
    start = None
    if g.node in g.slices:  # If a position is out of range, the call fails, but the slice has to fit all the same.
        count = g.product(g.sizes(index)) if index.ndim else 1
        start = g.reshape(g.slice(g.with_rank(index, 1), 0, 0, 1), []).minimum(sizes[dim] - count)
        index = g.reshape(g.arange(count) + start, g.sizes(index))
    places = _spread(g, index, sizes, dim)
    values = g.broadcast(g.squeeze(values, *range(values.ndim - len(taken))), taken)
    return _scatter(g, x, dim, places, values if index.ndim == 1 else g.reshape(values, g.sizes(places)), mode, start)


def _as_vector(g: Graph, x: Value, dim: int) -> tuple[Value, int]:
    """PyTorch indexes a tensor of rank 0 as if it had one element."""
    return (x, dim % x.ndim) if x.ndim else (g.unsqueeze(x, 0), 0)


def _with_result_rank(g: Graph, result: Value) -> Value:
    return result if g.result.ndim else g.reshape(result, [])


@lowering(aten.index_select.default)
def index_select(g: Graph, x: Value, dim: int, index: Value) -> Value:
    x, dim = _as_vector(g, x, dim)
    return _with_result_rank(g, take(g, x, dim, g.with_rank(g.checks.index(index, x, dim), 1)))


@lowering(aten.index_copy.default, empty=True)
def index_copy(g: Graph, x: Value, dim: int, index: Value, source: Value, mode: str = "update") -> Value:
    if index.is_empty:
        return x
    x, dim = _as_vector(g, x, dim)
    return _with_result_rank(g, _put(g, x, dim, g.with_rank(g.checks.index(index, x, dim), 1), source, mode))


@lowering(aten.index_add.default, empty=True)
def index_add(g: Graph, x: Value, dim: int, index: Value, source: Value, alpha: Operand = 1) -> Value:
    scaled = source if index.is_empty or (isinstance(alpha, int) and alpha == 1) else source * alpha
    return index_copy(g, x, dim, index, scaled, "add")


def _corner(g: Graph, x: Value, like: Value, skip: int | None = None) -> Value:
    """The part of `x` that has the sizes of `like`, in every dimension but `skip`."""
    original = x
    for dim in range(x.ndim):
        if dim != skip and (original.sizes[dim] is None or original.sizes[dim] != like.sizes[dim]):
            x = g.slice(x, dim, 0, g.size(like, dim))
    return x


@lowering(aten.gather.default)
def gather(g: Graph, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    x, dim = _as_vector(g, x, dim)
    places = g.with_rank(g.checks.index(index, x, dim), 1)
    part = _corner(g, x, index, dim) if index.ndim else x
    return _with_result_rank(g, part.map(ops.gather_along_axis, places, dim))


@lowering(aten.scatter_add.default, empty=True)
def scatter_add(g: Graph, x: Value, dim: int, index: Value, src: Value) -> Value:
    return scatter(g, x, dim, index, src, "sum")


@lowering(aten.scatter, empty=True)
@lowering(aten.scatter_reduce.two, when=is_one_scatter, empty=True)
def scatter(
    g: Graph, x: Value, dim: int, index: Value, src: Operand, reduce: str | None = None, **options: object
) -> Value:
    if index.is_empty:
        return x
    x, dim = _as_vector(g, x, dim)
    places = g.with_rank(g.checks.index(index, x, dim), 1)
    like, sizes = index if index.ndim else places, g.sizes(places)
    whole = _corner(g, x, like, dim)
    src = src if isinstance(src, Value) else g.operand(src, x.dtype)
    updates = _corner(g, src, like) if src.ndim else g.broadcast(src.to(x.dtype), sizes)
    part = _scatter(g, whole, dim, places, updates, _MODES[reduce] if reduce else "update")
    if whole is not x:
        part = x.map(ops.slice_update, [0] * x.ndim, g.vector(g.sizes(part)), [1] * x.ndim, part)
    return _with_result_rank(g, part)


def _merge(g: Graph, x: Value, indices: Sequence[Value | None]) -> tuple[Value, int, Value, list[int]]:
    """Make advanced indexing one index along one dimension: (x, that dimension, the index, x's new order)."""
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    flat: Any = None
    for dim in dims:
        safe = g.checks.index(indices[dim], x, dim, wraps=True)  # type: ignore[arg-type]
        flat = safe if flat is None else flat * g.size(x, dim) + safe
    order = list(range(x.ndim))
    if dims != order[dims[0] : dims[-1] + 1]:  # Dimensions that are apart come first in the result.
        order = dims + [dim for dim in order if dim not in dims]
    at, x = order.index(dims[0]), g.permute(x, order)
    if dims[1:]:
        sizes = g.sizes(x)
        x = g.reshape(x, [*sizes[:at], g.product(sizes[at : at + len(dims)]), *sizes[at + len(dims) :]])
    return x, at, flat, order


def _integer_indices(x: Tensor, indices: Sequence[Tensor | None], *rest: object, **options: object) -> str | None:
    return Reason(Kind.DATA_DEPENDENT, "it indexes with a mask") if any(map(is_mask, indices)) else None


def _one_mask_at_most(x: Tensor, indices: Sequence[Tensor | None]) -> str | None:
    return None if len(indices) == 1 and x.ndim and indices[0].ndim else _integer_indices(x, indices)  # type: ignore[union-attr]


@lowering(aten.index.Tensor, when=_one_mask_at_most)
def index_tensor(g: Graph, x: Value, indices: Sequence[Any]) -> Value:
    if is_mask(indices[0]):
        return counts.masked(g, x, indices[0])
    return take(g, *_merge(g, x, indices)[:3])


@decomposition(aten.index.Tensor)
def mask_on_inner_axes(x: Tensor, indices: Sequence[Any]) -> Tensor:
    """`x[:, mask]`, with those axes moved to the front and back again."""
    *skipped, mask = indices
    if not skipped or not is_mask(mask) or any(index is not None for index in skipped):
        return NotImplemented
    axes = range(len(skipped), len(skipped) + mask.ndim)
    return x.movedim(tuple(axes), tuple(range(mask.ndim)))[mask].movedim(0, len(skipped))


@lowering(aten.index_put.default, when=_integer_indices, empty=True)
def index_put(g: Graph, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False) -> Value:
    if values.is_empty or any(index is not None and index.is_empty for index in indices):
        return x
    merged, dim, index, order = _merge(g, x, indices)
    result = _put(g, merged, dim, index, values, "add" if accumulate else "update")
    if result.ndim != x.ndim:
        result = g.reshape(result, [g.size(x, each) for each in order])
    return g.permute(result, inverse(order))


TABLE.sized_by_data.add(aten.index.Tensor)
