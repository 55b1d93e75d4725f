"""Attention and rotary position embeddings, on MLX's fused kernels."""

import math

import torch

from pomona.backends.decompositions.registry import wide
from pomona.backends.fx.fused_ops import CACHED_ATTENTION, ROPE_AT
from pomona.backends.mlx.ir.graph import Graph, broadcast_shapes, floor_div, numel
from pomona.backends.mlx.ir.values import Shape, Size, Value
from pomona.backends.mlx.ops.indexing import within
from pomona.backends.mlx.table import aten, lowering
from pomona.backends.reasons import Kind
from pomona.backends.table import Unsupported


@lowering(aten.scaled_dot_product_attention.default)
def attention(
    g: Graph,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    ends_align: bool = False,
    sinks: Value | None = None,
) -> Value:
    """With `ends_align`, a causal mask ends at the lower right, as MLX's does. Eager's starts at the upper left."""
    if dropout_p:
        raise Unsupported("its dropout is random", Kind.RANDOM)
    rank, (query, factor) = max(query.ndim, key.ndim, value.ndim), _unscaled(g, query)
    q, k, v = (g.with_rank(x, 4) for x in (query, key, value))
    mask = None if attn_mask is None else g.with_rank(attn_mask, 4)
    batch = broadcast_shapes(*(x.shape[:-3] for x in (q, k, v)))
    heads = broadcast_shapes(*(x.shape[-3:-2] for x in (q, k, v)))[0]
    key_heads = broadcast_shapes(k.shape[-3:-2], v.shape[-3:-2])[0]
    shape = (*batch, heads, q.shape[-2], v.shape[-1])[-rank:]
    if any(size not in (1, key_heads) for size in (k.shape[-3], v.shape[-3])):
        raise Unsupported("its keys and values have different numbers of heads")
    if 0 in (*shape, k.shape[-2], k.shape[-1]):
        raise Unsupported("it is empty", Kind.EMPTY)
    q, k, v = _batched(g, q, batch, heads), _batched(g, k, batch, key_heads), _batched(g, v, batch, key_heads)
    if mask is not None:
        mask = _batched(g, mask, batch if numel(mask.shape[:-3]) != 1 else mask.shape[:-3], mask.shape[-3])
        if mask.dtype not in (torch.bool, q.dtype):  # Made narrower, it could overflow.
            q, k, v, mask = (x.to(wide(query.dtype)) for x in (q, k, v, mask))
        mask = scalable(g, mask)
    scale = factor * (q.shape[-1] ** -0.5 if scale is None else scale)

    def attend(mask: Value | None, causal: bool = False) -> Value:
        name, more = ("attention", ()) if sinks is None else ("attention_with_sinks", (sinks,))
        return g.emit(name, q, k, v, scale, causal, mask, *more, dtype=q.dtype, shape=(*q.shape[:-1], v.shape[-1]))

    if is_causal and q.shape[2] != k.shape[2] and not ends_align:
        grid = (1, 1, q.shape[2], k.shape[2])
        result = attend(g.positions(grid, 3) <= g.positions(grid, 2))
    elif mask is None or _hides_no_row(attn_mask):
        result = attend(mask, is_causal and mask is None)
    else:
        result = _with_dead_rows_zero(g, attend(mask), mask)
    return g.reshape(result, shape)


def _unscaled(g: Graph, x: Value) -> tuple[Value, float]:
    """`x` as an array and a factor for the kernel to apply. Only a power of two up to 1 is sure to change nothing."""
    if view := x.made_by("reshape") or x.made_by("transpose"):
        source, factor = _unscaled(g, view[0])
        viewed = g.reshape(source, x.shape) if x.made_by("reshape") else g.transpose(source, view[1])
        return viewed, factor
    source, by = x.made_by("multiply") or (x, x)
    factor = float(by.constant) if by.constant is not None and not by.ndim and by is not source else math.nan
    return (source, factor) if factor <= 1 and math.frexp(factor)[0] == 0.5 else (x, 1)


def _with_dead_rows_zero(g: Graph, result: Value, mask: Value) -> Value:
    """Eager gives zeros for a row that the mask hides whole."""
    alive = g.reduce("any", mask if mask.dtype == torch.bool else mask.ne(-math.inf), [3])

    def zeroed() -> list[Value]:
        """With the tokens before the heads, as the kernel stores it and the next matmul wants it."""
        test, rows = (g.move_axis(x, 1, 2) for x in (alive, result))
        return [
            g.move_axis(g.emit("where", test, rows, g.cast(0, rows.dtype), dtype=rows.dtype, shape=rows.shape), 1, 2)
        ]

    if not (mask.host_computable and mask.shape[2] == 1 != result.shape[2]):
        return zeroed()[0]
    # A mask of padding is so small that the host can tell, once for all layers.
    return g.cond(g.item(g.reduce("all", alive, range(4), keep=False)), lambda: [result], zeroed)[0]


def scalable(g: Graph, mask: Value) -> Value:
    """Metal multiplies an added mask by log2(e), so the lowest float overflows, and a row of them gives NaN.

    This halves the steps below -2**126. Entries that low absorb any score, so only their order counts, and that stays.
    """
    if mask.dtype not in (torch.float32, torch.bfloat16):
        return mask
    return g.maximum(mask, mask * 0.5 - 2.0**125)


def _batched(g: Graph, x: Value, batch: Shape, heads: Size) -> Value:
    """`x` with one batch axis and this many heads."""
    return g.reshape(g.broadcast(x, (*batch, heads, *x.shape[-2:])), (numel(batch), heads, *x.shape[-2:]))


def _hides_no_row(mask: Value | None) -> bool:
    known = mask.constant if mask else None
    return known is not None and bool((known if known.dtype == torch.bool else known != -math.inf).any(-1).all())


@lowering(CACHED_ATTENTION)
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
) -> Value:
    """The host reads which slots any query sees. Where those are all that a causal mask shows, none is needed."""
    count, slots = q.shape[-2], k.shape[-2]
    final = g.minimum(g.maximum(g.reduce("max", last, range(last.ndim), keep=False), 0), slots - 1)
    start, stop = 0, g.item(final) + 1
    is_causal = last.eq(g.positions((count, 1), 0) + g.cast(final - (count - 1), torch.int32))
    if first is not None:
        start = g.item(g.minimum(g.maximum(g.reduce("min", first, range(first.ndim), keep=False), 0), final))
        is_causal = is_causal & (first <= start)
    k, v = (_slots(g, x, start, stop) for x in (k, v))

    def shown() -> Value:
        numbers = g.arange(stop - start) + start
        bounded = last >= numbers if first is None else (last >= numbers) & (first <= numbers)
        if mask is None:
            return bounded
        return bounded & (g.slice(mask, mask.ndim - 1, start, stop) if mask.shape[-1:] == (slots,) else mask)

    if softcap is not None or (sinks is not None and sinks.dtype != q.dtype):
        return _written_out(g, q, k, v, shown(), scale, softcap, sinks)
    if mask is not None:
        return attention(g, q, k, v, shown(), scale=scale, sinks=sinks)
    is_causal = is_causal & (last >= start)
    (result,) = g.cond(
        g.item(g.reduce("all", is_causal, range(is_causal.ndim), keep=False)),
        lambda: [attention(g, q, k, v, is_causal=True, scale=scale, ends_align=True, sinks=sinks)],
        lambda: [attention(g, q, k, v, shown(), scale=scale, sinks=sinks)],
    )
    return result


def _slots(g: Graph, x: Value, start: Size, stop: Size) -> Value:
    """MLX is lazy. So where only a cache is read, and not what is joined to it, the two are never copied together."""
    axis, joined = x.ndim - 2, x.made_by("concatenate")
    if not joined or joined[1] != axis:
        return g.slice(x, axis, start, stop)
    cache = joined[0][0]
    cuts = (lambda each=each: [g.slice(each, axis, start, stop)] for each in (cache, x))
    return g.cond(stop <= cache.shape[axis], *cuts)[0]


def _written_out(
    g: Graph, q: Value, k: Value, v: Value, shown: Value, scale: float | None, cap: float | None, sinks: Value | None
) -> Value:
    """No kernel caps the scores. The heads that share keys are stacked, so that those are not repeated."""
    count, slots = q.shape[-2], k.shape[-2]
    stacked = (*k.shape[:-2], floor_div(q.shape[-3], k.shape[-3]) * count)
    scores = g.matmul(g.reshape(q, (*stacked, q.shape[-1])), g.move_axis(k, -1, -2)).to(torch.float32)
    scores = g.reshape(scores, (*q.shape[:-1], slots)) * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = g.where(shown, scores if cap is None else g.tanh(scores / cap) * cap, -math.inf)
    if sinks is not None:
        column = g.broadcast(g.reshape(sinks.to(torch.float32), (*sinks.shape, 1, 1)), (*q.shape[:-1], 1))
        scores = g.concatenate([scores, column], q.ndim - 1)
    weights = g.slice(
        g.emit("softmax", scores, q.ndim - 1, dtype=scores.dtype, shape=scores.shape), q.ndim - 1, 0, slots
    )
    return g.reshape(g.matmul(g.reshape(weights.to(v.dtype), (*stacked, slots)), v), (*q.shape[:-1], v.shape[-1]))


def _offsets(g: Graph, positions: Value) -> Value:
    """The kernel counts in 32 bits, so a call with a position beyond them fails."""
    narrow = g.underlying(positions).made_by("astype")
    if positions.dtype == torch.int64 and not (narrow and narrow[0].dtype == torch.int32):
        positions = within(g, positions, -(2**31), 2**31, "RoPE", "position", "MLX's kernel, which ends at")
    return g.cast(positions, torch.int32)


@lowering(ROPE_AT)
def rope_at(g: Graph, x: Value, positions: Value, inv_freq: Value, scale: float) -> Value:
    """MLX's kernel counts on from one offset for each batch, so every token becomes a batch of its own."""
    batch, heads, length, width = x.shape
    rotated = 2 * inv_freq.shape[0]
    tokens = g.reshape(g.move_axis(x, 2, 1), (batch * length, heads, 1, width))
    offsets = g.reshape(g.broadcast(_offsets(g, positions), (batch, length)), [batch * length])
    known = inv_freq.constant
    periods = g.reciprocal(inv_freq) if known is None else g.once(("periods", inv_freq), lambda: g.constant(1 / known))
    y = g.emit("rope", tokens, rotated, offsets, periods, dtype=x.dtype, shape=tokens.shape)
    if scale != 1:
        y = g.cast(y, torch.float32) * g.where(g.arange(width) < rotated, g.scalar(scale, torch.float32), 1)
    return g.move_axis(g.reshape(y, (batch, length, heads, width)), 1, 2)
