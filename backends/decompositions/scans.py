"""Prefix scans, in a logarithmic number of elementwise steps."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from pomona.backends.decompositions.registry import along, aten, decomposition, widened
from pomona.backends.decompositions.semantics import Binary


def _doubling(places: Tensor) -> Iterator[Tensor]:
    """For each step of Hillis and Steele's scan, where each place looks back to. That is negative before the start."""
    stride = 1
    while stride < 2**31 and not statically_known_true(stride >= places.shape[0]):
        yield places - stride
        stride *= 2


def prefix_scan(combine: Binary[Tensor], x: Tensor, dim: int, segments: Tensor | None = None) -> Tensor:
    """An inclusive scan. It starts anew wherever `segments`, which is sorted along `dim`, changes."""
    if not x.dim():
        return x.clone()
    for back in _doubling(torch.arange(x.shape[dim], dtype=torch.int32)):
        earlier, has_earlier = back.clamp(min=0), along(back >= 0, dim % x.dim() - x.dim())
        if segments is not None:
            has_earlier = has_earlier & (segments.index_select(dim, earlier) == segments)
        x = torch.where(has_earlier, combine(x.index_select(dim, earlier), x), x)
    return x.clone()


@decomposition(aten.logcumsumexp.default)
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    return NotImplemented if x.is_complex() else prefix_scan(torch.logaddexp, widened(x), dim).to(x.dtype)


def _running_extreme(x: Tensor, dim: int, *, wins: Binary[Tensor]) -> tuple[Tensor, Tensor]:
    """The later of equals wins, and a NaN beats all."""
    if not x.dim():
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    places = torch.arange(x.shape[dim], dtype=torch.int32)
    indices = along(places, dim % x.dim() - x.dim()).expand(x.shape)
    for back in _doubling(places):
        earlier, earlier_indices = (each.index_select(dim, back.clamp(min=0)) for each in (x, indices))
        keep = wins(x, earlier) | x.isnan()
        x, indices = torch.where(keep, x, earlier), torch.where(keep, indices, earlier_indices)
    return x.clone(), indices.long()


decomposition(aten.cummax.default)(functools.partial(_running_extreme, wins=torch.ge))
decomposition(aten.cummin.default)(functools.partial(_running_extreme, wins=torch.le))
