"""The calls that ExecuTorch's own kernels get wrong or reject, each with its repair."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from pomona.backends.fallback import repairs
from pomona.backends.table import overloads

aten = torch.ops.aten


@dataclass(frozen=True)
class Fault:
    """Both take the operator's own arguments. With no repair, a call needs a decomposition or is refused."""

    applies: Callable[..., bool]
    repair: Callable[..., Any] | None


def _of(*dtypes: torch.dtype) -> Callable[..., bool]:
    return lambda x, *args, **kwargs: x.dtype in dtypes


def _always(*args: Any, **kwargs: Any) -> bool:
    return True


def _on_integers(x: Any, y: Any) -> bool:
    dtype = torch.result_type(x, y)
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def _on_floats(x: torch.Tensor, *args: Any) -> bool:
    return x.dtype.is_floating_point


def _has_narrow_index(x: torch.Tensor, dim: int, index: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
    return index.dtype != torch.int64


def _sums_nothing(*operands: Any, **factors: Any) -> bool:
    return statically_known_true(operands[-2].shape[-1] == 0)


def _misuses_fast_sum(x: torch.Tensor, dim: Any = None, *args: Any, **kwargs: Any) -> bool:
    """The path for one axis adds in float32, and ends the process for rank 0."""
    return len(dim or ()) == 1 and (x.dtype == torch.float64 or not x.dtype.is_floating_point or not x.dim())


def _truncates_in_float64(x: torch.Tensor, y: Any, *, rounding_mode: str | None) -> bool:
    return rounding_mode == "trunc" and torch.result_type(x, y) == torch.int64


def _counts_in_floats(*bounds: Any, dtype: torch.dtype | None = None, **options: Any) -> bool:
    return not (dtype or torch.float32).is_floating_point and any(isinstance(each, float) for each in bounds)


_ROUNDINGS = [aten.ceil.default, aten.floor.default, aten.trunc.default, aten.round.default]
_ALONG_AN_AXIS = [aten.gather.default, aten.scatter.src, aten.scatter.value, aten.scatter_add.default]
_RESIZES = [aten.upsample_bilinear2d.vec, aten._upsample_bilinear2d_aa.default, aten._upsample_bicubic2d_aa.default]

# tests/sweeps/test_opinfo.py finds these.
_ROWS: list[tuple[list[Any], Any, Any]] = [
    # These compute in a float that is too narrow.
    (_ROUNDINGS, _of(torch.int32, torch.int64), torch.clone),
    ([aten.pow.Tensor_Tensor, aten.pow.Scalar], _on_integers, repairs.power),
    ([aten.pow.Tensor_Scalar], _on_integers, repairs.power_by_number),
    ([aten.fmod.Tensor, aten.fmod.Scalar], lambda x, y: torch.result_type(x, y) == torch.int64, repairs.fmod),
    ([aten.div.Tensor_mode, aten.div.Scalar_mode], _truncates_in_float64, repairs.truncated_quotient),
    (_RESIZES, _of(torch.float64, torch.uint8), None),
    ([aten._adaptive_avg_pool2d.default], _of(torch.float64), None),
    ([aten.sum.dim_IntList], _misuses_fast_sum, repairs.exact_sum),
    ([aten.remainder.Tensor, aten.remainder.Scalar], _always, repairs.remainder),  # On integers its sign is wrong too.
    ([aten.native_group_norm.default], _always, None),  # Its variance cancels out where the mean is large.
    # These give other values: for NaN, for a sum of nothing, and for bounds that are not whole.
    ([aten.max_pool2d_with_indices.default], _on_floats, None),
    ([aten.sign.default], _on_floats, repairs.sign),
    ([aten.mm.default, aten.bmm.default], _sums_nothing, repairs.empty_product),
    ([aten.addmm.default], _sums_nothing, repairs.bias_alone),
    ([aten.arange.start_step], _counts_in_floats, None),
    # These raise.
    ([aten.hardtanh.default], lambda x, low=-1, high=1: x.dtype == torch.uint8 and low < 0, repairs.unsigned_hardtanh),
    *(([op], _has_narrow_index, partial(repairs.with_int64_index, op)) for op in _ALONG_AN_AXIS),
    ([aten.nonzero.default], lambda x: x.dim() > 0, repairs.nonzero),  # Not itself, but what reads its result.
    ([aten.cumsum.default], lambda x, *args, **kwargs: not x.dim(), repairs.cumsum_of_one),
    ([aten.abs.default], _of(torch.complex64, torch.complex128), repairs.magnitude),
    # These have no kernel.
    ([aten.bitwise_left_shift, aten.__lshift__], _always, partial(repairs.shift, left=True)),
    ([aten.bitwise_right_shift, aten.__rshift__], _always, partial(repairs.shift, left=False)),
    ([aten.sort.default, aten.sort.stable], _always, repairs.sort),
]
FAULTS = {op: Fault(applies, repair) for operators, applies, repair in _ROWS for op in overloads(*operators)}
REPAIRS = {op: fault.repair for op, fault in FAULTS.items() if fault.repair}
