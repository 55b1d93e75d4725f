"""The layers of a transformer as Apple writes them for the Neural Engine: channels-first, and with no float32."""

import math
from collections.abc import Sequence
from types import NotImplementedType
from typing import TypeAlias

import torch

from pomona.backends.coreai.ir.bindings import ops, unsigned
from pomona.backends.coreai.ir.graph import Graph
from pomona.backends.coreai.ir.hiding import hidden_matmul
from pomona.backends.coreai.ir.sums import Axes, is_long_matmul
from pomona.backends.coreai.ir.values import Value
from pomona.backends.coreai.neural_engine.layouts import along, permute, reshape, swapped
from pomona.backends.coreai.ops.attention import causal_mask, filled_part, rotated, rotation, without_dead_rows
from pomona.backends.coreai.ops.compression import lut_to_dense
from pomona.backends.coreai.table import aten, for_neural_engine
from pomona.backends.decompositions.registry import each_axis
from pomona.backends.fx.fused_ops import CACHED_ATTENTION, ROPE_AT

Form: TypeAlias = Value | NotImplementedType

# The Neural Engine's softmax mishandles -inf. Apple hides a score with this, which leaves room to add a negative one.
_HIDDEN_IN_HALF = -40000.0
_LEAST_NORMAL = 2.0**-14
_MOST_POOLED = 256  # Elements of a window. The shares of more would be subnormal.


@for_neural_engine(aten.linear.default)
def linear(g: Graph, x: Value, weight: Value, bias: Value | None = None) -> Form:
    if is_long_matmul(x.shape[-1]) or (bias is not None and bias.shape != weight.shape[:1]):
        return NotImplemented
    rows = swapped(g.with_rank(x, 2))
    *batch, width, length = rows.shape
    image = g.reshape(rows, [math.prod(batch), width, 1, length])
    result = image.map(ops.conv2d, g.unsqueeze(weight, 2, 3), [1, 1], [1, 1], 1)
    result = result if bias is None else result + g.unsqueeze(bias, 1, 2)
    return reshape(g, swapped(g.reshape(result, [*batch, weight.shape[0], length])), g.result_shape)


@for_neural_engine(torch.ops.coreai.lut_to_dense.default)
def palette(g: Graph, indices: Value, lut: Value, axis: int) -> Form:
    """A matrix is looked up in the shape of a kernel, so that its convolution reads the palette directly."""
    if indices.ndim != 2 or indices.stored is None or lut.stored is None:
        return NotImplemented
    kernel, tables = g.constant(indices.stored[:, :, None, None]), g.constant(lut.stored[:, :, None, None])
    return g.reshape(lut_to_dense(g, kernel, tables, axis), g.result_shape)


def _normalized(x: Value, weight: Value | None, bias: Value | None, eps: float, *, centers: bool) -> Value:
    """Over the last axis. Dividing by the largest element first keeps every square within float16."""

    def compute(stored: Value, axis: int) -> Value:
        g, axes = x.g, Axes({axis: stored.shape[axis]})
        for _ in range(2 if centers else 0):  # The second time takes away what the first mean was rounded by.
            stored = stored - axes.mean(stored)
        largest = stored.map(ops.abs_).map(ops.reduce_max, [axis]).maximum(max(math.sqrt(eps), _LEAST_NORMAL))
        scaled, floor = stored / largest, math.sqrt(eps) / largest
        result = scaled * (axes.mean(scaled * scaled) + floor * floor).map(ops.rsqrt)
        channels = [size if dim == axis else 1 for dim, size in enumerate(stored.shape)]
        result = result if weight is None else result * g.reshape(weight, channels)
        return result if bias is None else result + g.reshape(bias, channels)

    if x.dtype != torch.float16:
        return along(x, -1, lambda stored, axis: compute(stored.to(torch.float32), axis).to(x.dtype))
    return along(x, -1, compute)


@for_neural_engine(aten.rms_norm.default)
def rms_norm(g: Graph, x: Value, shape: Sequence[int], weight: Value | None = None, eps: float | None = None) -> Value:
    return _normalized(x, weight, None, torch.finfo(torch.float32).eps if eps is None else eps, centers=False)


@for_neural_engine(aten.layer_norm.default)
def layer_norm(
    g: Graph,
    x: Value,
    shape: Sequence[int],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn: bool = True,
) -> Form:
    return _normalized(x, weight, bias, eps, centers=True) if len(shape) == 1 else NotImplemented


@for_neural_engine(ROPE_AT)
def rope_at(g: Graph, x: Value, positions: Value, inv_freq: Value, scale: float) -> Value:
    features, (cos, sin) = swapped(x), map(g.transpose, rotation(g, positions, inv_freq, scale, x.dtype))
    return swapped(rotated(g, features, cos, sin, 2, inv_freq.shape[0]))


def _finite(g: Graph, mask: Value, dtype: torch.dtype) -> tuple[Value, Value]:
    """The mask to add to the scores, and 0 for the queries that see nothing, else 1. Both have the queries last."""
    additive, dead = without_dead_rows(g, g.with_rank(mask, 4), dtype)
    if mask.dtype == torch.bool:
        additive = g.where(
            g.with_rank(mask, 4), g.operand(0, dtype), _HIDDEN_IN_HALF if dtype == torch.float16 else -1e30
        )
    elif dtype == torch.float16:  # Softmax does not mind a shift, and after it all that is lower has no weight.
        additive = (additive - additive.map(ops.reduce_max, [3])).maximum(_HIDDEN_IN_HALF)
    return g.transpose(additive.to(dtype)), g.transpose((~dead).to(dtype))


def _head_by_head(g: Graph, q: Value, k: Value, v: Value, mask: Value | None, scale: float | None) -> Value:
    factor, rank = q.shape[-1] ** -0.5 if scale is None else float(scale), q.ndim
    if rank == 3:
        q, k, v = (reshape(g, x, [1, *x.shape]) for x in (q, k, v))
    dtype = torch.float32 if q.dtype == torch.bfloat16 else q.dtype
    key = "finite", mask and mask.ir, dtype
    if key not in g.memo:  # Every layer has the same one.
        g.memo[key] = (None, None) if mask is None else _finite(g, mask, dtype)
    additive, alive = g.memo[key]
    queries, keys, values = swapped(q).to(dtype) * factor, k.to(dtype), swapped(v).to(dtype)
    heads = []
    for head in range(q.shape[1]):
        shared = head // (q.shape[1] // k.shape[1])
        scores = g.slice(keys, 1, shared, 1).map(hidden_matmul, g.slice(queries, 1, head, 1))
        if additive is not None:
            scores = scores + g.slice(additive, 1, head % additive.shape[1], 1)
        heads.append(g.slice(values, 1, shared, 1).map(hidden_matmul, scores.map(ops.softmax, 2)))
    result = g.concat(heads, 1) if alive is None else g.concat(heads, 1) * alive
    return reshape(g, permute(g, result.to(q.dtype), [0, 1, 3, 2]), g.result_shape)


@for_neural_engine(aten.scaled_dot_product_attention.default)
def attention(
    g: Graph,
    q: Value,
    k: Value,
    v: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    return _head_by_head(g, q, k, v, causal_mask(g, q, k) if is_causal else attn_mask, scale)


@for_neural_engine(CACHED_ATTENTION)
def cached_attention(
    g: Graph,
    q: Value,
    k: Value,
    v: Value,
    last: Value,
    first: Value | None,
    mask: Value | None,
    scale: float | None,
    softcap: float | None = None,
    sinks: Value | None = None,
) -> Form:
    if isinstance(g.filled.get(g.node), Value) or softcap is not None or sinks is not None:
        return NotImplemented
    return _head_by_head(g, q, *filled_part(g, k, v, last, first, mask), scale)


@for_neural_engine(aten.avg_pool2d.default)
def average_pool(
    g: Graph, x: Value, kernel: Sequence[int], stride: Sequence[int] = (), padding: Sequence[int] = (0,), *rest: int
) -> Form:
    """Dividing first keeps a window's sum within float16."""
    window, steps, widths = (each_axis(each, 2) for each in (kernel, stride or kernel, padding))
    return _window_sums(g.pad(x, [(n, n) for n in widths]), window, steps, (rest[2:] or [None])[0] or math.prod(window))


@for_neural_engine(aten._adaptive_avg_pool2d.default)
def adaptive_average_pool(g: Graph, x: Value, size: Sequence[int]) -> Form:
    window = [whole // each for whole, each in zip(x.shape[2:], size, strict=True)]
    return _window_sums(x, window, window, math.prod(window))


def _window_sums(x: Value, window: list[int], steps: list[int], divisor: int) -> Form:
    if x.dtype != torch.float16 or math.prod(window) > _MOST_POOLED:
        return NotImplemented
    shrunk = 2 ** math.ceil(math.log2(math.prod(window)))  # A power of 2 rounds nothing.
    return (x / shrunk).map(ops.sumpool2d, unsigned(window), unsigned(steps), unsigned([1, 1])) * (shrunk / divisor)
