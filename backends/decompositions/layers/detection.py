"""torchvision's operators. They are declared by name, so that only a model which has them needs torchvision."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from pomona.backends.decompositions.registry import fail_unless, optional, widened
from pomona.backends.fx.fused_ops import SURVIVORS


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
    if ratio <= 0:  # The count of samples differs from box to box, but an average is a product along each axis.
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
