"""Pooling and resizing, where Core AI has a kernel that matches PyTorch. The shared decompositions do the rest."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pomona.backends.coreai.ir.bindings import ops, tensor_type, unsigned
from pomona.backends.coreai.ir.graph import Graph
from pomona.backends.coreai.ir.values import Size, Value, larger
from pomona.backends.coreai.resolvers import resolve
from pomona.backends.coreai.table import aten, floats_only, is_static, lowering
from pomona.backends.decompositions.registry import PerAxis, each_axis
from pomona.backends.private.of_torch import OpOverload
from pomona.backends.table import Condition


def _batched(rank: int) -> Condition:
    def condition(x: Tensor, *options: object) -> str | None:
        return floats_only(x) or (None if x.ndim == rank + 2 and is_static(options) else "it has no batch dimension")

    return condition


def _max_pool(rank: int, op: Callable[..., object]) -> Callable[..., Value]:
    def emit(
        g: Graph,
        x: Value,
        kernel: PerAxis,
        stride: PerAxis = (),
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
    ) -> Value:
        options = [each_axis(each, rank) for each in (kernel, stride or kernel, dilation)]
        widths: list[tuple[Size, Size]] = []
        for dim, (pad, size, step, gap) in enumerate(zip(each_axis(padding, rank), *options, strict=True), 2):
            # Core AI rounds up differently, so pad for exactly the windows that PyTorch takes.
            length, reach = g.size(x, dim), gap * (size - 1) + 1
            last = larger(length + 2 * pad - reach + step - 1, 0) // step if ceil_mode else 0
            last = last - (last * step >= length + pad) if ceil_mode else 0
            widths.append((pad, larger(last * step + reach - length - pad, 0) if ceil_mode else pad))
        padded = g.pad(x, widths, -math.inf)
        return g.wrap(op(tensor_type(g.result_shape, x.dtype), padded.ir, *map(unsigned, options), False), x.dtype)

    return emit


lowering(aten.max_pool2d.default, when=_batched(2))(_max_pool(2, ops.maxpool2d))
lowering(aten.max_pool3d.default, when=_batched(3))(_max_pool(3, ops.maxpool3d))


def _declare_average(rank: int, op: OpOverload) -> None:
    def condition(
        x: Tensor,
        kernel: PerAxis,
        stride: PerAxis = (),
        padding: PerAxis = 0,
        ceil: bool = False,
        count_pad: bool = True,
        *rest: object,
    ) -> str | None:
        if ceil or (not count_pad and any(each_axis(padding, rank))):
            return "the composite divides every window by the same count"
        return _batched(rank)(x, kernel, stride)

    @lowering(op, when=condition)
    def average(
        g: Graph, x: Value, kernel: PerAxis, stride: PerAxis = (), padding: PerAxis = 0, *rest: object
    ) -> Value:
        options = [each_axis(each, rank) for each in (kernel, stride or kernel, padding)]
        # The composite keeps a window's sum in the type of its input, where that of halves overflows.
        return resolve(g, op, x.to(torch.float32), *options, False, True, *rest[2:])


_declare_average(2, aten.avg_pool2d.default)
_declare_average(3, aten.avg_pool3d.default)


def _divides_evenly(x: Tensor, size: Sequence[int]) -> str | None:
    even = x.ndim == 4 and is_static(list(x.shape[2:]), size) and all(size)
    even = even and not any(whole % part for whole, part in zip(x.shape[2:], size, strict=True))
    return floats_only(x) or (None if even else "its windows differ in size")


@lowering(aten._adaptive_avg_pool2d.default, when=_divides_evenly)
def adaptive_average(g: Graph, x: Value, size: Sequence[int]) -> Value:
    window = [whole // part for whole, part in zip(x.shape[2:], size, strict=True)]
    return resolve(g, aten.avg_pool2d.default, x.to(torch.float32), window, window, [0, 0], False, True)


def _whole_multiple(x: Tensor, size: Sequence[int], *options: Sequence[float] | bool | None) -> str | None:
    """At other scales Core AI and PyTorch round a source position differently."""
    if x.ndim != 4 or not is_static(size, list(x.shape[2:])) or options[0] is True:
        return "Core AI's kernel matches only static images, without aligned corners"
    given = options[-1]
    scales = given if isinstance(given, Sequence) else [new / old for new, old in zip(size, x.shape[2:], strict=True)]
    return floats_only(x) or (None if all(scale % 1 == 0 for scale in scales) else "its scale is not a whole number")


for _op in (aten.upsample_nearest2d.vec, aten.upsample_bilinear2d.vec):
    lowering(_op, when=_whole_multiple)(lambda g, x, *options, op=_op: resolve(g, op, x, *options))
