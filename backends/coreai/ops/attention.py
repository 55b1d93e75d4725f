"""Attention and rotary embeddings, as Core AI's composites."""

import math

import torch
from torch import Tensor

from pomona.backends.coreai.ir.bindings import ops
from pomona.backends.coreai.ir.graph import Graph
from pomona.backends.coreai.ir.hiding import hidden_matmul
from pomona.backends.coreai.ir.values import Value
from pomona.backends.coreai.table import aten, floats_only, is_static, lowering
from pomona.backends.fx.fused_ops import CACHED_ATTENTION, ROPE_AT
from pomona.backends.fx.sizes import to_sympy
from pomona.compile_specs.options import Compute


def _fits_composite(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    **options: object,
) -> str | None:
    if dropout_p:
        return "it has dropout"
    if not (q.ndim == k.ndim == v.ndim and q.ndim in (3, 4)):
        return "the composite takes rank 3 or 4"
    if not is_static(
        q.shape[-1], k.shape[-1], v.shape[-1], options.get("scale"), [x.shape[1] for x in (q, k, v) if x.ndim == 4]
    ):
        return "its heads have a dynamic count or size"
    batches, heads = ([to_sympy(x.shape[dim]) for x in (q, k, v)] for dim in (0, -3))
    if len(set(batches)) > 1 or heads[1] != heads[2] or (q.ndim == 4 and heads[0] % heads[1]):
        return "its batches or heads broadcast"
    return floats_only(q)


def causal_mask(g: Graph, q: Value, k: Value) -> Value:
    """PyTorch's, which starts at the upper left. Eager takes no other mask beside it."""
    return g.unsqueeze(g.arange(g.size(q, -2)), 1) >= g.unsqueeze(g.arange(g.size(k, -2)), 0)


def without_dead_rows(g: Graph, mask: Value, dtype: torch.dtype) -> tuple[Value, Value]:
    """An additive mask, and its rows that hide everything. PyTorch gives zeros there, and a softmax gives NaN."""
    hidden = ~mask if mask.dtype == torch.bool else mask.eq(-math.inf)
    dead = hidden.map(ops.all_, [mask.ndim - 1])
    additive = g.where(mask, g.operand(0, dtype), -math.inf) if mask.dtype == torch.bool else mask
    return g.where(dead, 0, additive), dead


@lowering(aten.scaled_dot_product_attention.default, when=_fits_composite)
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
    # Core AI aligns its causal mask to the lower right, which is the same only for a square.
    square = is_causal and q.sizes[-2] == k.sizes[-2]
    return _attend(g, q, k, v, causal_mask(g, q, k) if is_causal and not square else attn_mask, scale, square)


def _over_cache(
    q: Tensor, k: Tensor, v: Tensor, last: Tensor, first: object, mask: object, scale: float | None, *more: object
) -> str | None:
    return _fits_composite(q, k, v, scale=scale)


@lowering(CACHED_ATTENTION, when=_over_cache)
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
    k, v, shown = filled_part(g, k, v, last, first, mask)
    if softcap is None and sinks is None:
        return _attend(g, q, k, v, shown, scale)
    # The composite has neither.
    queries = q.to(torch.float32) * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = _grouped_matmul(g, queries, g.transpose(k.to(torch.float32)))
    scores = g.where(shown, scores if softcap is None else (scores / softcap).map(ops.tanh) * softcap, -math.inf)
    if sinks is not None:
        column = g.broadcast(g.unsqueeze(sinks.to(torch.float32), 1, 2), [*g.sizes(q)[:3], 1])
        scores = g.concat([scores, column], 3)
    weights = g.slice(scores.map(ops.softmax, 3), 3, 0, g.size(k, 2))
    return _grouped_matmul(g, weights, v.to(torch.float32)).to(q.dtype)


def filled_part(
    g: Graph, k: Value, v: Value, last: Value, first: Value | None, mask: Value | None
) -> tuple[Value, Value, Value]:
    """The keys and values that a query may see, and the mask over those."""
    filled = g.filled.get(g.node)

    def cut(x: Value, axis: int) -> Value:
        return x if filled is None or x.shape[axis:][:1] != [k.shape[-2]] else g.slice(x, axis, 0, filled)

    key = "shown", getattr(filled, "raw", filled), k.sizes[-2] or k.ir, *(x and x.ir for x in (last, first, mask))
    if key not in g.memo:  # Every layer has the same one.
        slots = g.arange(g.size(k, -2) if filled is None else filled)
        shown = slots <= last if first is None else (slots <= last) & (slots >= first)
        g.memo[key] = shown if mask is None else shown & cut(mask, -1)
    return cut(k, -2), cut(v, -2), g.memo[key]


def _attend(
    g: Graph, q: Value, k: Value, v: Value, mask: Value | None, scale: float | None, square: bool = False
) -> Value:
    """`square` asks for the causal mask of as many queries as keys."""
    factor = q.shape[-1] ** -0.5 if scale is None else float(scale)
    inputs, dead, width = {"query": q, "key": k, "value": v}, None, v.shape[-1]
    if g.compute != Compute.CPU:  # The GPU's kernel aborts unless values are as wide as queries. Zeros add nothing.
        inputs = {name: g.pad(x, [(0, max(q.shape[-1], width) - x.shape[-1])]) for name, x in inputs.items()}
    if mask is not None:
        key = "mask", mask.ir, q.dtype, q.ndim
        if key not in g.memo:
            g.memo[key] = without_dead_rows(g, g.with_rank(mask, q.ndim), q.dtype)
        inputs["attn_mask"], dead = g.memo[key]
    if q.ndim == 3:
        inputs = {name: g.unsqueeze(value, 1) for name, value in inputs.items()}

    def body(query: Value, key: Value, value: Value, additive: Value | None = None) -> Value:
        dtype = query.dtype
        query, key, value = (each.to(torch.float32) for each in (query, key, value))
        scores = _grouped_matmul(g, query * factor, g.transpose(key))
        if square:
            scores = g.where(causal_mask(g, query, key), scores, -math.inf)
        scores = scores if additive is None else scores + additive
        result = _grouped_matmul(g, scores.map(ops.softmax, 3), value)
        return g.retype(result, [*query.shape[:3], value.shape[3]]).to(dtype)

    attributes = {"is_causal": square, "window_size": 0, "scale": factor}
    result = g.composite("scaled_dot_product_attention", inputs, attributes, body)
    result = g.slice(result, -1, 0, width)
    result = g.squeeze(result, 1) if q.ndim == 3 else result
    return result if dead is None else g.where(dead, 0, result)


def _grouped_matmul(g: Graph, x: Value, y: Value) -> Value:
    """x @ y, where several heads of `x` may share one of `y`. Those are stacked, so that `y` is not repeated."""
    if x.shape[1] == y.shape[1]:
        return x.map(hidden_matmul, y)
    batch, heads, length, width = g.sizes(x)
    stacked = g.reshape(x, [batch, y.shape[1], length * (x.shape[1] // y.shape[1]), width])
    return g.reshape(stacked.map(hidden_matmul, y), [batch, heads, length, g.size(y, 3)])


def _static_width(x: Tensor, positions: Tensor, inv_freq: Tensor, scale: float) -> str | None:
    return None if is_static(x.shape[-1], inv_freq.shape[0], scale) else "its heads have a dynamic size"


def rotation(g: Graph, positions: Value, inv_freq: Value, scale: float, dtype: torch.dtype) -> list[Value]:
    """The cosines and the sines, as [batch, 1, length, frequencies]."""
    key = "angles", positions.ir, inv_freq.ir, scale, dtype  # Every layer has the same ones.
    if key not in g.memo:
        angles = g.unsqueeze(positions.to(torch.float32), 1, 3) * inv_freq
        g.memo[key] = [(angles.map(op) * scale).to(dtype) for op in (ops.cos, ops.sin)]
    return g.memo[key]


def rotated(g: Graph, x: Value, cos: Value, sin: Value, axis: int, half: int) -> Value:
    """Rotate-half along `axis`. Features past those that have an angle pass through."""
    first, second = g.slice(x, axis, 0, half), g.slice(x, axis, half, half)
    rest = [g.slice(x, axis, 2 * half, x.shape[axis] - 2 * half)] if x.shape[axis] > 2 * half else []
    return g.concat([first * cos - second * sin, second * cos + first * sin, *rest], axis)


@lowering(ROPE_AT, when=_static_width)
def rope_at(g: Graph, x: Value, positions: Value, inv_freq: Value, scale: float) -> Value:
    def body(given: Value, cos: Value, sin: Value) -> Value:
        return g.retype(rotated(g, given, cos, sin, -1, inv_freq.shape[0]), given.shape)

    # The composite's own scale and base serve only where it is given no cosines and sines.
    attributes = {"scale": 1.0, "base": 1e4, "dims": 2 * inv_freq.shape[0], "interleaved": False}
    cos, sin = rotation(g, positions, inv_freq, scale, x.dtype)
    # A composite that rotates only part of its input is reported to fall back to the CPU.
    width, rest = 2 * inv_freq.shape[0], x.shape[-1] - 2 * inv_freq.shape[0]
    result = g.composite("rope", {"input": g.slice(x, -1, 0, width), "cos": cos, "sin": sin}, attributes, body)
    return g.concat([result, g.slice(x, -1, width, rest)], -1) if rest else result
