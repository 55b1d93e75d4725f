"""Variances, the norms built on them, distances and order statistics."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from pomona.backends.decompositions.registry import Dims, Number, along, aten, axes_of, decomposition, widened


def _moments(x: Tensor, dims: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the deviations from it, and the mean of their squares."""
    mean = x.mean(dims, keepdim=True)
    deviations = x - mean
    return mean, deviations, (deviations * deviations).mean(dims, keepdim=True)


@decomposition(aten.var_mean.correction)
def var_mean(
    x: Tensor, dim: Dims = None, *, correction: Number | None = None, keepdim: bool = False
) -> tuple[Tensor, ...]:
    if x.is_complex():
        return NotImplemented
    dims = axes_of(x.dim(), dim)
    mean, deviations, _ = _moments(widened(x), dims)
    freedom = math.prod(x.shape[axis] for axis in dims) - (1 if correction is None else correction)
    variance = aten.div((deviations * deviations).sum(dims, keepdim=keepdim), torch.sym_max(freedom, 0))
    return variance.to(x.dtype), mean.view(variance.shape).to(x.dtype)


@decomposition(aten.var.correction)
def var(x: Tensor, dim: Dims = None, **options: Any) -> Tensor:
    return var_mean(x, dim, **options)[0]


def _like(x: Tensor, *results: Tensor) -> tuple[Tensor, ...]:
    return tuple(result.to(x.dtype) for result in results)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """Scale and shift each channel."""
    x = x if weight is None else x * along(widened(weight), 1 - x.dim())
    return x if bias is None else x + along(widened(bias), 1 - x.dim())


@decomposition(aten.native_layer_norm.default)
def layer_norm(
    x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    mean, deviations, variance = _moments(widened(x), list(range(-len(shape), 0)))
    scale = (variance + eps).rsqrt()
    result = deviations * scale if weight is None else deviations * scale * weight
    kept = x.dtype if weight is None else weight.dtype
    return (result if bias is None else result + bias).to(x.dtype), mean.to(kept), scale.to(kept)


@decomposition(aten.native_group_norm.default)
def group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, batch: int, channels: int, area: int, groups: int, eps: float
) -> tuple[Tensor, ...]:
    rows = widened(x).reshape(batch, groups, channels // groups * area)
    normalized, mean, scale = aten.native_layer_norm(rows, rows.shape[2:], None, None, eps)
    return _like(x, _affine(normalized.view(x.shape), weight, bias), mean[..., 0], scale[..., 0])


@decomposition(aten._native_batch_norm_legit_no_training.default)
def batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, momentum: float, eps: float
) -> tuple[Tensor, ...]:
    scale = (widened(variance) + eps).rsqrt()
    centered = widened(x) - along(widened(mean), 1 - x.dim())
    result = _affine(centered, scale if weight is None else scale * weight, bias)
    return _like(x, result, x.new_zeros(0), x.new_zeros(0))


@decomposition(aten._native_batch_norm_legit.no_stats)
def batch_norm_of_batch(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, training: bool, momentum: float, eps: float
) -> tuple[Tensor, ...]:
    mean, deviations, variance = _moments(widened(x), [0, *range(2, x.dim())])
    scale = (variance + eps).rsqrt()
    return _like(x, _affine(deviations * scale, weight, bias), mean.flatten(), scale.flatten())


@decomposition(aten._native_batch_norm_legit_functional.default)
def batch_norm_with_update(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    if not training:
        return *batch_norm(x, weight, bias, mean, variance, momentum, eps), mean.clone(), variance.clone()
    new_variance, new_mean = var_mean(widened(x), [0, *range(2, x.dim())])
    updated = (
        (old * (1 - momentum) + new * momentum).to(old.dtype)
        for old, new in ((mean, new_mean), (variance, new_variance))
    )
    return *batch_norm_of_batch(x, weight, bias, training, momentum, eps), *updated


def _length(differences: Tensor, p: float) -> Tensor:
    if statically_known_true(differences.numel() == 0):
        return differences.sum(-1)
    return torch.linalg.vector_norm(differences, p, -1)


@decomposition(aten._cdist_forward.default)
def cdist(x: Tensor, y: Tensor, p: float, compute_mode: int | None) -> Tensor:
    return _length(x[..., :, None, :] - y[..., None, :, :], p)


@decomposition(aten._pdist_forward.default)
def pdist(x: Tensor, p: float = 2) -> Tensor:
    count = x.shape[0]
    rows, pairs = torch.arange(count), torch.arange(count * (count - 1) // 2)
    starts = rows * (2 * count - 1 - rows) // 2  # Of each row's pairs with the rows after it.
    first = (starts <= pairs[:, None]).sum(1) - 1
    return _length(x[first] - x[pairs - starts[first] + first + 1], p)


decomposition(aten.max.dim)(lambda x, dim, keepdim=False: (x.amax(dim, keepdim), _ranked(x).argmax(dim, keepdim)))
decomposition(aten.min.dim)(lambda x, dim, keepdim=False: (x.amin(dim, keepdim), _ranked(x).argmin(dim, keepdim)))


def _ranked(x: Tensor) -> Tensor:
    return x.to(torch.uint8) if x.dtype == torch.bool else x


@decomposition(aten.kthvalue.default)
def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    ordered = x.sort(dim=dim, stable=True)
    if not x.dim():
        return tuple(ordered)
    return tuple(part.narrow(dim, k - 1, 1) if keepdim else part.select(dim, k - 1) for part in ordered)


@decomposition(aten.median.dim)
def median_along(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, ...]:
    values, indices = kthvalue(x, (x.shape[dim] + 1) // 2 if x.dim() else 1, dim, keepdim)
    has_nan, first_nan = x.isnan().to(torch.uint8).max(dim, keepdim)
    return torch.where(has_nan > 0, x.amax(dim, keepdim), values), torch.where(has_nan > 0, first_nan, indices)


@decomposition(aten.median.default)
def median(x: Tensor) -> Tensor:
    return median_along(x.flatten(), 0)[0]
