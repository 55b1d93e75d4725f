"""torchvision's operators. They are declared by name, so that only a model which has them needs torchvision."""

import functools
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from pomona.backends.decompositions.registry import fail_unless, optional, widened
from pomona.backends.fx.fused_ops import SURVIVORS
from pomona.backends.fx.shapes import upper_bound


@optional("torchvision.nms.default")
def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    order = scores.argsort(descending=True, stable=True)
    left, top, right, bottom = widened(boxes)[order].unbind(1)
    areas, places = (right - left) * (bottom - top), torch.arange(order.shape[0], dtype=torch.int32)

    def shared(low: Tensor, high: Tensor) -> Tensor:
        return (high[:, None].minimum(high) - low[:, None].maximum(low)).clamp(min=0)

    common = shared(left, right) * shared(top, bottom)
    hides = (common / (areas[:, None] + areas - common) > iou_threshold) & (places[:, None] < places)
    return order[SURVIVORS(hides)]


def _taps(at: Tensor, size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """The two elements around each position, and their weights. One that lies outside weighs nothing."""
    below = at.floor()
    for place, weight in ((below, 1 - (at - below)), (below + 1, at - below)):
        inside = (place >= 0) & (place < size)
        yield place.where(inside, 0).int().clamp(0, size - 1), weight.where(inside, 0)


def _sampled(images: Tensor, image: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """Bilinear samples of [images, channels, height, width]. The coordinates broadcast, and channels come last."""
    *_, height, width = images.shape
    pixels = images.permute(0, 2, 3, 1)
    corners = itertools.product(_taps(y, height), _taps(x, width))
    first, *rest = (pixels[image, row, column] * (a * b)[..., None] for (row, a), (column, b) in corners)
    return sum(rest, first)


def _positions(start: Tensor, step: Tensor, bins: int, grid: Tensor, samples: Tensor, size: int) -> Tensor:
    """[boxes, bins, samples]. One within a pixel of the image moves onto it, and any other far outside."""
    at = start + torch.arange(bins)[:, None] * step + (samples + 0.5) * step / grid
    return at.clamp(0, size - 1).where((at >= -1) & (at <= size) & (samples < grid), -2)


def _averaging(start: Tensor, step: Tensor, bins: int, size: int) -> Tensor:
    """[boxes, bins, size]: what each pixel adds to a bin that has a sample for every pixel of its width."""
    grid = step.ceil().clamp(min=1)
    # Samples are over half a pixel apart, so only this many of them, from the first that can, touch the image.
    first = ((-1 - start - torch.arange(bins)[:, None] * step) * grid / step - 1).floor().where(grid > 1, 0)
    at = _positions(start, step, bins, grid, first.clamp(min=0) + torch.arange(2 * size + 6), size)
    shares = at.new_zeros(at.shape[0], bins, size)
    for place, weight in _taps(at, size):
        shares = shares.scatter_add(2, place.long(), weight)
    return (shares / grid).where(step > 0, 0)


@optional("torchvision.roi_align.default")
def roi_align(x: Tensor, rois: Tensor, scale: float, rows: int, columns: int, ratio: int, aligned: bool) -> Tensor:
    images, (count, _, height, width) = widened(x), x.shape
    fail_unless((rois[:, 0] >= 0) & (rois[:, 0] < count), "roi_align: a box names an image that the batch lacks")
    image = rois[:, 0].int().clamp(0, count - 1)
    left, top, right, bottom = (widened(rois)[:, 1:, None, None] * scale - (0.5 if aligned else 0)).unbind(1)
    down, across = (span if aligned else span.clamp(min=1) for span in (bottom - top, right - left))
    if ratio <= 0:  # The count of samples differs from box to box, but an average is a matmul along each axis.
        by_row, by_column = (
            _averaging(top, down / rows, rows, height),
            _averaging(left, across / columns, columns, width),
        )
        by_row = (by_row[:, :, None] * (image[:, None] == torch.arange(count))[:, None, :, None]).flatten(2)
        stacked = images.permute(0, 2, 1, 3).reshape(count * height, -1)
        lines = (by_row @ stacked).unflatten(2, (-1, width)).transpose(1, 2)
        return (lines @ by_column.mT[:, None]).to(x.dtype).contiguous()
    grid, samples = images.new_full((), ratio), torch.arange(ratio)
    y = _positions(top, down / rows, rows, grid, samples, height).flatten(1)
    at = _positions(left, across / columns, columns, grid, samples, width).flatten(1)
    values = _sampled(images, image[:, None, None], y[:, :, None], at[:, None])
    values = values.unflatten(2, (columns, ratio)).sum(3).unflatten(1, (rows, ratio)).sum(2) / ratio**2
    return values.permute(0, 3, 1, 2).to(x.dtype).contiguous()


def _bins(start: Tensor, end: Tensor, count: int, size: int) -> tuple[Tensor, Tensor]:
    """[boxes, count] twice: the first pixel of each bin, and how many it has."""
    step, bins = (end - start + 1).clamp(min=1) / count, torch.arange(count)
    first, last = ((at + start).clamp(0, size).int() for at in ((bins * step).floor(), ((bins + 1) * step).ceil()))
    return first, last - first


def _running_maxima(x: Tensor, axis: int) -> Tensor:
    """Along a new first axis: the largest of the 1, 2, 4 and so on elements that start at each place."""
    levels, places = [x], torch.arange(x.shape[axis], dtype=torch.int32)
    while 2 ** len(levels) <= min(upper_bound(x.shape[axis]), 2**24):
        later = (places + 2 ** (len(levels) - 1)).clamp(max=x.shape[axis] - 1)
        levels.append(levels[-1].maximum(levels[-1].index_select(axis, later)))
    return torch.stack(levels)


def _covering(first: Tensor, length: Tensor, levels: int, size: int) -> tuple[Tensor, list[Tensor]]:
    """The level of `_running_maxima`, and the two places in it, whose stretches together are a bin."""
    widths = torch.stack([first.new_full((), 2**level) for level in range(levels)])
    level = ((widths <= length[..., None]).sum(-1, dtype=torch.int32) - 1).clamp(min=0)
    return level, [place.clamp(0, size - 1) for place in (first, first + length - widths[level])]


@optional("torchvision.roi_pool.default")
def roi_pool(x: Tensor, rois: Tensor, scale: float, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """Four lookups give a bin's maximum, whatever its size. The second result serves only the backward pass."""
    (count, _, height, width), lowest = x.shape, torch.finfo(x.dtype).min
    fail_unless((rois[:, 0] >= 0) & (rois[:, 0] < count), "roi_pool: a box names an image that the batch lacks")
    image, corners = rois[:, 0].int().clamp(0, count - 1)[:, None, None], widened(rois)[:, 1:, None] * scale
    left, top, right, bottom = (corners.sign() * (corners.abs() + 0.5).floor()).unbind(1)
    (y, down), (at, across) = _bins(top, bottom, rows, height), _bins(left, right, columns, width)
    pixels = x.where(x > lowest, lowest).permute(0, 2, 3, 1)  # Eager passes over a NaN.
    maxima = _running_maxima(_running_maxima(pixels, -2), -3)
    y_level, ys = _covering(y[:, :, None], down[:, :, None], maxima.shape[0], height)
    x_level, xs = _covering(at[:, None], across[:, None], maxima.shape[1], width)
    largest = functools.reduce(torch.maximum, (maxima[y_level, x_level, image, i, j] for i in ys for j in xs))
    result = largest.where(((down[:, :, None] > 0) & (across[:, None] > 0))[..., None], 0).permute(0, 3, 1, 2)
    return result.contiguous(), torch.zeros(result.shape, dtype=torch.int32)


@optional("torchvision.deform_conv2d.default")
def deform_conv2d(x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *options: int) -> Tensor:
    stride, padding, dilation, (groups, offset_groups, use_mask) = options[:2], options[2:4], options[4:6], options[6:]
    (batch, channels, *extent), kernel, sizes = x.shape, weight.shape[2:], offset.shape[2:]
    taps, images, points = kernel[0] * kernel[1], batch * offset_groups, sizes[0] * sizes[1]
    shifts = widened(offset).reshape(images, taps, 2, points)
    coordinates = []
    for axis, (tap, point) in enumerate(zip(_grid(*kernel), _grid(*sizes), strict=True)):
        coordinates.append(tap[:, None] * dilation[axis] + point * stride[axis] - padding[axis] + shifts[:, :, axis])
    grouped = widened(x).reshape(images, channels // offset_groups, *extent)
    values = _sampled(grouped, torch.arange(images)[:, None, None], *coordinates)
    values = values * mask.reshape(images, taps, points, 1) if use_mask else values
    patches = values.permute(0, 3, 1, 2).reshape(batch, groups, channels // groups * taps, points)
    y = widened(weight).reshape(groups, weight.shape[0] // groups, -1) @ patches
    return (y.reshape(batch, weight.shape[0], *sizes) + bias[:, None, None]).to(x.dtype)


def _grid(height: int, width: int) -> tuple[Tensor, Tensor]:
    """The row and the column of each place, in order."""
    places = torch.arange(height * width, dtype=torch.int32)
    return places // width, places % width
