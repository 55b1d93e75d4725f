"""Attention: softmax(q . k * scale + bias, under a mask) . v, in any arrangement of axes."""

import functools
import math
from dataclasses import dataclass

import torch

from pomona.frontends.hlo.builder import Builder
from pomona.frontends.hlo.idioms.products import coefficient, factors
from pomona.frontends.hlo.values import Value, aten

DOT = "dot"  # the origin of a product over one axis


@dataclass(frozen=True)
class Scores:
    """where(mask, query . key * scale + bias, fill). The query and the key have one more axis, the last."""

    query: Value
    key: Value
    scale: float
    bias: Value | None
    mask: Value
    fill: float


def attention(g: Builder, weights: Value, value: Value) -> Value | None:
    """The sum of `weights * value` over their last axis, which is the keys', if the weights are attention's."""
    keys = weights.rank - 1
    softmax = _uncast(weights)
    logits = softmax.made_by(aten.softmax.int)
    if not logits or softmax.axes[keys] != softmax.term.args[1] or not value.dtype.is_floating_point:
        return None
    if (scores := _scores(g, logits[0])) is None:
        return None
    query, key = scores.query, scores.key
    shared = [
        axis for axis in range(keys) if axis in softmax.varying and (axis in key.varying or axis in value.varying)
    ]
    own = [axis for axis in range(keys) if axis in softmax.varying and axis not in shared]
    features = [axis for axis in range(keys) if axis not in softmax.varying]
    if keys in query.varying:
        return None
    # Of the axes that only the query has, one is the positions and the others are heads that share a key.
    queries = sorted(own, key=lambda axis: (axis in scores.mask.varying, weights.shape[axis]))[-1:]
    grouped = [axis for axis in own if axis not in queries]
    batch, heads = shared[:-1], shared[-1:]
    rows = (batch, heads + grouped, queries)

    query, key, value = _uncast(query, widening=True), _uncast(key, widening=True), _uncast(value, widening=True)
    bias = scores.bias and _uncast(scores.bias, widening=True)
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in (query, key, value, bias) if x])
    if not all(x.dtype.is_floating_point for x in (query, key)):
        return None
    q = query.to(dtype).merge(*rows, [keys + 1])
    k = key.to(dtype).merge(batch, heads, [keys], [keys + 1])
    v = value.to(dtype).merge(batch, heads, [keys], features)
    mask, bias = _merge_sparing(scores.mask, *rows, [keys]), bias and _merge_sparing(bias.to(dtype), *rows, [keys])
    result = _masked_attention(g, q, k, v, mask, bias, scores)
    order = [*batch, *heads, *grouped, *queries, *features]
    return result.reshape([weights.shape[axis] for axis in order]).place(order, weights.shape[:keys])


def _masked_attention(
    g: Builder, q: Value, k: Value, v: Value, mask: Value, bias: Value | None, scores: Scores
) -> Value:
    """For a row with every key masked, PyTorch gives zeros. XLA weighs the keys alike, or with -inf gives NaN."""
    attend = functools.partial(g, aten.scaled_dot_product_attention.default, scale=scores.scale)
    if q.shape[1] != k.shape[1]:
        attend = functools.partial(attend, enable_gqa=True)
    if bias is None:
        live = g.reduce(aten.any.dims, mask.compact(), [3])
        defined = live if scores.fill == -math.inf else g.scalar(True, torch.bool)
        mask |= ~live
        arguments = [] if mask.scalar else [None, 0.0, True] if _is_causal(mask, q, k) else [mask.compact()]
    else:
        live = g.reduce(aten.any.dims, (mask & (bias > -math.inf)).compact(), [3]) | (mask.scalar is True)
        fill = max(scores.fill, torch.finfo(bias.dtype).min) if scores.fill > -math.inf else scores.fill
        bias = g.where(mask, bias, fill).compact()
        defined, arguments = g.reduce(aten.any.dims, bias.differs(-math.inf), [3]), [bias]
    return g.where(defined, attend(g.where(live, q, 0), k, v, *arguments), math.nan)


def _is_causal(mask: Value, q: Value, k: Value) -> bool:
    """Only a square mask counts, because the delegates align any other differently."""
    if mask.term.known is None or mask.varying != [2, 3] or q.shape[2] != k.shape[2]:
        return False
    square = mask.term.builder.whole(mask.pick([2, 3])).known
    return square is not None and torch.equal(square, torch.ones_like(square).tril())


def _scores(g: Builder, x: Value) -> Scores | None:
    x, mask, fill = _uncast(x), g.scalar(True, torch.bool).expand(x.shape), None
    while choice := x.made_by(aten.where.self):
        keeps, x, other = choice if choice[2].scalar is not None else (~choice[0], choice[2], choice[1])
        # The fill must be so low that it leaves a masked key no weight at all.
        if other.scalar is None or not other.scalar <= max(-1e9, torch.finfo(x.dtype).min / 2):
            return None
        if fill not in (None, other.scalar):
            return None
        x, mask, fill = _uncast(x), mask & keeps, other.scalar
    pair = x.made_by(aten.add.Tensor)
    for scaled, bias in [(pair[0], pair[1]), (pair[1], pair[0])] if pair else [(x, None)]:
        scale, parts = coefficient(factors(_uncast(scaled)))
        if len(parts) == 1 and not parts[0].divides and (operands := _uncast(parts[0].value).made_by(DOT)):
            query, key = sorted(operands, key=lambda operand: x.rank - 1 in operand.varying)
            return Scores(query, key, scale, bias, mask, -math.inf if fill is None else fill) if scale > 0 else None
    return None


def _uncast(x: Value, *, widening: bool = False) -> Value:
    """Look through a cast between floats. A narrowing one only rounds, which XLA too may skip inside a fusion."""
    source = x.made_by(aten._to_copy.default)
    if not source or not source[0].dtype.is_floating_point or not x.dtype.is_floating_point:
        return x
    return x if widening and source[0].dtype.itemsize >= x.dtype.itemsize else source[0]


def _merge_sparing(x: Value, *groups: list[int]) -> Value:
    """Merge axes, leaving at size 1 each group along which `x` does not vary."""
    varying = [group if set(group) & set(x.varying) else [] for group in groups]
    return x.merge(*varying)
