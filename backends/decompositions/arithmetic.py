"""Elementwise operators that plainer ones express."""

import math
from typing import Any

import torch
from torch import Tensor

from pomona.backends.decompositions.registry import Number, aten, decomposition, promoted, widened
from pomona.backends.private import of_torch


@decomposition(torch.ops.prims.convert_element_type.default)
def convert_element_type(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Some of torch's own decompositions leave it behind, such as `renorm`'s in half precision."""
    return x.to(dtype, copy=True)


@decomposition(aten.floor_divide.default, aten.floor_divide.Scalar)
def floor_divide(x: Tensor, divisor: Tensor | Number) -> Tensor:
    return torch.div(x, divisor, rounding_mode="floor")


@decomposition(aten.pow.Tensor_Tensor, aten.pow.Scalar)
def integer_power(base: Tensor | Number, power: Tensor) -> Tensor:
    """By squaring, so that it wraps around as eager's does."""
    if not is_integral(base, power):
        return NotImplemented
    x, exponent = promoted(base, power)
    result, square, rest = torch.ones_like(x), x, exponent
    for _ in range(torch.iinfo(x.dtype).max.bit_length()):
        result, square, rest = torch.where(rest & 1 != 0, result * square, result), square * square, rest // 2
    return torch.where((exponent < 0) & (x.abs() != 1), 0, result)


def is_integral(x: Tensor | Number, y: Tensor | Number) -> bool:
    dtype = torch.result_type(x, y)
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


@decomposition(aten.hardtanh.default)
def hardtanh(x: Tensor, low: Number = -1, high: Number = 1) -> Tensor:
    if x.is_floating_point():
        return x.clamp(low, high)
    return x.clamp(max(int(low), torch.iinfo(x.dtype).min), min(int(high), torch.iinfo(x.dtype).max))


@decomposition(aten.elu.default)
def elu(x: Tensor, alpha: Number = 1, scale: Number = 1, input_scale: Number = 1) -> Tensor:
    wide = widened(x)
    return torch.where(wide > 0, wide * scale, (wide * input_scale).expm1() * (alpha * scale)).to(x.dtype)


@decomposition(aten.leaky_relu.default)
def leaky_relu(x: Tensor, negative_slope: Number = 0.01) -> Tensor:
    return torch.where(x > 0, x, x * negative_slope)


@decomposition(aten.hypot.default)
def hypot(x: Tensor, y: Tensor) -> Tensor:
    """Dividing by the longer side keeps the square in range."""
    a, b = (widened(side).abs() for side in promoted(x, y))
    high = a.maximum(b)
    length = (high * ((a.minimum(b) / high).square() + 1).sqrt()).where(high != 0, 0)
    return torch.where((a == math.inf) | (b == math.inf), math.inf, length).to(torch.result_type(x, y))


@decomposition(aten.sign.default)
def sign(x: Tensor) -> Tensor:
    return x.clone() if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@decomposition(aten.signbit.default)
def signbit(x: Tensor) -> Tensor:
    """The sign of a zero shows in its reciprocal. That of a NaN does not show in arithmetic."""
    x = x if x.dtype == torch.float64 else x.float()
    return (x < 0) | (x.reciprocal() < 0)


@decomposition(aten.copysign.Tensor, aten.copysign.Scalar)
def copysign(x: Tensor, other: Tensor | Number) -> Tensor:
    dtype = torch.result_type(x, other)
    size = x.to(dtype if dtype.is_floating_point else torch.float32).abs()
    return torch.where(other.signbit(), -size, size) if isinstance(other, Tensor) else size * math.copysign(1, other)


@decomposition(aten.round.decimals)
def round_decimals(x: Tensor, *, decimals: int) -> Tensor:
    wide, scale = widened(x), 10.0 ** abs(decimals)
    return ((wide * scale).round() / scale if decimals >= 0 else (wide / scale).round() * scale).to(x.dtype)


@decomposition(aten.fmax.default)
def fmax(x: Tensor, y: Tensor) -> Tensor:
    return torch.where(y.isnan() | (x > y), x, y)


@decomposition(aten.fmin.default)
def fmin(x: Tensor, y: Tensor) -> Tensor:
    return torch.where(y.isnan() | (x < y), x, y)


@decomposition(aten.erfc.default)
def erfc(x: Tensor) -> Tensor:
    """1 - erf(x) loses the tail, so that comes from Laplace's continued fraction."""
    if x.dtype == torch.float64:
        return NotImplemented
    z = fraction = x.float().clamp(min=1.5)
    for term in range(24, 0, -1):
        fraction = z + (term / 2) / fraction
    result = torch.where(x > 1.5, (-z * z).exp() / (fraction * math.sqrt(math.pi)), 1 - x.float().erf())
    return result.to(torch.result_type(x, 1.0))


@decomposition(aten.linspace.default)
def linspace(start: Number, end: Number, steps: int, **options: Any) -> Tensor:
    """For integers eager truncates the ends first, and torch's decomposition does not."""
    dtype = options.get("dtype") or torch.float32
    if dtype.is_floating_point or dtype.is_complex or not any(isinstance(n, float) for n in (start, end)):
        return NotImplemented
    return of_torch.linspace(int(start), int(end), steps, **options)


@decomposition(aten.exp2.default)
def exp2(x: Tensor) -> Tensor:
    return torch.pow(2.0, x)
