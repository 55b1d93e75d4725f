"""Random numbers, all made from `rand` in float32: a multiple of 2^-24, from 0 and below 1."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pomona.backends.decompositions.registry import Number, aten, decomposition, fail_unless, wide, widened
from pomona.backends.fx.shapes import upper_bound

_BITS = 24


def _uniform(size: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """In float32, or in float64 if that is the dtype."""
    draw = torch.rand(size, dtype=torch.float32)
    return (
        draw.double() + torch.rand(size, dtype=torch.float32).double() * 2.0**-_BITS if dtype == torch.float64 else draw
    )


def _exponential(size: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    return -(1 - _uniform(size, dtype)).clamp(max=1 - 2.0**-_BITS).log()  # Never 0, as in eager.


def _normal(size: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Box and Muller's."""
    if dtype.is_complex:
        return torch.view_as_complex(_normal([*size, 2], dtype.to_real()) * math.sqrt(0.5))
    return (2 * _exponential(size, dtype)).sqrt() * (_uniform(size, dtype) * (2 * math.pi)).cos()


def in_float32(size: Sequence[int], *, dtype: torch.dtype | None = None, **placement: object) -> str | None:
    """The condition under which a backend lowers `rand`."""
    return None if dtype in (None, torch.float32) else "it draws only float32"


@decomposition(aten.rand.default)
def rand(size: Sequence[int], *, dtype: torch.dtype | None = None, **placement: object) -> Tensor:
    if dtype in (None, torch.float32) or dtype.is_complex:
        return NotImplemented
    steps = 2 / torch.finfo(dtype).eps  # Rounding to the nearest half-precision number could give 1.
    return ((_uniform(size, dtype) * steps).floor() / steps).to(dtype)


@decomposition(aten.randn.default)
def randn(size: Sequence[int], *, dtype: torch.dtype | None = None, **placement: object) -> Tensor:
    return _normal(size, dtype or torch.float32).to(dtype or torch.float32)


@decomposition(aten.randint.low)
def randint(
    low: int, high: int, size: Sequence[int], *, dtype: torch.dtype | None = None, **placement: object
) -> Tensor:
    """The remainder of a number with so many more bits that its bias is below what eager's own is."""

    def bits(count: int, dtype: torch.dtype) -> Tensor:
        return (_uniform(size) * 2**count).clamp(0, 2**count - 1).to(dtype)

    span = high - low
    if not isinstance(span, int) or span <= 2**22:  # In 32 bits, which every backend has.
        value = bits(_BITS, torch.int32) % span
        for _ in range(2):
            value = (value * 2**8 + bits(8, torch.int32)) % span
    else:
        value = (bits(_BITS, torch.int64) * 2**39 + bits(_BITS, torch.int64) * 2**15 + bits(15, torch.int64)) % span
    return (value.long() + low).to(dtype or torch.int64)


decomposition(aten.randint.default)(lambda high, size, **options: randint(0, high, size, **options))


def _like(draw: Any, x: Tensor, *bounds: int, dtype: torch.dtype | None = None, **placement: object) -> Tensor:
    return draw(*bounds, x.shape, dtype=dtype or x.dtype)


for _op, _draw in (
    (aten.rand_like.default, torch.rand),
    (aten.randn_like.default, torch.randn),
    (aten.randint_like.default, torch.randint),
    (aten.randint_like.low_dtype, torch.randint),
):
    decomposition(_op)(lambda *args, draw=_draw, **options: _like(draw, *args, **options))


@decomposition(aten.uniform.default)
def uniform(x: Tensor, low: Number = 0, high: Number = 1, *, generator: None = None) -> Tensor:
    value = (_uniform(x.shape, x.dtype) * (high - low) + low).to(x.dtype)
    return value.where(value < high, low)


@decomposition(aten.exponential.default)
def exponential(x: Tensor, lambd: Number = 1, *, generator: None = None) -> Tensor:
    return (_exponential(x.shape, x.dtype) / lambd).to(x.dtype)


@decomposition(aten.normal_functional.default)
def normal_like(x: Tensor, mean: Number = 0, std: Number = 1, *, generator: None = None) -> Tensor:
    return (_normal(x.shape, x.dtype) * std + mean).to(x.dtype)


@decomposition(aten.normal.float_float)
def normal_of_size(mean: Number, std: Number, size: Sequence[int], *, dtype: Any = None, **placement: object) -> Tensor:
    return normal_like(torch.empty(size, dtype=dtype), mean, std)


@decomposition(aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor)
def normal(mean: Tensor | Number, std: Tensor | Number = 1, *, generator: None = None) -> Tensor:
    tensors = [each for each in (mean, std) if isinstance(each, Tensor)]
    if isinstance(std, Tensor):
        fail_unless(std >= 0, "normal expects all elements of std >= 0.0")
    size = torch.broadcast_shapes(*(each.shape for each in tensors))
    return (_normal(size, tensors[0].dtype) * std + mean).to(tensors[0].dtype)


@decomposition(aten.bernoulli.default, aten.bernoulli.p, aten.bernoulli.Tensor)
def bernoulli(x: Tensor, p: Tensor | Number | None = None, *, generator: None = None) -> Tensor:
    p = x if p is None else p
    if isinstance(p, Tensor):
        fail_unless((p >= 0) & (p <= 1), "bernoulli expects probabilities from 0 to 1")
        p = widened(p)
    return (_uniform(x.shape) < p).to(x.dtype)


@decomposition(aten.native_dropout.default)
def dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False or not p:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = _uniform(x.shape) >= p
    return x * kept * (1 / (1 - p) if p < 1 else 0.0), kept


@decomposition(aten.randperm.default)
def randperm(count: int, *, dtype: torch.dtype | None = None, **placement: object) -> Tensor:
    order = _uniform([count]).argsort()  # A second sort, because equal draws stay in their order.
    return order[_uniform([count]).argsort()].to(dtype or torch.int64)


@decomposition(aten.multinomial.default)
def multinomial(weights: Tensor, count: int, replacement: bool = False, *, generator: None = None) -> Tensor:
    weights = weights.to(wide(weights.dtype))
    fail_unless((weights >= 0) & (weights < math.inf), "probability tensor contains either inf, nan or element < 0")
    fail_unless(weights.amax(-1) > 0, "invalid multinomial distribution (sum of probabilities <= 0)")
    if not replacement or count == 1:  # The first to arrive in a race, where each waits for an exponential time.
        speeds = weights / weights.amax(-1, keepdim=True) / _exponential(weights.shape)
        return speeds.argmax(-1, keepdim=True) if count == 1 else speeds.topk(count).indices
    # A search by halves for the first running total above the draw, which needs no memory for each pair of them.
    totals, size = weights.cumsum(-1), weights.shape[-1]
    draws = _uniform([*weights.shape[:-1], count]) * totals[..., -1:]
    found = torch.zeros_like(draws, dtype=torch.int64)
    for bit in reversed(range(int(min(upper_bound(size), 2**_BITS)).bit_length())):
        tried = (found + 2**bit).clamp(max=size - 1)
        found = tried.where(totals.gather(-1, (tried - 1).clamp(min=0)) <= draws, found)
    return found
