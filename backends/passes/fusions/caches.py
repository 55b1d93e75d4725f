"""Finds attention over a KV cache, and replaces its mask by the first and last slot that each query sees."""

import math
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch.fx import Node

from pomona.backends.fx.fused_ops import CACHED_ATTENTION
from pomona.backends.fx.nodes import (
    CASTS,
    EXPANDS,
    INDEX_DTYPES,
    MATMULS,
    SDPA,
    arguments,
    aten,
    base_of,
    is_reshape,
    is_tensor,
    on_last_axis,
    op_of,
    operand,
    overloads,
    val,
)
from pomona.backends.fx.shapes import is_last_axis, is_one, is_static, same_shape, same_size
from pomona.backends.passes.cleanup.casts import is_widening
from pomona.backends.passes.engine import RulePass, rule
from pomona.backends.passes.fusions.attention import WHERE, transposed
from pomona.backends.passes.fusions.grouped_heads import unrepeated
from pomona.backends.passes.fusions.masks import AND
from pomona.backends.passes.patterns import Call, Match, Number, Tensor, fusion
from pomona.backends.passes.rewriter import Rewriter

_OR = overloads("logical_or", "bitwise_or.Tensor", "__or__.Tensor")
_NOT = overloads("logical_not", "bitwise_not")
# Each comparison as `a + gap <= b`: the place of `a` among its operands, and the gap.
_COMPARISONS = {aten.le.Tensor: (0, 0), aten.lt.Tensor: (0, 1), aten.ge.Tensor: (1, 0), aten.gt.Tensor: (1, 1)}
_CAT, _SOFTMAX = overloads("cat"), overloads("softmax.int", "_softmax")


class _Shown(NamedTuple):
    """A bool mask, as the terms that all have to hold. They broadcast to it, and a bound has one slot a row."""

    last: tuple[Node, ...] = ()
    first: tuple[Node, ...] = ()
    others: tuple[Node, ...] = ()


def _width(node: Node) -> int | torch.SymInt:
    return val(node).shape[-1] if val(node).ndim else 1


def _keeps_rows(node: Node) -> bool:
    """Whether `node` only adds or drops axes of size 1 before the last."""
    if not is_reshape(node) or not val(node).ndim or not val(operand(node)).ndim:
        return False
    before, after = ([n for n in val(x).shape[:-1] if not is_one(n)] for x in (operand(node), node))
    return same_shape([*before, _width(operand(node))], [*after, _width(node)])


def _taken_apart(rewriter: Rewriter, mask: Node, slots: int | torch.SymInt, negated: bool = False) -> _Shown:
    node, found = rewriter.origin(mask), None
    op, sources = op_of(node), node.all_input_nodes
    if op and rewriter.is_free(node) and same_size(_width(node), slots):
        of_masks = all(is_tensor(x) and val(x).dtype == torch.bool for x in arguments(node).values())
        if op in (_OR if negated else AND) and of_masks:
            parts = zip(*(_taken_apart(rewriter, x, slots, negated) for x in sources), strict=True)
            found = _Shown(*(sum(each, ()) for each in parts))
        elif op in EXPANDS or (op in _NOT and of_masks):
            found = _taken_apart(rewriter, operand(node), slots, negated != (op in _NOT))
        elif _keeps_rows(node):
            inner = _taken_apart(rewriter, operand(node), slots, negated)
            found = _Shown(*(tuple(_viewed_like(rewriter, x, node) for x in each) for each in inner))
        elif op in _COMPARISONS:
            found = _compared(rewriter, node, negated)
        elif op is aten.index.Tensor and not negated:
            found = _looked_up(rewriter, node)
    if found and (found.last or found.first):
        return found
    return _Shown(others=(rewriter.emit(aten.logical_not.default, mask) if negated else mask,))


def _viewed_like(rewriter: Rewriter, term: Node, view: Node) -> Node:
    """A term of the operand of `view`, with the same axes of size 1 dropped and added."""
    before, after = val(operand(view)).shape[:-1], val(view).shape[:-1]
    while val(term).ndim <= len(before):
        term = rewriter.emit(aten.unsqueeze.default, term, 0)
    if dropped := [axis for axis, size in enumerate(before) if is_one(size)]:
        term = rewriter.emit(aten.squeeze.dims, term, dropped)
    for axis in (axis for axis, size in enumerate(after) if is_one(size)):
        term = rewriter.emit(aten.unsqueeze.default, term, axis)
    return term


def _compared(rewriter: Rewriter, node: Node, negated: bool) -> _Shown | None:
    """For the numbers of the slots against one number a row, as in `arange(n) <= positions[:, None]`."""
    place, gap = _COMPARISONS[op_of(node)]
    place, gap = (1 - place, 1 - gap) if negated else (place, gap)
    low, high = (list(arguments(node).values())[each] for each in (place, 1 - place))
    for slots, bound, shift in ((low, high, -gap), (high, low, gap)):
        is_bound = is_tensor(bound) and val(bound).dtype in INDEX_DTYPES and is_one(_width(bound))
        if is_bound and _counts_slots(rewriter, slots):
            moved = rewriter.emit(aten.add.Scalar, bound, shift) if shift else bound
            return _Shown(last=(moved,)) if slots is low else _Shown(first=(moved,))
    return None


def _counts_slots(rewriter: Rewriter, node: Node) -> bool:
    node = rewriter.origin(node, lambda each: op_of(each) in EXPANDS or _keeps_rows(each))
    if val(node).dtype not in INDEX_DTYPES:
        return False
    if not rewriter.constants.is_known(node):
        return op_of(node) is aten.arange.default
    if val(node).numel() < 2:
        return False
    return bool((rewriter.constants.value(node) == torch.arange(_width(node))).all())


def _looked_up(rewriter: Rewriter, node: Node) -> _Shown | None:
    """For the rows that positions pick from a constant lower triangle, as in `causal[None, None, positions]`."""
    if not rewriter.constants.is_known(source := operand(node)):
        return None
    *skipped, rows = arguments(node)["indices"]
    table = rewriter.constants.value(source)
    is_matrix = len(skipped) == table.ndim - 2 and table.numel() == table.shape[-2:].numel()
    if any(skipped) or not is_matrix or val(rows).dtype not in INDEX_DTYPES or table.triu(1).any():
        return None
    # Indexing keeps what it did for the table: it counts a negative position from the end, and checks the range.
    numbers = rewriter.emit(aten.arange.default, table.shape[-2])
    last = rewriter.emit(aten.unsqueeze.default, rewriter.emit(aten.index.Tensor, numbers, [rows]), -1)
    return _Shown(last=(last,), others=() if torch.equal(table, torch.ones_like(table).tril()) else (node,))


def _is_cache(rewriter: Rewriter, keys: Node) -> bool:
    """Whether `keys` come from a buffer, through views, writes and the like. Other keys may follow those."""
    if joined := rewriter.producer(rewriter.origin(keys), _CAT):
        parts, axis = (arguments(joined)[name] for name in ("tensors", "dim"))
        return axis in (-2, val(keys).ndim - 2) and _is_cache(rewriter, parts[0])
    slots = val(keys).shape[-2]
    keys, program = base_of(keys), rewriter.constants.program
    is_buffer = program is not None and keys.name in program.graph_signature.inputs_to_buffers
    return is_buffer and is_static([slots]) and 1 < slots <= val(keys).numel()


def _joined(rewriter: Rewriter, shown: _Shown) -> list[Node | None]:
    ops = aten.minimum.default, aten.maximum.default, aten.logical_and.default
    return [reduce(partial(rewriter.emit, op), terms) if terms else None for op, terms in zip(ops, shown, strict=True)]


def _attended(rewriter: Rewriter, q: Node, k: Node, v: Node, mask: Node, *options: object) -> Node | None:
    if not val(q).ndim == val(k).ndim == val(v).ndim >= 3 or not same_shape(val(k).shape[:-1], val(v).shape[:-1]):
        return None
    heads, (key_heads, slots) = val(q).shape[-3], val(k).shape[-3:-1]
    if not is_static([heads, key_heads]) or not key_heads or heads % key_heads or val(mask).dtype != torch.bool:
        return None
    if not same_shape(val(q).shape[:-3], val(k).shape[:-3]) or not _is_cache(rewriter, k):
        return None
    shown = _taken_apart(rewriter, mask, slots)
    return rewriter.emit(CACHED_ATTENTION, q, k, v, *_joined(rewriter, shown), *options) if shown.last else None


@rule({SDPA}, exact=False)
def attend_over_cache(rewriter: Rewriter, node: Node) -> Node | None:
    given = arguments(node)
    if given["attn_mask"] is None or given["dropout_p"] or given["is_causal"]:
        return None
    return _attended(rewriter, *(given[name] for name in ("query", "key", "value", "attn_mask", "scale")))


def _drops_last(node: Node) -> bool:
    return on_last_axis(node) and [arguments(node)[name] or 0 for name in ("start", "end", "step")] == [0, -1, 1]


_MATMUL = Call(MATMULS, Tensor("query"), Tensor("keys"), name="matmul")
_WIDE = Call(CASTS, _MATMUL) | _MATMUL
_SCALED = _WIDE * Number("scale") | _WIDE
_CAPPED = Call(overloads("tanh"), _SCALED / Number("cap")) * Number("cap") | _SCALED
_MASKED = Call(WHERE, Tensor("shown"), _CAPPED, -math.inf, name="scores")
_WITH_SINKS = Call(_CAT, [_MASKED, Call(EXPANDS, Tensor("sinks")) | Tensor("sinks")], where=on_last_axis)
_WEIGHTS = Call(_SOFTMAX, _MASKED, where=on_last_axis) | Call(
    {aten.slice.Tensor}, Call(_SOFTMAX, _WITH_SINKS, where=on_last_axis), where=_drops_last
)


@fusion(Call(MATMULS, _WEIGHTS | Call(CASTS, _WEIGHTS), Tensor("values")))
def attend_with_cap_or_sinks(rewriter: Rewriter, match: Match) -> Node | None:
    """PyTorch's attention has neither, so a model writes these out."""
    q, cap, sinks, scores = match["query"], match.get("cap"), match.get("sinks"), val(match["scores"])
    if (cap is None and sinks is None) or cap == 0 or val(q).ndim != 4 or scores.dtype != torch.float32:
        return None
    if not same_shape(scores.shape, val(match["matmul"]).shape) or val(match["values"]).dtype != val(q).dtype:
        return None
    if sinks is not None:
        sinks, heads = rewriter.origin(sinks, is_widening), val(q).shape[1]
        if not any(same_shape(val(sinks).shape, shape) for shape in ((heads, 1, 1), (1, heads, 1, 1))):
            return None
        sinks = rewriter.emit(aten.view.default, sinks, [-1])
    k, v = transposed(rewriter, match["keys"]), match["values"]
    k, v = (unrepeated(rewriter, each) or each for each in (k, v))
    return _attended(rewriter, q, k, v, match["shown"], match.get("scale", 1.0), cap, sinks)


@rule({aten.any.dim}, exact=False)
def find_live_rows(rewriter: Rewriter, node: Node) -> Node | None:
    """Attention that a model writes out asks which rows of its mask show anything. The bounds tell."""
    mask, given = operand(node), arguments(node)
    if val(mask).dtype != torch.bool or not given["keepdim"] or not is_last_axis(given["dim"], val(mask)):
        return None
    if not is_static([_width(mask)]):
        return None
    shown = _taken_apart(rewriter, mask, int(_width(mask)))
    if len(shown.last) != 1 or shown.first or shown.others:
        return None
    return rewriter.emit(aten.ge.Scalar, shown.last[0], 0)


class FuseCachedAttentionPass(RulePass):
    """Turns attention over a buffer into `pomona::cached_attention`, which reads only the slots that a query sees."""

    rules = (attend_over_cache, attend_with_cap_or_sinks, find_live_rows)
