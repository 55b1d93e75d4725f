"""Prefix scans, in a logarithmic number of elementwise steps."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from pomona.backends.decompositions.registry import along, aten, decomposition, widened

Combine = Callable[[Tensor, Tensor], Tensor]


def prefix_scan(combine: Combine, x: Tensor, dim: int, segments: Tensor | None = None) -> Tensor:
    """Hillis and Steele's inclusive scan. It starts anew wherever `segments`, which is sorted along `dim`, changes."""
    if not x.dim():
        return x.clone()
    places, stride = torch.arange(x.shape[dim], dtype=torch.int32), 1
    while stride < 2**31 and not statically_known_true(stride >= x.shape[dim]):
        earlier, has_earlier = (places - stride).clamp(min=0), along(places >= stride, dim % x.dim() - x.dim())
        if segments is not None:
            has_earlier = has_earlier & (segments.index_select(dim, earlier) == segments)
        x, stride = torch.where(has_earlier, combine(x.index_select(dim, earlier), x), x), stride * 2
    return x.clone()


@decomposition(aten.logcumsumexp.default)
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    return NotImplemented if x.is_complex() else prefix_scan(torch.logaddexp, widened(x), dim).to(x.dtype)
