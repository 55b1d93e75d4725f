"""Operators that make, copy, reshape, slice and join tensors."""

import itertools
import math
from collections.abc import Sequence

import sympy
import torch

from pomona.backends.decompositions.draws import in_float32
from pomona.backends.fx.sizes import to_sympy
from pomona.backends.mlx.ir.dtypes import common_type
from pomona.backends.mlx.ir.graph import Graph, floor_div, larger, numel, replaced, smaller
from pomona.backends.mlx.ir.values import Number, Size, Value
from pomona.backends.mlx.table import aten, lowering

_TO_THE_END = 2**62


@lowering(aten.alias, aten.clone, aten.detach, aten.lift_fresh_copy, aten._to_copy)
def copy_of(g: Graph, x: Value, *, dtype: torch.dtype | None = None, **placement: object) -> Value:
    dtype = dtype or x.dtype
    if x.dtype.is_floating_point and not dtype.is_floating_point and dtype != torch.bool and dtype.itemsize < 4:
        x = g.cast(x, torch.int32)  # Eager wraps around, where a direct cast may saturate.
    return g.cast(x, dtype)


@lowering(aten.copy.default)
def copy(g: Graph, x: Value, src: Value, non_blocking: bool = False) -> Value:
    source = g.reshape(src, src.shape[max(src.ndim - x.ndim, 0) :])
    return g.broadcast(copy_of(g, source, dtype=x.dtype), x.shape)


@lowering(aten.full.default)
def full(
    g: Graph, size: Sequence[Size], fill: Number, *, dtype: torch.dtype | None = None, **placement: object
) -> Value:
    return g.full(size, fill, dtype or common_type(fill))


@lowering(aten.full_like.default)
def full_like(g: Graph, x: Value, fill: Number, *, dtype: torch.dtype | None = None, **placement: object) -> Value:
    return g.full(x.shape, fill, dtype or x.dtype)


@lowering(aten.scalar_tensor.default)
def scalar_tensor(g: Graph, number: Number, *, dtype: torch.dtype | None = None, **placement: object) -> Value:
    return g.scalar(number, dtype or torch.float32)


@lowering(aten.empty.memory_format, aten.empty_strided.default)
def empty(
    g: Graph, size: Sequence[Size], *stride: object, dtype: torch.dtype | None = None, **placement: object
) -> Value:
    return g.full(size, 0, dtype or torch.float32)


@lowering(aten.rand.default, when=in_float32)
def rand(g: Graph, size: Sequence[Size], **options: object) -> Value:
    bits = g.value(torch.uint32, size)
    g.statement("random_bits", list(size)).results.append(bits)  # Not `emit`, which would make equal draws one.
    return g.cast(g.right_shift(bits, 8), torch.float32) * 2.0**-24


@lowering(aten.arange.start_step)
def arange(
    g: Graph, start: Number, end: Number, step: Number = 1, *, dtype: torch.dtype | None = None, **placement: object
) -> Value:
    dtype = dtype or common_type(start, end, step)
    span = end - start
    if common_type(start, end, step).is_floating_point:
        count = math.ceil(span / step) if isinstance(span / step, float) else sympy.ceiling(span / step)
    else:
        count = span if step == 1 else -floor_div(-span, step)
    # Eager computes start + i * step in the widest type. For float32 that needs the CPU, so only where it matters.
    is_real = dtype.is_floating_point and common_type(start, step).is_floating_point
    values = g.arange(larger(to_sympy(count), 0), torch.float64 if is_real else torch.int64)
    values = values if step == 1 else values * step
    return values if start == 0 else values + start


@lowering(aten.view.default, aten._unsafe_view.default)
def view(g: Graph, x: Value, size: Sequence[Size]) -> Value:
    others = numel([each for each in size if each != -1])
    return g.reshape(x, [floor_div(numel(x.shape), others) if each == -1 else each for each in size])


@lowering(aten.view.dtype)
def reinterpret(g: Graph, x: Value, dtype: torch.dtype) -> Value:
    flat = g.with_rank(x, 1)
    shape = (*flat.shape[:-1], floor_div(flat.shape[-1] * x.dtype.itemsize, dtype.itemsize))
    return g.reshape(g.emit("view", flat, dtype, dtype=dtype, shape=shape), shape[: x.ndim])


@lowering(aten.unsqueeze.default)
def unsqueeze(g: Graph, x: Value, dim: int) -> Value:
    dim %= x.ndim + 1
    return g.reshape(x, (*x.shape[:dim], 1, *x.shape[dim:]))


@lowering(aten.squeeze.dims)
def squeeze(g: Graph, x: Value, dims: Sequence[int]) -> Value:
    return g.reshape(x, [n for axis, n in enumerate(x.shape) if n != 1 or not {axis, axis - x.ndim} & set(dims)])


@lowering(aten.permute.default)
def permute(g: Graph, x: Value, dims: Sequence[int]) -> Value:
    return g.transpose(x, [dim % x.ndim for dim in dims])


@lowering(aten.expand.default)
def expand(g: Graph, x: Value, size: Sequence[Size], *, implicit: bool = False) -> Value:
    return g.broadcast(x, [x.shape[axis] if n == -1 else n for axis, n in enumerate(size, -len(size))])


@lowering(aten.flip.default)
def flip(g: Graph, x: Value, dims: Sequence[int]) -> Value:
    for dim in dims if x.ndim else ():
        x = g.flip(x, dim % x.ndim)
    return x


def from_start(index: Size, size: Size) -> Size:
    """An index that may count from the end."""
    return to_sympy(sympy.Piecewise((index + size, index < 0), (index, True)))


def _bounds(size: Size, start: Size | None, end: Size | None) -> tuple[Size, Size]:
    """A slice's ends as Python takes them: from the end if negative, and kept within the size."""

    def clamped(index: Size) -> Size:
        if isinstance(index, int) and index >= 0:
            return size if index >= _TO_THE_END else smaller(index, size)
        return smaller(larger(from_start(index, size), 0), size)

    first = 0 if start in (None, 0) else clamped(start)
    return first, size if end is None or clamped(end) == size else larger(clamped(end), first)


@lowering(aten.slice.Tensor)
def slice_of(
    g: Graph, x: Value, dim: int = 0, start: Size | None = None, end: Size | None = None, step: Size = 1
) -> Value:
    return g.slice(x, dim % x.ndim, *_bounds(x.shape[dim], start, end), step)


@lowering(aten.slice_scatter.default)
def slice_scatter(
    g: Graph, x: Value, src: Value, dim: int = 0, start: Size | None = None, end: Size | None = None, step: Size = 1
) -> Value:
    return g.slice_update(x, src, dim % x.ndim, *_bounds(x.shape[dim], start, end), step)


def _position(g: Graph, index: Size, size: Size) -> Size:
    g.require(sympy.Ge(index, -size) & sympy.Lt(index, size), "select: the index {} is out of range.", index)
    return from_start(index, size)


@lowering(aten.select.int)
def select(g: Graph, x: Value, dim: int, index: Size) -> Value:
    dim, index = dim % x.ndim, _position(g, index, x.shape[dim])
    return g.reshape(g.slice(x, dim, index, index + 1), (*x.shape[:dim], *x.shape[dim + 1 :]))


@lowering(aten.select_scatter.default)
def select_scatter(g: Graph, x: Value, src: Value, dim: int, index: Size) -> Value:
    dim, index = dim % x.ndim, _position(g, index, x.shape[dim])
    return g.slice_update(x, g.reshape(src, replaced(x.shape, dim, 1)), dim, index, index + 1)


@lowering(aten.split_with_sizes.default)
def split(g: Graph, x: Value, sizes: Sequence[Size], dim: int = 0) -> list[Value]:
    ends = list(itertools.accumulate(sizes, initial=0))
    return [g.slice(x, dim % x.ndim, start, stop) for start, stop in itertools.pairwise(ends)]


@lowering(aten.cat.default)
def cat(g: Graph, tensors: Sequence[Value], dim: int = 0) -> Value:
    parts = [x for x in tensors if x.shape != (0,)] or tensors[:1]  # Eager lets these join any shape.
    return g.concatenate([g.cast(x, common_type(*tensors)) for x in parts], dim % parts[0].ndim)


@lowering(aten.constant_pad_nd.default)
def constant_pad(g: Graph, x: Value, pad: Sequence[Size], value: Number = 0) -> Value:
    amounts = [*pad, *[0] * (2 * x.ndim - len(pad))]
    low, high = amounts[-2::-2], amounts[::-2]
    x = g.pad(x, [larger(n, 0) for n in low], [larger(n, 0) for n in high], value)
    for axis in range(x.ndim):  # A negative amount crops.
        x = g.slice(x, axis, larger(-low[axis], 0), x.shape[axis] - larger(-high[axis], 0))
    return x
