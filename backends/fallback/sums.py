"""Reductions, norms and pooling. ExecuTorch's kernels add one element after another, so a long sum drifts."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from pomona.backends.decompositions.registry import Dims, aten, axes_of, widened
from pomona.backends.fallback.table import fault, repair
from pomona.backends.fx.shapes import Size

# The most terms for which the drift stays far below the dtype's tolerance, even if all of them round one way.
_MOST_TERMS = {torch.float32: 1024, torch.float16: 16, torch.bfloat16: 16}


def _drifts(dtype: torch.dtype, sizes: Sequence[Size]) -> bool:
    return dtype in _MOST_TERMS and not statically_known_true(math.prod(sizes) <= _MOST_TERMS[dtype])


def _reduced(x: Tensor, dim: Dims) -> list[Size]:
    return [x.shape[axis] for axis in axes_of(x.dim(), dim)]


def _is_long(x: Tensor, dim: Dims = None, *rest: object, dtype: torch.dtype | None = None, **options: object) -> bool:
    return _drifts(dtype or x.dtype, _reduced(x, dim))


def _is_inexact(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> bool:
    """The fast path for one axis adds in float32 whatever the dtype, and ends the process for rank 0."""
    misused = x.dtype == torch.float64 or not x.dtype.is_floating_point or not x.dim()
    return (misused and isinstance(dim, Sequence) and len(dim) == 1) or _is_long(x, dim, dtype=dtype)


@repair(aten.sum.dim_IntList, when=_is_inexact)
def total(x: Tensor, dim: list[int] | None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    if _is_long(x, dim, dtype=dtype):
        return x.to(dtype or x.dtype).double().sum(dim, keepdim).to(dtype or x.dtype)
    axes = [*axes_of(x.dim(), dim), x.dim()]  # With a second, it leaves that path.
    result = x[..., None].sum(axes, keepdim, dtype=dtype)
    return result[..., 0] if keepdim else result


@repair(aten.mean.dim, aten.mean.default, when=_is_long)
def mean(x: Tensor, dim: list[int] | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    return aten.div(x.double().sum(dim, keepdim), math.prod(_reduced(x, dim))).to(dtype or x.dtype)


@repair(aten.cumsum.default, when=lambda x, dim, **options: not x.dim() or _is_long(x, dim, **options))
def cumsum(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    if not x.dim():  # The kernel raises.
        return x[None].cumsum(0, dtype=dtype)[0]
    return x.to(dtype or x.dtype).double().cumsum(dim).to(dtype or x.dtype)


@repair(aten._log_softmax.default, when=_is_long)
def log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shifted = widened(x) - x.amax(dim, keepdim=True)
    return (shifted - shifted.exp().sum(dim, keepdim=True).log()).to(x.dtype)


@repair(aten._softmax.default, when=_is_long)
def softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    powers = (widened(x) - x.amax(dim, keepdim=True)).exp()
    return (powers / powers.sum(dim, keepdim=True)).to(x.dtype)


# The shared decompositions write these with the sums above.
fault(aten.var.correction, aten.var_mean.correction, when=_is_long)
fault(aten._cdist_forward.default, aten._pdist_forward.default, when=lambda x, *rest: _is_long(x, -1))
fault(aten.native_layer_norm.default, when=lambda x, shape, *rest: _drifts(x.dtype, shape))
fault(aten.native_group_norm.default)  # Its variance also cancels out where the mean is large.
fault(aten._native_batch_norm_legit.no_stats, when=lambda x, *rest: _is_long(x, [0, *range(2, x.dim())]))
fault(aten.avg_pool2d.default, when=lambda x, kernel, *rest: _drifts(x.dtype, [kernel[0], kernel[-1]]))


def _pools_inexactly(x: Tensor, size: Sequence[Size]) -> bool:
    window = [whole // torch.sym_max(count, 1) for whole, count in zip(x.shape[-2:], size, strict=True)]
    return x.dtype == torch.float64 or _drifts(x.dtype, window)  # It adds float64 in float32.


fault(aten._adaptive_avg_pool2d.default, when=_pools_inexactly)
