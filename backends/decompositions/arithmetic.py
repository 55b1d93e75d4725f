"""Elementwise operators that plainer ones express."""

import math

import torch
from torch import Tensor

from pomona.backends.decompositions.registry import Number, aten, decomposition, promoted, widened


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


@decomposition(aten.sign.default)
def sign(x: Tensor) -> Tensor:
    return x.clone() if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@decomposition(aten.copysign.Tensor, aten.copysign.Scalar)
def copysign(x: Tensor, other: Tensor | Number) -> Tensor:
    dtype = torch.result_type(x, other)
    size = x.to(dtype if dtype.is_floating_point else torch.float32).abs()
    return torch.where(other.signbit(), -size, size) if isinstance(other, Tensor) else size * math.copysign(1, other)


@decomposition(aten.round.decimals)
def round_decimals(x: Tensor, *, decimals: int) -> Tensor:
    wide, scale = widened(x), 10.0 ** abs(decimals)
    return ((wide * scale).round() / scale if decimals >= 0 else (wide / scale).round() * scale).to(x.dtype)
