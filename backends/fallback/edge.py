"""Calls that ExecuTorch's edge passes get wrong before any partitioner sees them, so that none may stay whole."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from pomona.backends.decompositions.gathers import nonzero
from pomona.backends.fx.nodes import aten
from pomona.backends.fx.shapes import Size
from pomona.backends.private.of_torch import is_contiguous_or_false, untraced
from pomona.backends.table import OperatorTable

EDGE = OperatorTable("The edge dialect")
EDGE.decomposition(aten.nonzero.default)(lambda x: nonzero(x) if x.dim() > 1 else NotImplemented)


@EDGE.decomposition(aten.split_with_sizes.default)
def split(x: Tensor, sizes: Sequence[Size], dim: int = 0) -> list[Tensor]:
    """ExecuTorch's verifier takes the len() of a split's first part, which would freeze a dynamic size."""
    if all(isinstance(size, int) for size in (x.shape[0], *sizes)):
        return NotImplemented
    starts = list(itertools.accumulate(sizes, initial=0))
    if not has_free_unbacked_symbols(sizes):
        return [aten.slice(x, dim, start, stop) for start, stop in itertools.pairwise(starts)]
    for size in sizes:  # ExecuTorch can retrace no slice at such bounds, and plans memory by this limit.
        torch._check(size <= x.shape[dim])
    return [x.index_select(dim, torch.arange(size) + start) for start, size in zip(starts, sizes, strict=False)]


@EDGE.decomposition(aten.slice.Tensor)
def slice_of(x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Tensor:
    """ExecuTorch can retrace a slice only if it knows where the bounds lie. Those from the data may lie anywhere."""
    size = x.shape[dim]
    start, end = 0 if start is None else start, size if end is None else end
    end = size if isinstance(end, int) and end >= 2**62 else end
    if not has_free_unbacked_symbols((start, end, size)):
        return NotImplemented
    if all(statically_known_true(low <= high) for low, high in itertools.pairwise((0, start, end, size))):
        return NotImplemented
    bounds = (torch.scalar_tensor(bound, dtype=torch.int64) for bound in (start, end))
    first, last = (torch.where(bound < 0, bound + size, bound).clamp(0, size) for bound in bounds)
    count = ((last - first + (step - 1)) // step).clamp(min=0).item()
    torch._check(count >= 0)
    torch._check(count <= size)
    if isinstance(end, int) and end >= 0:
        torch._check(count <= end)
    return x.index_select(dim, torch.arange(count) * step + first)


@EDGE.decomposition(aten.view.default)
def view(x: Tensor, size: Sequence[Size]) -> Tensor:
    """The operator before it may have been decomposed into others, whose result has strides that allow no view."""
    if not is_contiguous_or_false(x):
        try:
            with untraced((x, size), {}) as (fakes, _):
                aten.view.default(*fakes)
        except ValueError:
            return x.clone(memory_format=torch.contiguous_format).view(size)
    return NotImplemented


@EDGE.decomposition(aten.where.self)
def where(test: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """The verifier rejects some pairs of dtypes that eager promotes."""
    dtype = torch.result_type(x, y)
    return NotImplemented if x.dtype == y.dtype else torch.where(test, x.to(dtype), y.to(dtype))
