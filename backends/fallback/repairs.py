"""Rewrites for what ExecuTorch's own kernels or its verifier would get wrong."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

aten = torch.ops.aten


def _operands(*pair: Any) -> list[Tensor]:
    dtype = torch.result_type(*pair)
    return [each.to(dtype) if isinstance(each, Tensor) else torch.full((), each, dtype=dtype) for each in pair]


def remainder(x: Tensor, divisor: Any) -> Tensor:
    x, divisor = _operands(x, divisor)
    if not x.dtype.is_floating_point:
        return x - x // divisor * divisor
    rest = torch.fmod(x, divisor)
    return torch.where((rest != 0) & ((rest < 0) != (divisor < 0)), rest + divisor, rest)


def truncated_quotient(x: Tensor, divisor: Any, *, rounding_mode: str = "trunc") -> Tensor:
    x, divisor = _operands(x, divisor)
    floor = x // divisor
    return torch.where((floor < 0) & (floor * divisor != x), floor + 1, floor)


def fmod(x: Tensor, divisor: Any) -> Tensor:
    x, divisor = _operands(x, divisor)
    return x - truncated_quotient(x, divisor) * divisor


def power(x: Any, exponent: Any) -> Tensor:
    """Of integers, by squaring, so that it wraps around as eager's does."""
    x, exponent = _operands(x, exponent)
    result, square, rest = torch.ones_like(x), x, exponent
    for _ in range(torch.iinfo(x.dtype).max.bit_length()):
        result, square, rest = torch.where(rest & 1 != 0, result * square, result), square * square, rest // 2
    return torch.where((exponent < 0) & (x.abs() != 1), 0, result)


def power_by_number(x: Tensor, exponent: int) -> Tensor:
    x = x.to(torch.result_type(x, exponent))
    if exponent < 2:
        return x.clone() if exponent else torch.ones_like(x)
    half = power_by_number(x * x, exponent // 2)
    return half * x if exponent % 2 else half


def empty_product(x: Tensor, y: Tensor) -> Tensor:
    return x.new_zeros(*x.shape[:-1], y.shape[-1])


def bias_alone(bias: Tensor, x: Tensor, y: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return empty_product(x, y) + (bias * beta if beta else 0)


def with_int64_index(op: Any, x: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return op(x, dim, index.long(), *args, **kwargs)


def magnitude(x: Tensor) -> Tensor:
    parts = torch.view_as_real(x).abs()
    largest = parts.amax(-1)  # Dividing by it keeps the squares in range.
    length = largest * (parts / largest[..., None]).square().sum(-1).sqrt()
    return torch.where((largest == 0) | largest.isinf(), largest, length)


def exact_sum(x: Tensor, dim: Sequence[int], keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    """With a second axis to sum over, the kernel leaves its fast path."""
    total = x[..., None].sum(sorted({dim[0] % max(x.dim(), 1), x.dim()}), keepdim, dtype=dtype)
    return total[..., 0] if keepdim else total


def sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> tuple[Tensor, Tensor]:
    """Only topk has a kernel, and it is not stable. A second one orders each run of equal values by position."""
    rows = torch.atleast_1d(x).movedim(dim, -1)
    count = rows.shape[-1]
    values, order = (rows.to(torch.uint8) if x.dtype == torch.bool else rows).topk(count, largest=descending)
    before = torch.cat([values[..., :1], values[..., :-1]], -1)
    runs = ((values != before) & ~(values.isnan() & before.isnan())).cumsum(-1)
    order = order.gather(-1, (runs * count + order).topk(count, largest=False).indices)
    return rows.gather(-1, order).movedim(-1, dim).reshape(x.shape), order.movedim(-1, dim).reshape(x.shape)


def cumsum_of_one(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    return x[None].cumsum(0, dtype=dtype)[0]


def shift(x: Any, count: Any, *, left: bool) -> Tensor:
    """By each bit of the count in turn, so that every factor fits the dtype."""
    x, count = _operands(x, count)
    width = torch.iinfo(x.dtype).bits
    beyond = torch.zeros_like(x) if left else -(x < 0).to(x.dtype)
    for places in (1 << bit for bit in range(width.bit_length() - 1)):
        x = torch.where(count & places != 0, x * 2**places if left else x // 2**places, x)
    return torch.where((count < 0) | (count >= width), beyond, x)


def _split(x: Tensor, sizes: Sequence[Any], dim: int = 0) -> Any:
    """ExecuTorch's verifier takes the len() of a split's first part, which would freeze a dynamic size."""
    if all(isinstance(size, int) for size in (x.shape[0], *sizes)):
        return NotImplemented
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [aten.slice(x, dim, start, stop) for start, stop in ends]


def _slice(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Any:
    """ExecuTorch can retrace a slice only if it knows where the bounds lie. Those from the data may lie anywhere."""
    size = x.shape[dim]
    start, end = 0 if start is None else start, size if end is None else end
    if not has_free_unbacked_symbols((start, end)):
        return NotImplemented
    if all(statically_known_true(low <= high) for low, high in itertools.pairwise((0, start, end, size))):
        return NotImplemented
    bounds = (torch.scalar_tensor(bound, dtype=torch.int64) for bound in (start, end))
    first, last = (torch.where(bound < 0, bound + size, bound).clamp(0, size) for bound in bounds)
    count = ((last - first + (step - 1)) // step).clamp(min=0).item()
    torch._check(count >= 0)
    torch._check(count <= size)
    return x.index_select(dim, torch.arange(count) * step + first)


def _where(test: Tensor, x: Tensor, y: Tensor) -> Any:
    """The verifier rejects some pairs of dtypes that eager promotes."""
    dtype = torch.result_type(x, y)
    return NotImplemented if x.dtype == y.dtype else torch.where(test, x.to(dtype), y.to(dtype))


def nonzero(x: Tensor) -> Tensor:
    """Its result is traced as transposed, which the portable kernels can neither write nor read."""
    places = [torch.arange(size)[(..., *[None] * (x.dim() - 1 - axis))] for axis, size in enumerate(x.shape)]
    return torch.stack([each.expand(x.shape) for each in places], -1)[x != 0]


def sign(x: Tensor) -> Tensor:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def unsigned_hardtanh(x: Tensor, low: Any = -1, high: Any = 1) -> Tensor:
    return x.clamp(0, int(high))


# For any node. faults.py says where the others apply.
ALWAYS: dict[Any, Callable[..., Any]] = {
    aten.split_with_sizes.default: _split,
    aten.slice.Tensor: _slice,
    aten.where.self: _where,
    aten.nonzero.default: lambda x: nonzero(x) if x.dim() > 1 else NotImplemented,
}
