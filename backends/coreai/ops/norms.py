"""Normalizations, as the composites that Core AI has fused kernels for."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pomona.backends.coreai.ir.bindings import ops
from pomona.backends.coreai.ir.graph import Graph
from pomona.backends.coreai.ir.values import Value
from pomona.backends.coreai.resolvers import resolve
from pomona.backends.coreai.table import aten, decomposition, floats_only, is_static, lowering


def _statistics_input(x: Value) -> Value:
    """Apple's composites widen float16 by themselves, but not bfloat16."""
    return x.to(torch.float32) if x.dtype == torch.bfloat16 else x


def _static_features(x: Tensor, normalized_shape: Sequence[int], *rest: Any, **options: Any) -> str | None:
    return floats_only(x) or (None if is_static(normalized_shape) else "the size that it normalizes is dynamic")


@lowering(aten.layer_norm.default, when=_static_features)
def layer_norm(
    g: Graph, x: Value, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn: Any = True
) -> Value:
    return resolve(g, aten.native_layer_norm.default, _statistics_input(x), list(shape), weight, bias, float(eps))


@decomposition(aten.native_layer_norm.default)
def layer_norm_with_statistics(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    dims = list(range(x.ndim - len(shape), x.ndim))
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    mean = wide.mean(dims, keepdim=True)
    scale = torch.rsqrt((wide - mean).square().mean(dims, keepdim=True) + eps)
    result = (wide - mean) * scale
    result = result if weight is None else result * weight
    kept = x.dtype if weight is None else weight.dtype
    return (result if bias is None else result + bias).to(x.dtype), mean.to(kept), scale.to(kept)


def _last_axis(x: Tensor, normalized_shape: Sequence[int], *rest: Any, **options: Any) -> str | None:
    return _static_features(x, normalized_shape) or ("it normalizes several axes" if normalized_shape[1:] else None)


@lowering(aten.rms_norm.default, when=_last_axis)
def rms_norm(g: Graph, x: Value, shape: Sequence[int], weight: Value | None = None, eps: float | None = None) -> Value:
    epsilon = torch.finfo(torch.float32).eps if eps is None else float(eps)

    def body(given: Value, scale: Value) -> Value:
        wide = given.to(torch.float32)
        inverse = ((wide * wide).map(ops.reduce_mean, [x.ndim - 1]) + epsilon).map(ops.rsqrt)
        return (wide * inverse * scale).to(given.dtype)

    scale = g.constant(torch.ones(shape, dtype=x.dtype)) if weight is None else weight
    return g.composite("rms_norm", {"input": x, "scale": scale}, {"axes": -1, "eps": epsilon}, body)


def _static_channels(x: Tensor, *rest: Any, **options: Any) -> str | None:
    fits = 3 <= x.ndim <= 5 and is_static(x.shape[1])
    return floats_only(x) or (None if fits else "the composite takes rank 3 to 5, with static channels")


@lowering(aten.group_norm.default, when=_static_channels)
def group_norm(
    g: Graph, x: Value, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn: Any = True
) -> Value:
    channels = x.shape[1]

    def body(given: Value, scale: Value, shift: Value) -> Value:
        sizes = g.sizes(given)
        wide = g.reshape(given.to(torch.float32), [sizes[0], groups, g.product(sizes[1:]) // groups])
        centered = wide - wide.map(ops.reduce_mean, [2])
        normal = centered * ((centered * centered).map(ops.reduce_mean, [2]) + float(eps)).map(ops.rsqrt)
        scale, shift = (g.unsqueeze(each, *range(1, x.ndim - 1)) for each in (scale, shift))
        return (g.reshape(normal, sizes) * scale + shift).to(given.dtype)

    inputs = {"input": x, "weight": _or_filled(g, weight, x, 1), "bias": _or_filled(g, bias, x, 0)}
    return g.composite("group_norm", inputs, {"num_groups": groups, "num_channels": channels, "eps": float(eps)}, body)


def _or_filled(g: Graph, given: Value | None, x: Value, fill: int) -> Value:
    return g.constant(torch.full([x.shape[1]], fill, dtype=x.dtype)) if given is None else given


def _own_statistics(x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, own: bool, *rest: Any) -> str | None:
    return _static_channels(x) or (None if own and mean is None else "it keeps running statistics")


@lowering(aten.instance_norm.default, when=_own_statistics)
def instance_norm(g: Graph, x: Value, weight: Any, bias: Any, *options: Any) -> Value:
    x = _statistics_input(x)
    weight, bias = _or_filled(g, weight, x, 1).to(x.dtype), _or_filled(g, bias, x, 0).to(x.dtype)
    return resolve(g, aten.instance_norm.default, x, weight, bias, *options[:4], float(options[4]))


@lowering(aten._native_batch_norm_legit_no_training.default, when=_static_channels)
def batch_norm(g: Graph, x: Value, weight: Any, bias: Any, mean: Value, var: Value, momentum: float, eps: float) -> Any:
    affine = _or_filled(g, weight, x, 1), _or_filled(g, bias, x, 0)
    op = aten._native_batch_norm_legit_no_training.default
    return resolve(g, op, _statistics_input(x), *affine, mean, var, 0.0, float(eps)), None, None
