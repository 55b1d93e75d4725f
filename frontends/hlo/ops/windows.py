"""Reductions over sliding windows: pooling, running sums, and any other reducer."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from pomona.frontends.hlo.builder import Builder
from pomona.frontends.hlo.ops.reductions import (
    MAX,
    MAX_ONE_BY_ONE,
    SUM,
    Reducer,
    familiar_reducers,
    inputs_and_initials,
    rounds_each_step,
    with_initial,
)
from pomona.frontends.hlo.ops.shapes import dilated, flipped, padded, window_padding
from pomona.frontends.hlo.program import Op
from pomona.frontends.hlo.translator import Translator, lowering
from pomona.frontends.hlo.values import Value, aten, others

Step = Callable[[list[Value], list[Value]], list[Value]]


@dataclass(frozen=True)
class Window:
    """How the window moves along one axis."""

    size: int
    stride: int
    dilation: int
    padding: list[int]
    count: int  # of positions

    def elements(self, x: Value, axis: int, offset: int) -> Value:
        """The element at this offset of the window, for each position."""
        start = offset * self.dilation
        return x.slice(axis, start, start + (self.count - 1) * self.stride + 1, self.stride)


@lowering("reduce_window")
def reduce_window(g: Translator, op: Op, *operands: Value) -> list[Value]:
    (inputs, initials), block, shape = inputs_and_initials(op, operands), op.regions[0], op.result.shape
    if not inputs[0].size:
        return [initial.expand(shape) for initial in initials]
    ones = [1] * len(shape)
    fields = (op.get(name, ones) for name in ("window_dimensions", "window_strides", "window_dilations"))
    windows = [Window(*axis) for axis in zip(*fields, window_padding(op, len(shape)), shape, strict=True)]
    # XLA skips padding and holes, and uses the initial value once, so they are filled with what has no effect.
    reducers = familiar_reducers(g, block)
    fills = [r.neutral(g, x.dtype) for r, x in zip(reducers, inputs, strict=True)] if reducers else initials
    inputs = [dilated(g, x, fill, op.get("base_dilations", ones)) for x, fill in zip(inputs, fills, strict=True)]
    count = math.prod(window.size for window in windows)
    if reducers and len(inputs) == 1 and not (reducers == [SUM] and rounds_each_step(inputs[0], count)):
        fast = _running_sum(g, reducers[0], inputs[0], windows) or _pool(g, reducers[0], inputs[0], windows)
        if fast:
            return [with_initial(g, reducers[0], fast, initials[0])]

    def step(x: list[Value], y: list[Value]) -> list[Value]:
        return g.apply(block, *x, *y)

    inputs = [padded(g, x, fill, [w.padding for w in windows]) for x, fill in zip(inputs, fills, strict=True)]
    totals = [initial.expand(shape) for initial in initials]
    if count > MAX_ONE_BY_ONE:
        for axis, window in enumerate(windows):
            inputs = _by_doubling(step, inputs, axis, window)
        return step(totals, inputs)
    for offsets in itertools.product(*(range(window.size) for window in windows)):
        parts = inputs
        for axis, (window, offset) in enumerate(zip(windows, offsets, strict=True)):
            parts = [window.elements(x, axis, offset) for x in parts]
        totals = step(totals, parts)
    return totals


def _by_doubling(step: Step, runs: list[Value], axis: int, window: Window) -> list[Value]:
    """Reduce along one axis from runs of 1, 2, 4... elements, one for each bit of the window's size."""
    totals: list[Value] = []
    for length in (2**bit for bit in range(window.size.bit_length())):
        if length > 1:
            shift, size = length // 2 * window.dilation, runs[0].shape[axis]
            runs = step([x.slice(axis, 0, size - shift) for x in runs], [x.slice(axis, shift, size) for x in runs])
        if window.size & length:
            parts = [window.elements(x, axis, window.size % length) for x in runs]
            totals = step(totals, parts) if totals else parts
    return totals


def _moving_axes(windows: list[Window]) -> list[int]:
    return [axis for axis, w in enumerate(windows) if w.size > 1 or w.stride > 1 or any(w.padding)]


def _running_sum(g: Builder, reducer: Reducer, x: Value, windows: list[Window]) -> Value | None:
    axes = _moving_axes(windows)
    if reducer is not SUM or len(axes) != 1:
        return None
    window, size = windows[axes[0]], x.shape[axes[0]]
    if (window.size, window.stride, window.dilation) != (size, 1, 1) or sorted(window.padding) != [0, size - 1]:
        return None
    backwards = axes if window.padding[1] else []
    return flipped(g, g(aten.cumsum.default, flipped(g, x, backwards), axes[0], dtype=x.dtype), backwards)


def _pool(g: Builder, reducer: Reducer, x: Value, windows: list[Window]) -> Value | None:
    axes = _moving_axes(windows)
    if reducer not in (MAX, SUM) or not x.dtype.is_floating_point or not 1 <= len(axes) <= 2:
        return None
    if any(windows[axis].dilation > 1 for axis in axes):
        return None
    rest = others(x.rank, axes)
    plane = [Window(1, 1, 1, [0, 0], 1)] * (2 - len(axes)) + [windows[axis] for axis in axes]
    images = x.merge(rest[:1], rest[1:], axes[:-1], axes[-1:])
    # PyTorch pads both sides alike, by at most half a window, and the rest is done first.
    even = [max(min(*w.padding, w.size // 2), 0) for w in plane]
    uneven = [(w.padding[0] - n, w.padding[1] - n) for w, n in zip(plane, even, strict=True)]
    images = padded(g, images, reducer.neutral(g, x.dtype), [(0, 0), (0, 0), *uneven])
    sizes, strides = [w.size for w in plane], [w.stride for w in plane]
    if reducer is MAX:
        pooled = g(aten.max_pool2d.default, images, sizes, strides, even)
    else:
        pooled = g(aten.avg_pool2d.default, images, sizes, strides, even) * math.prod(sizes)
    shape = [window.count for window in windows]
    return pooled.reshape([shape[axis] for axis in rest + axes]).place(rest + axes, shape)
