"""Lets attention share key and value heads, where a model repeats them first."""

from torch.fx import Node

from pomona.backends.fx.nodes import EXPANDS, SDPA, arguments, aten, keeps_order, operand, val
from pomona.backends.fx.shapes import is_one, is_static, same_shape, same_size
from pomona.backends.passes.engine import RulePass, rule
from pomona.backends.passes.rewriter import Rewriter


def unrepeated(rewriter: Rewriter, repeated: Node) -> Node | None:
    """The tensor whose heads, each repeated in place, make up `repeated`."""
    *batch, _, length, width = val(repeated).shape
    if node := rewriter.producer(rewriter.origin(repeated), {aten.repeat_interleave.self_int}):
        return operand(node) if arguments(node)["dim"] in (-3, len(batch)) else None

    if not (node := rewriter.producer(rewriter.origin(repeated, keeps_order), EXPANDS)):
        return None
    source = operand(node)
    before, after = val(source).shape, val(node).shape
    if len(before) != len(after) or len(before) < 3 or not is_one(before[-3]):
        return None
    if same_shape(before, (*batch, 1, length, width)) and same_shape(after, val(repeated).shape):
        return source
    if len(before) < 4 or not same_shape(before, (*batch, before[-4], 1, length, width)):
        return None
    if not same_shape(after, (*batch, before[-4], after[-3], length, width)):
        return None
    wanted = (*batch, before[-4], length, width)
    found = rewriter.origin(source, lambda each: keeps_order(each) and not same_shape(val(each).shape, wanted))
    return found if same_shape(val(found).shape, wanted) else rewriter.emit(aten.squeeze.dims, source, [len(batch) + 1])


@rule({SDPA}, exact=False)
def share_heads(rewriter: Rewriter, node: Node) -> Node | None:
    given = arguments(node)
    query, key, value, *rest = (
        given[name] for name in ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
    )
    if not val(query).ndim == val(key).ndim == val(value).ndim >= 3:
        return None
    heads = [val(each).shape[-3] for each in (query, key, value)]
    if not is_static(heads) or heads[1] != heads[2] or not (given["enable_gqa"] or heads[0] == heads[1]):
        return None
    key, value = unrepeated(rewriter, key), unrepeated(rewriter, value)
    if key is None or value is None or not same_size(val(key).shape[-3], val(value).shape[-3]):
        return None
    return rewriter.emit(SDPA, query, key, value, *rest, scale=given["scale"], enable_gqa=True)


class FuseGroupedHeadsPass(RulePass):
    """Drops `repeat_kv` or `repeat_interleave` before attention, and sets `enable_gqa` instead."""

    rules = (share_heads,)
