"""Views, slices, joins and padding."""

from collections.abc import Sequence
from typing import Any

import torch

from pomona.backends.coreai.ir import counts
from pomona.backends.coreai.ir.bindings import ops, unsigned
from pomona.backends.coreai.ir.graph import Graph
from pomona.backends.coreai.ir.values import Operand, Size, Value, larger, smaller
from pomona.backends.coreai.ops.indexing import take
from pomona.backends.coreai.resolvers import resolve
from pomona.backends.coreai.table import aten, is_static, lowering
from pomona.backends.fx.nodes import operand, val
from pomona.backends.fx.sizes import to_sympy
from pomona.backends.reasons import Kind, Reason


@lowering(aten.alias.default, aten.clone.default, aten.detach.default, aten.lift_fresh_copy.default)
@lowering(aten._to_copy.default)
def identity(g: Graph, x: Value, **options: object) -> Value:
    return x  # The emitter gives every result its dtype.


@lowering(aten.copy.default)
def copy(g: Graph, target: Value, source: Operand, non_blocking: bool = False) -> Value:
    source = g.operand(source, g.dtype)
    return g.broadcast(g.squeeze(source, *range(source.ndim - target.ndim)), g.sizes(target))


@lowering(aten.view.default, aten._unsafe_view.default)
def view(g: Graph, x: Value, size: Sequence[Size]) -> Value:
    if None in x.shape and [each for each in g.result_shape if each != 1] == x.sizes:
        # Core AI would move the reshapes of a row and of a column past an operation on both, as if they were alike.
        return g.unsqueeze(x, *(dim for dim, each in enumerate(g.result_shape) if each == 1))
    sizes = [known if isinstance(known, int) else given for known, given in zip(g.result_shape, size, strict=True)]
    for dim, each in enumerate(sizes):
        if isinstance(each, int) and each == -1:
            sizes[dim] = g.product(g.sizes(x)) // g.product(sizes[:dim] + sizes[dim + 1 :])
    return g.reshape(x, sizes)


@lowering(aten.squeeze.dim, aten.squeeze.dims)
def squeeze(g: Graph, x: Value, dim: int | Sequence[int]) -> Value:
    # A dynamic dimension stays, even in a variant that makes it 1: export has already fixed the rank.
    dims, exported = [dim] if isinstance(dim, int) else dim, val(operand(g.node)).shape
    return g.squeeze(x, *(each for each in dims if x.ndim and to_sympy(exported[each]) == 1))


lowering(aten.unsqueeze.default)(Graph.unsqueeze)
lowering(aten.permute.default)(Graph.permute)


@lowering(aten.expand.default)
def expand(g: Graph, x: Value, size: Sequence[Size], implicit: bool = False) -> Value:
    x = g.with_rank(x, len(size))
    return g.broadcast(x, [g.size(x, d) if isinstance(n, int) and n == -1 else n for d, n in enumerate(size)])


@lowering(aten.flip.default)
def flip(g: Graph, x: Value, dims: Sequence[int]) -> Value:
    return resolve(g, aten.flip.default, x, [dim % x.ndim for dim in dims]) if x.ndim and dims else x


def _position(g: Graph, index: Size | None, size: Size, default: Size) -> Size:
    """Where a slice's bound falls, by Python's rules."""
    if index is None:
        return default
    if isinstance(index, Value):
        index = g.where(index < 0, index + size, index)
    elif index == 0:
        return 0
    else:
        index = min(index, 2**31 - 1) if index > 0 else size + max(index, -(2**31) + 1)
    return smaller(larger(index, 0), size)


def _window(
    g: Graph, x: Value, dim: int, start: Size | None, end: Size | None, step: Size, length: Size | None
) -> tuple[Size, Size]:
    size = g.size(x, dim)
    start = _position(g, start, size, 0)
    if length is None:
        return start, (_position(g, end, size, size) - start + (step - 1)) // step
    # A start that comes from data may be wrong. The model's own assertion reports that, so it only has to be safe.
    return smaller(start, size - 1 - (length - 1) * step) if isinstance(start, Value) else start, length


@lowering(aten.slice.Tensor)
def slice_along(
    g: Graph, x: Value, dim: int = 0, start: Size | None = None, end: Size | None = None, step: Size = 1
) -> Value:
    length = g.result_shape[dim]
    return g.slice(x, dim, *_window(g, x, dim, start, end, step, length if isinstance(length, int) else None), step)


@lowering(aten.slice_scatter.default, empty=True)
def slice_scatter(
    g: Graph, x: Value, src: Value, dim: int = 0, start: Size | None = None, end: Size | None = None, step: Size = 1
) -> Value:
    if src.is_empty:
        return x
    start, length = _window(g, x, dim, start, end, step, g.size(src, dim))
    return x.map(ops.slice_update, *g.window(x, dim, start, start + (length - 1) * step + 1, step), src.to(x.dtype))


@lowering(aten.select.int)
def select(g: Graph, x: Value, dim: int, index: Size) -> Value:
    if isinstance(index, Value):
        index = g.checks.index(index, x, dim, wraps=True)
    else:
        g.checks.require_elements(x.sizes[dim] - max(index, -index - 1), "An index of the model is out of range.")
        index = g.size(x, dim) + index if index < 0 else index
    return g.squeeze(g.slice(x, dim, index, 1), dim)


@lowering(aten.split_with_sizes.default)
def split_with_sizes(g: Graph, x: Value, split_sizes: Sequence[Size], dim: int = 0) -> list[Value | None]:
    lengths = [length for length in split_sizes if isinstance(length, int) and length]
    if 1 < len(lengths) == len(split_sizes) and None not in x.shape and x.stored is None:
        # The CPU runtime does this many times faster than slices. Core AI makes slices of a dynamic one anyway.
        return [g.wrap(part, x.dtype) for part in ops.split(x.ir, unsigned(lengths), dim % x.ndim)]
    parts: list[Value | None] = []
    start: Size = 0
    for length in split_sizes:
        parts.append(None if isinstance(length, int) and not length else g.slice(x, dim, start, length))
        start = start + length
    return parts


@lowering(aten.cat.default, empty=True)
def cat(g: Graph, tensors: Sequence[Value], dim: int = 0) -> Value:
    parts = [each for each in tensors if not each.is_empty]
    whole = g.concat([each.to(g.dtype) for each in parts], dim)
    if not any(counts.is_counted(each, dim) for each in parts):
        return whole
    return take(g, whole, dim % whole.ndim, counts.joined(g, whole, parts, dim))


def _pairs(pad: Sequence[Any]) -> list[tuple[Any, Any]]:
    """PyTorch lists the last dimension first."""
    return list(zip(pad[::2], pad[1::2], strict=True))[::-1]


def _keeps_some(x: torch.Tensor, pad: Sequence[Any], value: float = 0) -> str | None:
    if not is_static(value):
        return Reason(Kind.DYNAMIC, "its fill value is dynamic")
    for size, pair in zip(x.shape[::-1], _pairs(pad)[::-1], strict=False):
        if is_static(size, pair) and size + sum(min(each, 0) for each in pair) <= 0:
            return "it crops all of its input away"
    return None


@lowering(aten.constant_pad_nd.default, when=_keeps_some)
def constant_pad_nd(g: Graph, x: Value, pad: Sequence[Size], value: float = 0) -> Value:
    pairs = _pairs(pad)
    for dim, (before, after) in enumerate(pairs, x.ndim - len(pairs)):
        if not all(isinstance(each, int) and each >= 0 for each in (before, after)):
            x = g.slice(x, dim, larger(-before, 0), g.size(x, dim) + smaller(before, 0) + smaller(after, 0))
    return g.pad(x, [(larger(before, 0), larger(after, 0)) for before, after in pairs], value)


def _only_grows(x: torch.Tensor, padding: Sequence[int]) -> str | None:
    return None if is_static(padding) and min(padding) >= 0 else "its padding is negative or dynamic"


for _mode in ("reflection", "replication"):
    for _op in (getattr(aten, f"{_mode}_pad{rank}d").default for rank in (1, 2, 3)):
        lowering(_op, when=_only_grows)(lambda g, x, padding, op=_op: resolve(g, op, x, padding))


def _static_image(x: torch.Tensor, upscale_factor: int) -> str | None:
    return None if x.ndim == 4 and is_static(list(x.shape[1:])) else "the composite takes static images of rank 4"


@lowering(aten.pixel_shuffle.default, when=_static_image)
def pixel_shuffle(g: Graph, x: Value, upscale_factor: int) -> Value:
    return resolve(g, aten.pixel_shuffle.default, x, upscale_factor)
