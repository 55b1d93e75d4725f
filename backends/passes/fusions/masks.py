"""Drops the terms of an attention mask that hide nothing. transformers builds one into every encoder."""

from functools import partial, reduce

import torch
from torch.fx import Node

from pomona.backends.fx.nodes import EXPANDS, SDPA, arguments, aten, is_tensor, op_of, operand, overloads, val
from pomona.backends.passes.engine import RulePass, rule
from pomona.backends.passes.fusions.attention import REARRANGING, with_rows
from pomona.backends.passes.rewriter import Rewriter

AND = overloads("logical_and", "bitwise_and.Tensor", "__and__.Tensor", "mul.Tensor")
_ONES = overloads("ones", "new_ones", "ones_like")


def _terms(rewriter: Rewriter, mask: Node) -> list[Node]:
    """What all has to hold. Each broadcasts to the mask."""
    node = rewriter.origin(mask, lambda each: op_of(each) in EXPANDS)
    if rewriter.producer(node, AND) and all(is_tensor(x) and val(x).dtype == torch.bool for x in node.args):
        return [term for part in node.all_input_nodes for term in _terms(rewriter, part)]
    return [node]


def _elements(rewriter: Rewriter, node: Node) -> Node:
    """A tensor that holds each element of `node`."""

    def keeps_them(each: Node) -> bool:
        adds_nothing = op_of(each) is aten.add.Tensor and isinstance(each.args[1], int) and each.args[1] == 0
        return op_of(each) in REARRANGING or adds_nothing

    return rewriter.origin(node, keeps_them)


def _hides_nothing(rewriter: Rewriter, term: Node) -> bool:
    term = _elements(rewriter, term)
    if rewriter.constants.is_known(term):
        return bool((rewriter.constants.value(term) == (val(term).dtype == torch.bool)).all())
    if rewriter.producer(term, {aten.ge.Scalar}) and val(term).dtype == torch.bool and term.args[1] == 0:
        places = rewriter.producer(_elements(rewriter, operand(term)), {aten.arange.default})
        return places is not None and val(places).dtype == torch.int64
    return val(term).dtype == torch.bool and rewriter.producer(term, _ONES) is not None


@rule({SDPA}, exact=False)
def trim_mask(rewriter: Rewriter, node: Node) -> Node | None:
    given = arguments(node)
    if given["attn_mask"] is None:
        return None
    terms = _terms(rewriter, given["attn_mask"])
    kept = [term for term in terms if not _hides_nothing(rewriter, term)]
    if len(kept) == len(terms):
        return None
    mask = with_rows(rewriter, reduce(partial(rewriter.emit, aten.logical_and.default), kept) if kept else None)
    operands = (given[name] for name in ("query", "key", "value"))
    options = {name: given[name] for name in ("scale", "enable_gqa")}
    return rewriter.emit(SDPA, *operands, mask, given["dropout_p"], given["is_causal"], **options)


class TrimMasksPass(RulePass):
    """Gives attention no mask where it hides nothing, and a mask of padding with one row for all queries."""

    rules = (trim_mask,)
