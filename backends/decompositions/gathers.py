"""Operators that only move elements, as gathers, scatters and views."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from pomona.backends.decompositions.registry import Number, along, aten, decomposition, fail_unless, widened


def _edge_padded(x: Tensor, padding: Sequence[int], *, reflect: bool) -> Tensor:
    for axis, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True), 1):
        last = x.shape[-axis] - 1
        places = torch.arange(-before, last + 1 + after)
        x = x.index_select(-axis, (last - (last - places.abs()).abs() if reflect else places).clamp(0, last))
    return x


for _rank in (1, 2, 3):
    decomposition(getattr(aten, f"reflection_pad{_rank}d").default)(functools.partial(_edge_padded, reflect=True))
    decomposition(getattr(aten, f"replication_pad{_rank}d").default)(functools.partial(_edge_padded, reflect=False))


@decomposition(aten.empty_like.default)
def empty_like(x: Tensor, *, dtype: torch.dtype | None = None, **placement: object) -> Tensor:
    """ExecuTorch leaves this one to an edge pass, which a claimed node never meets."""
    return torch.empty(x.shape, dtype=dtype or x.dtype)


@decomposition(aten.repeat.default)
def repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    x = x[(None,) * (len(repeats) - x.dim())].clone()
    for axis, count in enumerate(repeats):  # One axis at a time keeps the rank low.
        if not (isinstance(count, int) and count == 1):
            before, (size, *after) = x.shape[:axis], x.shape[axis:]
            x = x.unsqueeze(axis).expand(*before, count, size, *after).reshape(*before, count * size, *after)
    return x


@decomposition(aten.diagonal.default, aten.diagonal_copy.default)
def diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    x = x.movedim((dim1, dim2), (-2, -1))
    row, column = max(-offset, 0), max(offset, 0)
    places = torch.arange(torch.sym_max(torch.sym_min(x.shape[-2] - row, x.shape[-1] - column), 0))
    return x[..., places + row, places + column]


@decomposition(aten.diagonal_scatter.default)
def diagonal_scatter(x: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    places = torch.arange(src.shape[-1])
    indices = [*[None] * (x.dim() - 2), places + max(-offset, 0), places + max(offset, 0)]
    return aten.index_put(x.movedim((dim1, dim2), (-2, -1)), indices, src).movedim((-2, -1), (dim1, dim2))


@decomposition(aten.unfold.default, aten.unfold_copy.default)
def unfold(x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    if not x.dim():
        return x[None][:size].clone()
    dimension %= x.dim()
    places = torch.arange((x.shape[dimension] - size) // step + 1)[:, None] * step + torch.arange(size)
    return aten.index(x, [*[None] * dimension, places]).movedim(dimension + 1, -1)


def _strided_places(size: Sequence[int], stride: Sequence[int], offset: int | None) -> Tensor:
    places = torch.scalar_tensor(offset or 0, dtype=torch.int64)
    for count, step in zip(size, stride, strict=True):
        places = places[..., None] + torch.arange(count) * step
    return places


@decomposition(aten.as_strided.default, aten.as_strided_copy.default)
def as_strided(x: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None) -> Tensor:
    """`x` has to fill its storage. partition/prepare.py has replaced a view by its base."""
    memory = x.permute(x.dim_order()).flatten()
    return memory.index_select(0, _strided_places(size, stride, storage_offset).flatten()).view(size)


@decomposition(aten.as_strided_scatter.default)
def as_strided_scatter(
    x: Tensor, src: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    if not x.is_contiguous() or x.storage_offset():
        return NotImplemented
    places = _strided_places(size, stride, storage_offset).flatten()
    return x.flatten().index_put((places,), src.flatten()).view(x.shape)


@decomposition(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(x: Tensor, dim: int, index: Tensor, value: Tensor | Number) -> Tensor:
    """Not through index_copy, as torch does it, because that takes no negative index."""
    rows, fill = torch.atleast_1d(x), value.to(x.dtype) if isinstance(value, Tensor) else x.new_full((), value)
    return aten.index_put(rows, [*[None] * (dim % rows.dim()), torch.atleast_1d(index)], fill).view(x.shape)


@decomposition(aten.repeat_interleave.Tensor)
def repeat_interleave(repeats: Tensor, *, output_size: Any = None) -> Tensor:
    """The index of each element, as often as it is repeated."""
    fail_unless(repeats >= 0, "repeats can not be negative")
    if output_size is None:
        output_size = repeats.sum().item()
        torch._check(output_size >= 0)
    else:
        aten._assert_async.msg(repeats.sum() == output_size, "output_size is not the sum of the repeats")
    return searchsorted(repeats.cumsum(0), torch.arange(output_size), right=True).to(repeats.dtype)


@decomposition(aten.take.default)
def take(x: Tensor, index: Tensor) -> Tensor:
    return aten.index(x.flatten(), [index])


def is_mask(index: Any) -> bool:
    """Of a tensor, a backend's Value or None."""
    return index is not None and index.dtype in (torch.bool, torch.uint8)


@decomposition(aten.index_put.default)
def put_under_mask(x: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False) -> Tensor:
    """`x[mask] = values` without a size that depends on the mask, where every selected place gets the same values."""
    *skipped, mask = indices
    if not is_mask(mask) or any(index is not None for index in skipped):
        return NotImplemented
    rest = x.ndim - len(skipped) - mask.ndim
    if any(not isinstance(size, int) or size != 1 for size in values.shape[: max(values.ndim - rest, 0)]):
        return NotImplemented
    values = values.reshape(values.shape[max(values.ndim - rest, 0) :]).to(x.dtype)
    return torch.where(mask.bool()[(..., *[None] * rest)], x + values if accumulate else values, x)


@decomposition(aten.nonzero.default)
def nonzero(x: Tensor) -> Tensor:
    """Its result is traced as transposed, which the portable kernels can neither write nor read."""
    if not x.dim():
        return NotImplemented
    places = [torch.arange(size)[(..., *[None] * (x.dim() - 1 - axis))] for axis, size in enumerate(x.shape)]
    return torch.stack([each.expand(x.shape) for each in places], -1)[x != 0]


def is_one_scatter(*operands: object, include_self: bool = True) -> str | None:
    """The condition under which a backend lowers `scatter_reduce`."""
    return None if include_self and operands[4] != "mean" else "it takes several scatters"


@decomposition(aten.scatter_reduce.two)
def scatter_reduce(x: Tensor, dim: int, index: Tensor, src: Tensor, how: str, *, include_self: bool = True) -> Tensor:
    if not include_self:  # Start each place that is hit from a value that changes nothing.
        x = x.scatter(dim, index, src) if how in ("amax", "amin") else x.scatter(dim, index, int(how == "prod"))
    if how not in ("sum", "mean"):
        return NotImplemented if include_self else x.scatter_reduce(dim, index, src, how)
    total = x.scatter_add(dim, index, src)
    if how == "sum":
        return total
    counts = torch.full_like(x, int(include_self), dtype=torch.float32)  # Sums of integers cost Core AI a check.
    counts = counts.scatter_add(dim, index, counts.new_ones(index.shape)).clamp(min=1)
    return (total / counts if x.is_floating_point() else total // counts.int()).to(x.dtype)


@decomposition(aten.index_reduce.default)
def index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, *, include_self: bool = True) -> Tensor:
    rows, source = torch.atleast_1d(x, source)
    dim %= rows.dim()
    places = along(index.long().reshape(-1), dim - rows.dim()).expand(source.shape)
    return rows.scatter_reduce(dim, places, source, how, include_self=include_self).view(x.shape)


@decomposition(aten.masked_scatter.default)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    # A source that is too short shows as an index out of range. The element in front serves the unmasked places.
    places = mask.flatten().cumsum(0, dtype=torch.int32) * mask.flatten()
    picked = torch.cat([source.new_zeros(1), source.flatten()]).index_select(0, places)
    return torch.where(mask, picked.view(x.shape), x)


def _runs(flat: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of the runs of equal elements: their values, the run that each element is in, and their lengths."""
    places = torch.arange(flat.shape[0], dtype=torch.int32)
    is_first = (places == 0) | (flat != flat[(places - 1).clamp(min=0)])
    runs = (is_first.cumsum(0, dtype=torch.int32) - 1).long()
    lengths = torch.zeros_like(places).index_add(0, runs, torch.ones_like(places))
    starts = places[is_first]
    return flat[starts], runs, lengths[runs[starts]].long()


def _as_asked(x: Tensor, results: Sequence[Tensor], return_inverse: bool, return_counts: bool) -> tuple[Tensor, ...]:
    (values, inverse, counts), nothing = results, x.new_empty(0, dtype=torch.int64)
    return values, inverse.view(x.shape) if return_inverse else nothing, counts if return_counts else nothing


@decomposition(aten.unique_consecutive.default)
def unique_consecutive(
    x: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> tuple[Tensor, ...]:
    return _as_asked(x, _runs(x.reshape(-1)), return_inverse, return_counts) if dim is None else NotImplemented


@decomposition(aten._unique2.default)
def unique(
    x: Tensor, is_sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> tuple[Tensor, ...]:
    """Eager sorts on the CPU whether or not it is asked to."""
    ordered, order = x.reshape(-1).sort(stable=True)
    values, runs, counts = _runs(ordered)
    return _as_asked(x, (values, runs.scatter(0, order, runs), counts), return_inverse, return_counts)


@decomposition(aten.masked_select.default)
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    # Export bounds this operator's size by 2 at the least, and the expansion may not have a tighter bound.
    x, mask = (
        torch.cat([each.flatten(), each.new_zeros(1)]) if guard_or_false(x.numel() < 2) else each for each in (x, mask)
    )
    return x.flatten()[mask.flatten()]


@decomposition(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    sequence: Tensor,
    x: Tensor | Number,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: object = None,
) -> Tensor:
    """Counts what lies before each value, which needs no sorter. NaN sorts last."""
    edges = sequence if sequence.dim() == 1 else sequence[..., None, :]
    values = x[..., None] if isinstance(x, Tensor) else x
    after = edges > values if right or side == "right" else edges >= values
    return (~after).sum(-1, dtype=torch.int32).to(torch.int32 if out_int32 else torch.int64)


@decomposition(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(x: Tensor | Number, boundaries: Tensor, **options: Any) -> Tensor:
    return searchsorted(boundaries, x, **options)


@decomposition(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Tensor, ...]:
    """Only the first result is real. The others serve the backward pass."""
    count, places = offsets.shape[0] - int(include_last_offset), torch.arange(indices.shape[0])
    bags = searchsorted(offsets[:count], places, right=True) - 1
    rows = widened(weight.index_select(0, indices))
    rows = rows if per_sample_weights is None else rows * per_sample_weights[:, None]
    used = (indices != padding_idx)[:, None]
    sizes = rows.new_zeros(count, 1).index_put((bags,), used.to(rows.dtype), accumulate=True)
    result = rows.new_zeros(count, weight.shape[1])
    if include_last_offset and mode != 2 and padding_idx < 0 and weight.dtype != torch.float64:
        used = used & (places < offsets[-1:])[:, None]  # Only eager's fast path stops at the last offset.
    if mode == 2:
        result = (result - math.inf).scatter_reduce(
            0, bags[:, None].expand_as(rows), rows.where(used, -math.inf), "amax"
        )
        result = result.where(sizes > 0, 0)
    else:
        result = result.index_put((bags,), rows.where(used, 0), accumulate=True)
        result = result / sizes.clamp(min=1) if mode == 1 else result
    return result.to(weight.dtype), bags, sizes[:, 0].long(), sizes[:, 0].long()
