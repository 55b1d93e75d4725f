"""Normalizations, as the composites that Core AI has fused kernels for."""

import math
from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from pomona.backends.coreai.ir.bindings import ops
from pomona.backends.coreai.ir.graph import Graph
from pomona.backends.coreai.ir.sums import Axes
from pomona.backends.coreai.ir.values import Value
from pomona.backends.coreai.resolvers import resolve
from pomona.backends.coreai.table import aten, floats_only, is_static, lowering

Affine: TypeAlias = Value | None  # A weight or a bias.


def _normalized(x: Value, axes: Axes, eps: float) -> Value:
    wide = x.to(torch.float32)
    centered = wide - axes.mean(wide)
    return centered * (axes.mean(centered * centered) + float(eps)).map(ops.rsqrt)


def _affine_norm(axes: Axes, eps: float, x: Value, scale: Value, shift: Value) -> Value:
    return (_normalized(x, axes, eps) * scale + shift).to(x.dtype)


def _or_filled(g: Graph, given: Affine, x: Value, fill: int, shape: Sequence[int] = ()) -> Value:
    """With no `shape`, it has one element for each channel."""
    return g.constant(torch.full(shape or [x.shape[1]], fill, dtype=x.dtype)) if given is None else given


def _static_features(x: Tensor, normalized_shape: Sequence[int], *rest: object, **options: object) -> str | None:
    return floats_only(x) or (None if is_static(normalized_shape) else "the size that it normalizes is dynamic")


@lowering(aten.layer_norm.default, when=_static_features)
def layer_norm(
    g: Graph,
    x: Value,
    shape: Sequence[int],
    weight: Affine = None,
    bias: Affine = None,
    eps: float = 1e-5,
    cudnn: bool = True,
) -> Value:
    axes = Axes.of(x, range(-len(shape), 0))
    inputs = {"input": x, "gamma": _or_filled(g, weight, x, 1, shape), "beta": _or_filled(g, bias, x, 0, shape)}
    return g.composite(
        "layer_norm", inputs, {"eps": float(eps), "axes": list(axes.most)}, partial(_affine_norm, axes, eps)
    )


def _last_axis(x: Tensor, normalized_shape: Sequence[int], *rest: object, **options: object) -> str | None:
    return _static_features(x, normalized_shape) or ("it normalizes several axes" if normalized_shape[1:] else None)


@lowering(aten.rms_norm.default, when=_last_axis)
def rms_norm(g: Graph, x: Value, shape: Sequence[int], weight: Value | None = None, eps: float | None = None) -> Value:
    epsilon = torch.finfo(torch.float32).eps if eps is None else float(eps)
    axes = Axes.of(x, [-1])

    def body(given: Value, scale: Value) -> Value:
        wide = given.to(torch.float32)
        inverse = (axes.mean(wide * wide) + epsilon).map(ops.rsqrt)
        return (wide * inverse * scale).to(given.dtype)

    scale = _or_filled(g, weight, x, 1, shape)
    return g.composite("rms_norm", {"input": x, "scale": scale}, {"axes": -1, "eps": epsilon}, body)


def _static_channels(x: Tensor, *rest: object, **options: object) -> str | None:
    fits = 3 <= x.ndim <= 5 and is_static(x.shape[1])
    return floats_only(x) or (None if fits else "the composite takes rank 3 to 5, with static channels")


@lowering(aten.group_norm.default, when=_static_channels)
def group_norm(
    g: Graph, x: Value, groups: int, weight: Affine = None, bias: Affine = None, eps: float = 1e-5, cudnn: bool = True
) -> Value:
    channels = x.shape[1]
    axes = Axes({2: math.prod(map(g.scalars.most, x.sizes[1:])) // groups})

    def body(given: Value, scale: Value, shift: Value) -> Value:
        sizes = g.sizes(given)
        normal = _normalized(g.reshape(given, [sizes[0], groups, g.product(sizes[1:]) // groups]), axes, eps)
        scale, shift = (g.unsqueeze(each, *range(1, x.ndim - 1)) for each in (scale, shift))
        return (g.reshape(normal, sizes) * scale + shift).to(given.dtype)

    inputs = {"input": x, "weight": _or_filled(g, weight, x, 1), "bias": _or_filled(g, bias, x, 0)}
    return g.composite("group_norm", inputs, {"num_groups": groups, "num_channels": channels, "eps": float(eps)}, body)


def _own_statistics(
    x: Tensor, weight: object, bias: object, mean: object, var: object, own: bool, *rest: object
) -> str | None:
    return _static_channels(x) or (None if own and mean is None else "it keeps running statistics")


@lowering(aten.instance_norm.default, when=_own_statistics)
def instance_norm(g: Graph, x: Value, weight: Affine, bias: Affine, *options: float) -> Value:
    axes, eps = Axes.of(x, range(2, x.ndim)), float(options[4])
    scale, shift = (g.unsqueeze(_or_filled(g, *pair), *range(1, x.ndim - 1)) for pair in ((weight, x, 1), (bias, x, 0)))
    inputs = {"input": x, "gamma": scale, "beta": shift}
    return g.composite("instance_norm", inputs, {"eps": eps}, partial(_affine_norm, axes, eps))


@lowering(aten._native_batch_norm_legit_no_training.default, when=_static_channels)
def batch_norm(
    g: Graph, x: Value, weight: Affine, bias: Affine, mean: Value, var: Value, momentum: float, eps: float
) -> tuple[Value, None, None]:
    affine = _or_filled(g, weight, x, 1), _or_filled(g, bias, x, 0)
    x = x.to(torch.float32) if x.dtype == torch.bfloat16 else x  # The composite widens only float16 by itself.
    result = resolve(g, aten._native_batch_norm_legit_no_training.default, x, *affine, mean, var, 0.0, float(eps))
    return result, None, None
