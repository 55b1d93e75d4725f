"""The calls that ExecuTorch's kernels get wrong or reject, each with its repair. The OpInfo sweep finds them."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from pomona.backends.decompositions import semantics
from pomona.backends.decompositions.arithmetic import is_integral
from pomona.backends.decompositions.registry import Number, aten, promoted, wide
from pomona.backends.decompositions.scans import prefix_scan
from pomona.backends.fallback.table import fault, repair
from pomona.backends.fx.shapes import Size, is_contiguous, upper_bound
from pomona.backends.table import Expansion


def _of(*dtypes: torch.dtype) -> Expansion:
    return lambda x, *args, **kwargs: x.dtype in dtypes


def _counts_in_floats(*bounds: Number, dtype: torch.dtype | None = None, **options: object) -> bool:
    return not (dtype or torch.float32).is_floating_point and any(isinstance(each, float) for each in bounds)


_RESIZES = aten.upsample_bilinear2d.vec, aten._upsample_bilinear2d_aa.default, aten._upsample_bicubic2d_aa.default

# A shared decomposition, or torch's own, takes the place of these.
fault(aten.pow.Tensor_Tensor, aten.pow.Scalar, when=is_integral)  # They compute in a float that is too narrow.
fault(*_RESIZES, when=_of(torch.float64, torch.uint8))  # So do they.
fault(aten.max_pool2d_with_indices.default, aten.sign.default, when=lambda x, *rest: x.is_floating_point())  # For NaN.
fault(aten.arange.start_step, when=_counts_in_floats)
fault(aten.as_strided.default, when=lambda x, *rest: not is_contiguous(x))  # Outside, `x` becomes row-major.
fault(aten.hardtanh.default, when=lambda x, low=-1, high=1: x.dtype == torch.uint8 and low < 0)  # It raises.
fault(aten._fft_r2c.default, aten._fft_c2r.default)  # They take only some axes and lengths.
fault(aten.randn.default)  # It takes no seed.
fault(aten.nonzero.default, when=lambda x: x.dim() > 0)  # Not itself, but what reads its result.

# These compute in a float that is too narrow.
repair(aten.ceil, aten.floor, aten.trunc, aten.round.default, when=_of(torch.int32, torch.int64))(torch.clone)


@repair(aten.pow.Tensor_Scalar, when=is_integral)
def power(x: Tensor, exponent: int) -> Tensor:
    x = x.to(torch.result_type(x, exponent))
    if exponent < 2:
        return x.clone() if exponent else torch.ones_like(x)
    half = power(x * x, exponent // 2)
    return half * x if exponent % 2 else half


def _in_int64(x: Tensor, divisor: Tensor | Number, *, rounding_mode: str | None = "trunc") -> bool:
    return rounding_mode == "trunc" and torch.result_type(x, divisor) == torch.int64


@repair(aten.div.Tensor_mode, aten.div.Scalar_mode, when=_in_int64)
def truncated_quotient(*operands: Tensor | Number, rounding_mode: str = "trunc") -> Tensor:
    x, divisor = promoted(*operands)
    floor = x // divisor
    return torch.where((floor < 0) & (floor * divisor != x), floor + 1, floor)


@repair(aten.fmod.Tensor, aten.fmod.Scalar, when=_in_int64)
def fmod(*operands: Tensor | Number) -> Tensor:
    x, divisor = promoted(*operands)
    return x - truncated_quotient(x, divisor) * divisor


@repair(aten.remainder.Tensor, aten.remainder.Scalar)
def remainder(*operands: Tensor | Number) -> Tensor:
    """On integers the kernel's sign is wrong too."""
    x, divisor = promoted(*operands)
    return semantics.remainder(x.fmod(divisor), divisor) if x.is_floating_point() else x - x // divisor * divisor


def _sums_nothing(*operands: Tensor, **factors: Number) -> bool:
    return statically_known_true(operands[-2].shape[-1] == 0)


@repair(aten.mm.default, aten.bmm.default, when=_sums_nothing)
def empty_product(x: Tensor, y: Tensor) -> Tensor:
    return x.new_zeros(*x.shape[:-1], y.shape[-1])


@repair(aten.addmm.default, when=_sums_nothing)
def bias_alone(bias: Tensor, x: Tensor, y: Tensor, beta: Number = 1, alpha: Number = 1) -> Tensor:
    return empty_product(x, y) + (bias * beta if beta else 0)


# The kernels raise for the rest, or do not exist.


for _op in (aten.gather.default, aten.scatter.src, aten.scatter.value, aten.scatter_add.default):
    repair(_op, when=lambda x, dim, index, *rest, **options: index.dtype != torch.int64)(
        lambda x, dim, index, *rest, op=_op, **options: op(x, dim, index.long(), *rest, **options)
    )


def _narrows_a_scalar(x: Tensor, y: Tensor | Number, **options: Number) -> bool:
    """A tensor of rank 0 does not widen the result, and the edge dialect lists no such mix of dtypes."""
    both = isinstance(x, Tensor) and isinstance(y, Tensor)
    return both and torch.result_type(x, y) != torch.promote_types(x.dtype, y.dtype)  # type: ignore[union-attr]


def _in_one_dtype(op: Expansion, x: Tensor, y: Tensor, **options: Number) -> Tensor:
    dtype = torch.result_type(x, y)
    result = op(x.to(wide(dtype)), y.to(wide(dtype)), **options)
    return result.to(dtype) if dtype.is_floating_point else result


for _op in (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor):
    repair(_op, when=_narrows_a_scalar)(partial(_in_one_dtype, _op))


def _shift(*operands: Tensor | Number, left: bool) -> Tensor:
    def move(x: Tensor, count: Tensor) -> Tensor:
        """By each bit of the count in turn, so that every factor fits the dtype."""
        for places in (1 << bit for bit in range(bits.bit_length() - 1)):
            x = torch.where(count & places != 0, x * 2**places if left else x // 2**places, x)
        return x

    x, count = promoted(*operands)
    bits = torch.iinfo(x.dtype).bits
    return semantics.shift(x, count, bits, move, left=left)


repair(aten.bitwise_left_shift, aten.__lshift__)(partial(_shift, left=True))
repair(aten.bitwise_right_shift, aten.__rshift__)(partial(_shift, left=False))


@repair(aten.sort.default, aten.sort.stable)
def sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> tuple[Tensor, Tensor]:
    """Only topk has a kernel, and it is not stable. A second one orders each run of equal values by position."""
    rows = torch.atleast_1d(x).movedim(dim, -1)
    count = rows.shape[-1]
    values, order = (rows.to(torch.uint8) if x.dtype == torch.bool else rows).topk(count, largest=descending)
    before = torch.cat([values[..., :1], values[..., :-1]], -1)
    runs = ((values != before) & ~(values.isnan() & before.isnan())).cumsum(-1)
    order = order.gather(-1, (runs * count + order).topk(count, largest=False).indices)
    return rows.gather(-1, order).movedim(-1, dim).reshape(x.shape), order.movedim(-1, dim).reshape(x.shape)


@repair(aten.cumprod.default)
def cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """Eager multiplies in 64 bits too."""
    if x.is_complex():
        return NotImplemented
    dtype = dtype or (x.dtype if x.is_floating_point() else torch.int64)
    factors = x.to(dtype).to(torch.float64 if dtype.is_floating_point else torch.int64)
    return prefix_scan(torch.mul, factors, dim).to(dtype)


_COMBINERS = {"amax": torch.maximum, "amin": torch.minimum, "prod": torch.mul}


@repair(aten.scatter_reduce.two)
def scatter_reduce(x: Tensor, dim: int, index: Tensor, src: Tensor, how: str, *, include_self: bool = True) -> Tensor:
    """Sorts the updates by index, and scans each run. The shared decomposition has turned other calls into these."""
    if how not in _COMBINERS or not include_self or x.is_complex():
        return NotImplemented
    if statically_known_true(index.numel() == 0):
        return x.clone()
    rows, index, src = (torch.atleast_1d(each).movedim(dim, -1) for each in (x, index.long(), src))
    index, order = index.sort(-1)
    combine, length = _COMBINERS[how], rows.shape[-1]
    results = combine(rows.gather(-1, index), prefix_scan(combine, src.gather(-1, order), -1, segments=index))
    # Only the end of a run has its result. The rest go to a spare column.
    is_end = index != torch.cat([index[..., 1:], index[..., -1:] + 1], -1)
    padded = torch.cat([rows, rows[..., :1]], -1).scatter(-1, index.where(is_end, length), results)
    return padded[..., :length].movedim(-1, dim).reshape(x.shape)


def _outgrows(x: Tensor, size: Sequence[Size]) -> bool:
    """ExecuTorch lays a view into its operand's memory at its own largest sizes, and then cannot load the file."""
    return math.prod(map(upper_bound, _sizes_of_view(x, size))) > math.prod(map(upper_bound, x.shape))


def _sizes_of_view(x: Tensor, size: Sequence[Size]) -> list[Size]:
    given = [each for each in size if not isinstance(each, int) or each != -1]
    return [x.numel() // math.prod(given) if isinstance(each, int) and each == -1 else each for each in size]


@repair(aten.view.default, when=_outgrows)
def view(x: Tensor, size: Sequence[Size]) -> Tensor:
    sizes = _sizes_of_view(x, size)
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    return torch.as_strided_copy(x.clone(memory_format=torch.contiguous_format), sizes, strides, 0)
