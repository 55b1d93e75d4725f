"""Resizing and grid sampling, as weighted sums of gathered neighbours."""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from pomona.backends.decompositions.registry import along, aten, decomposition, widened
from pomona.backends.table import Expansion
from pomona.errors import PomonaError

Factors: TypeAlias = Sequence[float | None] | None  # A resize is given by its sizes, or by these.


def _cubic(distance: Tensor, a: float) -> Tensor:
    """Keys' cubic convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return torch.where(distance <= 1, near, torch.where(distance < 2, far, 0))


def _taps(source: Tensor, cubic: bool) -> tuple[Tensor, Tensor]:
    """The positions around each of `source`, as floats, and their weights. A new first axis lists them."""
    offsets = torch.arange(-1, 3, dtype=source.dtype) if cubic else torch.arange(2, dtype=source.dtype)
    positions = source.floor() + along(offsets, -source.dim() - 1)
    distance = (positions - source).abs()
    return positions, _cubic(distance, -0.75) if cubic else 1 - distance


def _index(position: Tensor, size: int) -> Tensor:
    return position.clamp(0, size - 1).int().clamp(0, size - 1)  # The second clamp catches NaN.


def _ratio(size: int, count: int, factor: float | None, align_corners: bool, dtype: torch.dtype) -> Tensor:
    """How far the source moves for each output, rounded as eager rounds it."""
    if align_corners:
        return torch.scalar_tensor(size - 1, dtype=dtype) / torch.scalar_tensor(count - 1, dtype=dtype).clamp(min=1)
    if factor:
        return torch.scalar_tensor(1 / factor, dtype=dtype)
    return torch.scalar_tensor(size, dtype=dtype) / torch.scalar_tensor(count, dtype=dtype)


def _axes(x: Tensor, sizes: Sequence[int] | None, factors: Factors) -> list[tuple[int, int, float | None]]:
    """(axis, output size, scale factor) for each axis that is resized."""
    rank = x.dim() - 2
    factors = [*(factors or ()), *[None] * rank][:rank]
    sizes = sizes or [_scaled(size, factor) for size, factor in zip(x.shape[2:], factors, strict=True)]
    return list(zip(range(-rank, 0), sizes, factors, strict=True))


def _scaled(size: int, factor: Any) -> int:
    return size * int(factor) if factor == int(factor) else torch.sym_int(size * factor)


def _nearest(x: Tensor, sizes: Sequence[int] | None, factors: Factors, *, shift: float) -> Tensor:
    for axis, count, factor in _axes(x, sizes, factors):
        size, outputs = x.shape[axis], torch.arange(count, dtype=torch.float32)
        source = (outputs + shift) * _ratio(size, count, factor, False, torch.float32)
        if not shift and factor and factor != int(factor):  # Eager disregards the factor for these two sizes.
            whole = torch.scalar_tensor(count, dtype=torch.float32) / size
            source = torch.where((whole == 1) | ((whole == 2) & (x.dim() == 4)), outputs / whole, source)
        x = x.index_select(axis, _index(source.floor(), size))
    return x


def _interpolated(
    x: Tensor, sizes: Sequence[int] | None, align_corners: bool, factors: Factors, *, cubic: bool, smooth: bool
) -> Tensor:
    if not x.dtype.is_floating_point:
        raise PomonaError("Eager resizes integer images in a fixed-point arithmetic of its own. Cast to float first.")
    result = widened(x)
    for axis, count, factor in reversed(_axes(x, sizes, factors)):
        size, outputs = x.shape[axis], torch.arange(count, dtype=result.dtype)
        ratio = _ratio(size, count, factor, align_corners, result.dtype)
        if smooth:
            result = (result.movedim(axis, -1) @ _antialiasing(size, outputs, ratio, cubic)).movedim(-1, axis)
            continue
        source = outputs * ratio if align_corners else (outputs + 0.5) * ratio - 0.5
        if factor and not cubic:  # Eager copies an axis whose size stays.
            source = torch.where(torch.scalar_tensor(size) == count, outputs, source)
        positions, weights = _taps(source if cubic else source.clamp(min=0), cubic)
        taps = zip(_index(positions, size), along(weights, axis), strict=True)
        result = functools.reduce(torch.add, (result.index_select(axis, index) * weight for index, weight in taps))
    return result.to(x.dtype)


def _antialiasing(size: int, outputs: Tensor, ratio: Tensor, cubic: bool) -> Tensor:
    """[size, count]: the filter, widened where the image shrinks."""
    inputs = torch.arange(size, dtype=outputs.dtype)[:, None]
    distance = (inputs + 0.5 - (outputs + 0.5) * ratio).abs() / ratio.clamp(min=1)
    weights = _cubic(distance, -0.5) if cubic else (1 - distance).clamp(min=0)
    return weights / weights.sum(0)


def _declare(name: str, resize: Expansion) -> None:
    """The `vec` overload takes a list of scale factors, and the default one takes them one by one."""
    packet, leading = getattr(aten, name), 2 if "nearest" in name else 3
    decomposition(packet.vec)(resize)
    decomposition(packet.default)(lambda *args: resize(*args[:leading], args[leading:]))


for _rank in (1, 2, 3):
    _declare(f"upsample_nearest{_rank}d", functools.partial(_nearest, shift=0))
    _declare(f"_upsample_nearest_exact{_rank}d", functools.partial(_nearest, shift=0.5))
for _name in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d"):
    _declare(f"upsample_{_name}", functools.partial(_interpolated, cubic="cubic" in _name, smooth=False))
for _name in ("bilinear2d", "bicubic2d"):
    _declare(f"_upsample_{_name}_aa", functools.partial(_interpolated, cubic="cubic" in _name, smooth=True))

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _padded(position: Tensor, size: Any, padding: int, align_corners: bool) -> Tensor:
    if padding == _REFLECTION:
        low, span = (0, torch.sym_max(size - 1, 1)) if align_corners else (-0.5, size)
        distance = (position - low).abs()
        position = span - (distance - (distance / (2 * span)).floor() * (2 * span) - span).abs() + low
    return position if padding == _ZEROS else position.clamp(0, size - 1)


@decomposition(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    # Each is [corners, batch, points], and gains corners with each axis.
    places, weights = grid.new_zeros(1, 1, 1, dtype=torch.int32), widened(grid.new_ones(1, 1, 1))
    inside = grid.new_ones(1, 1, 1, dtype=torch.bool)
    for size, coordinate in zip(x.shape[2:], reversed(widened(grid).flatten(1, -2).unbind(-1)), strict=True):
        source = (coordinate + 1) * ((size - 1) / 2) if align_corners else (coordinate + 1) * (size / 2) - 0.5
        if mode == _BICUBIC:
            at, weight = _taps(source, True)
            at = _padded(at, size, padding, align_corners)
        else:
            source = _padded(source, size, padding, align_corners)
            at, weight = (
                (source.round()[None], torch.ones_like(source)[None]) if mode == _NEAREST else _taps(source, False)
            )
        places = (places[:, None] * size + _index(at, size)).flatten(0, 1)
        weights = (weights[:, None] * weight).flatten(0, 1)
        inside = (inside[:, None] & ((at >= 0) & (at < size))).flatten(0, 1)
    values = widened(x).flatten(2).transpose(1, 2)[torch.arange(x.shape[0])[:, None], places]
    result = torch.where(inside[..., None], values * weights[..., None], 0).sum(0)
    return result.transpose(1, 2).unflatten(2, grid.shape[1:-1]).to(x.dtype).contiguous()
