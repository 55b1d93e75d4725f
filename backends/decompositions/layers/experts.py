"""Mixtures of experts: the counts that route tokens, and matmuls by group."""

from typing import Any

import torch
from torch import Tensor

from pomona.backends.decompositions.gathers import searchsorted
from pomona.backends.decompositions.registry import Number, aten, decomposition, fail_unless, optional, widened
from pomona.backends.fx.fused_ops import GATHER_MM


@decomposition(aten._grouped_mm.default)
@optional("transformers.grouped_mm_fallback.default")
def grouped_mm(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """`offs` has the end of each group. What lies past the last gives zeros, where eager may leave it unwritten."""
    if bias is not None or out_dtype not in (None, a.dtype):  # Eager has neither.
        return NotImplemented
    if offs is None:
        return a.bmm(b)
    if a.dim() == 3:  # The groups are columns of b.
        return grouped_mm(b.mT, a.mT, offs).mT.contiguous()
    count = offs.shape[0]
    groups = searchsorted(offs, torch.arange(a.shape[0 if b.dim() == 3 else 1]), right=True, out_int32=True)
    if b.dim() == 2:  # They divide the axis that is summed.
        inside = groups == torch.arange(count)[:, None]
        return torch.where(inside[:, None], a, 0).bmm(torch.where(inside[..., None], b, 0))
    rows = GATHER_MM(a[:, None], b, groups.clamp(0, count - 1))[:, 0]
    return torch.where(groups[:, None] < count, rows, 0)


@decomposition(aten.histc.default)
def histc(x: Tensor, bins: int = 100, min: Number = 0, max: Number = 0) -> Tensor:
    values = x.flatten()
    low, high = x.new_full((), min), x.new_full((), max)
    if min == max and x.numel() != 0:
        low, high = values.min(), values.max()
        fail_unless(low.isfinite() & high.isfinite(), "torch.histc: the range of the values is not finite")
    is_point = (low == high).to(x.dtype)
    low, high = low - is_point, high + is_point
    inside = (values >= low) & (values <= high)
    places = widened((values - low) * bins / (high - low)).where(inside, 0).int().clamp(0, bins - 1)
    counts = widened(x.new_zeros(bins))
    return counts.index_add(0, places, inside.to(counts.dtype)).to(x.dtype)


@decomposition(aten.bincount.default)
def bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if x.dtype not in (torch.int32, torch.int64):
        x = x.int()
    size: Any = torch.cat([x + 1, x.new_full((1,), minlength)]).max().item()
    torch._check(size >= minlength)
    if weights is None:  # Metal cannot add into int64.
        return x.new_zeros(size, dtype=torch.int32).scatter_add(0, x, torch.ones_like(x, dtype=torch.int32)).long()
    weights = weights if weights.dtype == torch.float32 else weights.double()
    return weights.new_zeros(size).scatter_add(0, x, weights)
