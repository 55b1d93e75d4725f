"""Pooling, one axis at a time: a window's maximum or sum is that of its rows'."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pomona.backends.decompositions.registry import PerAxis, along, aten, decomposition, each_axis, widened

_MOST_SLICES = 8  # A wider window is gathered and reduced.


@dataclass
class _Windows:
    """The sliding windows along one axis, which counts from the end."""

    axis: int
    size: int
    ceil: bool
    kernel: int
    stride: int
    pad: int
    dilation: int

    def __post_init__(self) -> None:
        reach = self.dilation * (self.kernel - 1) + 1
        self.right = self.pad + self.stride - 1 if self.ceil else self.pad
        self.count: Any = (self.pad + self.size + self.right - reach) // self.stride + 1
        if self.ceil:  # The last window has to start before the right padding.
            self.count = torch.sym_min(self.count, (self.size + self.pad - 1) // self.stride + 1)

    def starts(self) -> Tensor:
        return torch.arange(self.count) * self.stride - self.pad

    def places(self) -> Tensor:
        """[count, kernel]: the index of each element of each window, which may lie in the padding."""
        return self.starts()[:, None] + torch.arange(self.kernel) * self.dilation

    def reduce(self, x: Tensor, combine: Callable[..., Tensor], reduce: Callable[..., Tensor]) -> Tensor:
        """`x` has its padding."""
        if self.kernel > _MOST_SLICES or not isinstance(self.size, int):
            return reduce(_gathered(x, self.axis, self.places() + self.pad), self.axis)
        span = (self.count - 1) * self.stride + 1
        starts = range(0, self.kernel * self.dilation, self.dilation)
        return functools.reduce(combine, (aten.slice(x, self.axis, i, i + span, self.stride) for i in starts))


def _padded(x: Tensor, windows: Sequence[_Windows], fill: float) -> Tensor:
    widths = [width for axis in reversed(windows) for width in (axis.pad, axis.right)]
    return functional.pad(x, widths, value=fill) if any(widths) else x


def _gathered(x: Tensor, axis: int, places: Tensor) -> Tensor:
    """`x` with one axis replaced by the two of `places`. The second of them is then at `axis`."""
    return aten.index(x, [*[None] * (x.dim() + axis), places])


def _windows(x: Tensor, rank: int, ceil: bool, kernel: PerAxis, stride: PerAxis, *rest: PerAxis) -> list[_Windows]:
    options = zip(*(each_axis(option, rank) for option in (kernel, stride or kernel, *rest)), strict=True)
    return [_Windows(axis, x.shape[axis], ceil, *row) for axis, row in enumerate(options, -rank)]


def _first_maxima(x: Tensor, places: Sequence[Tensor]) -> Tensor:
    """The flat index of each window's first maximum, or last NaN. `places` has [count, width] for each axis."""
    found = torch.zeros_like(x, dtype=torch.int32)
    stride = 1
    for axis, spots in zip(range(-1, -len(places) - 1, -1), reversed(places), strict=True):
        size = x.shape[axis]
        valid, spots = along((spots >= 0) & (spots < size), axis), spots.clamp(0, size - 1)
        candidates = _gathered(found, axis, spots) + along((spots * stride).int(), axis)
        windows = _gathered(x, axis, spots).masked_fill(~valid, _lowest(x))
        x, stride = windows.amax(axis), stride * size
        first = candidates.masked_fill(~(valid & (windows == x.unsqueeze(axis))), 2**31 - 1).amin(axis)
        last_nan = candidates.masked_fill(windows == windows, -1).amax(axis)
        found = torch.where(last_nan >= 0, last_nan, first)
    return found.long()


def _lowest(x: Tensor) -> float:
    return -math.inf if x.dtype.is_floating_point else torch.iinfo(x.dtype).min


def _max_pool(
    rank: int,
    x: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis = (),
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    windows = _windows(x, rank, ceil_mode, kernel_size, stride, padding, dilation)
    values = _padded(x, windows, _lowest(x))
    for axis in windows:
        values = axis.reduce(values, torch.maximum, torch.amax)
    return values, _first_maxima(x, [axis.places() for axis in windows])  # Dropped, unless the model reads them.


def _avg_pool(
    rank: int,
    x: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis = (),
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    windows = _windows(x, rank, ceil_mode, kernel_size, stride, padding, 1)
    total = _padded(widened(x), windows, 0)
    divisor: Tensor | int = 1
    for axis in windows:
        total = axis.reduce(total, torch.add, torch.sum)
        margin = axis.pad if count_include_pad else 0
        if margin == axis.right:
            divisor = divisor * axis.kernel
        else:
            starts = axis.starts()
            counts = (starts + axis.kernel).clamp(max=axis.size + margin) - starts.clamp(min=-margin)
            divisor = divisor * along(counts.to(total.dtype), axis.axis)
    rounding = None if x.dtype.is_floating_point else "trunc"
    return torch.div(total, divisor_override or divisor, rounding_mode=rounding).to(x.dtype)


def _adaptive_places(size: int, count: int) -> Tensor:
    """[count, width]: the indices in each window, and -1 where a window is shorter than the widest."""
    outputs = torch.arange(count)
    starts, ends = outputs * size // count, ((outputs + 1) * size + count - 1) // count
    width = size // count if isinstance(size % count, int) and size % count == 0 else size // count + 2
    places = starts[:, None] + torch.arange(width)
    return places.masked_fill(places >= ends[:, None], -1)


@decomposition(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def adaptive_avg_pool(x: Tensor, output_size: Sequence[int]) -> Tensor:
    result = widened(x)
    for axis, count in enumerate(output_size, -len(output_size)):
        places = _adaptive_places(x.shape[axis], count)
        windows = _gathered(result, axis, places.clamp(min=0)).masked_fill(along(places < 0, axis), 0)
        result = windows.sum(axis) / along((places >= 0).to(result.dtype).sum(1), axis)
    return result.to(x.dtype)


@decomposition(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def adaptive_max_pool(x: Tensor, output_size: Sequence[int]) -> tuple[Tensor, Tensor]:
    places = [_adaptive_places(x.shape[axis], count) for axis, count in enumerate(output_size, -len(output_size))]
    values = x
    for axis, spots in enumerate(places, -len(places)):
        values = _gathered(values, axis, torch.where(spots < 0, spots[:, :1], spots)).amax(axis)
    return values, _first_maxima(x, places)


@decomposition(aten.max_pool2d_with_indices_backward.default)
def max_pool_gradient(gradient: Tensor, x: Tensor, *options: Any) -> Tensor:
    return torch.zeros_like(x).flatten(-2).scatter_add(-1, options[-1].flatten(-2), gradient.flatten(-2)).view(x.shape)


decomposition(aten.max_pool2d_with_indices.default)(functools.partial(_max_pool, 2))
decomposition(aten.max_pool3d_with_indices.default)(functools.partial(_max_pool, 3))
decomposition(aten.avg_pool2d.default)(functools.partial(_avg_pool, 2))
decomposition(aten.avg_pool3d.default)(functools.partial(_avg_pool, 3))
