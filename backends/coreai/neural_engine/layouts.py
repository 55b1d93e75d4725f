"""Keeps activations channels-first from one convolution to the next.

A result is handed on as a transpose of the tensor that was computed. Views, slices and elementwise operators work on
that tensor and leave the transpose on top, where the next layer cancels it. Core AI drops what nothing reads.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from types import NotImplementedType

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from pomona.backends.coreai import ops  # noqa: F401  Fills the table that this reads.
from pomona.backends.coreai.ir.graph import Graph
from pomona.backends.coreai.ir.values import Value
from pomona.backends.coreai.table import TABLE, aten, for_neural_engine
from pomona.backends.fx.shapes import inverse
from pomona.backends.table import Operator

HIGHEST_RANK = 5


def beneath(x: Value) -> tuple[Value, list[int]]:
    """The tensor that `x` is a permutation of, and that permutation."""
    return x.g.memo.get(("beneath", x.raw), (x, list(range(x.ndim))))


@for_neural_engine(aten.permute.default)
def permute(g: Graph, x: Value, dims: Sequence[int]) -> Value:
    stored, earlier = beneath(x)
    order = [earlier[dim] for dim in dims]
    result = _transposed(g, stored, order)
    if order != sorted(order) and result.raw != stored.raw:
        g.memo["beneath", result.raw] = stored, order
    return result


def _transposed(g: Graph, x: Value, order: list[int]) -> Value:
    moved = [axis for axis in order if x.shape[axis] != 1]
    if x.ndim <= HIGHEST_RANK and (moved != sorted(moved) or x.stored is None):
        return g.permute(x, order)
    result, present = x, sorted(moved)
    for place, axis in enumerate(moved):  # One axis at a time, which takes a rank of 4.
        if (found := present.index(axis)) != place:
            parts = present[:place], present[place:found], [axis], present[found + 1 :]
            result = g.transpose(g.reshape(result, [math.prod(x.shape[n] for n in part) for part in parts]), 1, 2)
            present.insert(place, present.pop(found))
    return g.reshape(result, [x.shape[axis] for axis in order])


def swapped(x: Value) -> Value:
    """With its last two axes exchanged."""
    return permute(x.g, x, [*range(x.ndim - 2), -1, -2])


def reshape(g: Graph, x: Value, shape: Sequence[int]) -> Value:
    """Beneath a transpose, if each run of axes that it splits or joins lies together there."""
    stored, order = beneath(x)
    if x.shape == list(shape) or stored is x:
        return g.reshape(x, shape)
    kept = sorted(order[axis] for axis, size in enumerate(x.shape) if size != 1)
    places: dict[int, float] = {}  # Where each new axis comes among the stored ones.
    for old, new in _runs(x.shape, shape):
        if [order[axis] for axis in old] != kept[kept.index(order[old[0]]) :][: len(old)]:
            return g.reshape(x, shape)
        places |= dict.fromkeys(new, order[old[0]])
    # Axes of size 1 may lie anywhere. They stay first, or else where the old ones were, or else last.
    units = [order[axis] for axis, size in enumerate(x.shape) if size == 1]
    for axis in (axis for axis, size in enumerate(shape) if size == 1):
        places[axis] = units.pop(0) if units else places.get(axis - 1, -1)
    layout = sorted(range(len(shape)), key=lambda axis: (places[axis], axis))
    return permute(g, g.reshape(stored, [shape[axis] for axis in layout]), inverse(layout))


def _runs(before: Sequence[int], after: Sequence[int]) -> list[list[list[int]]]:
    """The shortest runs of axes, without those of size 1, that hold the same elements in both shapes."""
    ends = [list(itertools.accumulate(shape, lambda a, b: a * b)) for shape in (before, after)]
    cuts = sorted({1} | (set(ends[0]) & set(ends[1])))
    return [
        [
            [axis for axis, end in enumerate(own) if low < end <= high and shape[axis] != 1]
            for own, shape in zip(ends, (before, after), strict=True)
        ]
        for low, high in itertools.pairwise(cuts)
    ]


@for_neural_engine(
    aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims
)
def view(g: Graph, x: Value, *how: object) -> Value:
    return reshape(g, x, g.result_shape)


def along(x: Value, dim: int, compute: Callable[[Value, int], Value]) -> Value:
    """What `compute` makes of a tensor and one of its axes. The result has the same rank."""
    stored, order = beneath(x)
    return permute(x.g, compute(stored, order[dim]), order)


def part(x: Value, dim: int, start: int, length: int, step: int = 1) -> Value:
    return along(x, dim, lambda stored, axis: x.g.slice(stored, axis, start, length, step))


@for_neural_engine(aten.slice.Tensor)
def slice_along(
    g: Graph, x: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    first, _, _ = slice(start, end, step).indices(x.shape[dim])
    return part(x, dim, first, g.result_shape[dim], step)


@for_neural_engine(aten.split_with_sizes.default)
def split(g: Graph, x: Value, sizes: Sequence[int], dim: int = 0) -> list[Value | None]:
    starts = itertools.accumulate(sizes, initial=0)
    return [part(x, dim, start, size) if size else None for start, size in zip(starts, sizes, strict=False)]


@for_neural_engine(aten.cat.default)
def cat(g: Graph, tensors: Sequence[Value], dim: int = 0) -> Value:
    order = beneath(tensors[0])[1]
    parts = [permute(g, each, inverse(order)).to(g.dtype) for each in tensors]
    return permute(g, g.concat(parts, order[dim]), order)


def elementwise(op: Operator, g: Graph, *args: object, **kwargs: object) -> Value | NotImplementedType:
    shape, tensors = g.result_shape, [x for x in tree_leaves((args, kwargs)) if isinstance(x, Value)]
    orders = [order for x in tensors if x.shape == shape and (order := beneath(x)[1]) != sorted(order)]
    if not orders:
        return NotImplemented

    def stored(x: Value) -> Value:
        if not x.ndim:
            return x
        lifted = reshape(g, x, [1] * (len(shape) - x.ndim) + x.shape)
        lifted.stored = x.stored
        return permute(g, lifted, inverse(orders[0]))

    args, kwargs = tree_map_only(Value, stored, (args, kwargs))
    return permute(g, TABLE.lowerings[op].emit(g, *args, **kwargs).to(g.dtype), orders[0])


for _op in TABLE.lowerings:
    if torch.Tag.pointwise in getattr(_op, "tags", ()) or _op in (aten._to_copy.default, aten.hardswish.default):
        for_neural_engine(_op)(partial(elementwise, _op))
