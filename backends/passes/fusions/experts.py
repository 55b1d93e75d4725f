"""Fuses a matmul with gathered weights, so that the weights are read where they lie."""

import torch
from torch.fx import Node

from pomona.backends.fx.fused_ops import GATHER_MM
from pomona.backends.fx.nodes import (
    INDEX_DTYPES,
    MATMULS,
    PERMUTES,
    TRANSPOSES,
    arguments,
    aten,
    overloads,
    permutation,
    val,
)
from pomona.backends.fx.shapes import same_size
from pomona.backends.passes.engine import RulePass
from pomona.backends.passes.patterns import Call, Match, Tensor, fusion
from pomona.backends.passes.rewriter import Rewriter

_SWAP = [0, 2, 1]
_GATHERED = Call(overloads("index.Tensor"), Tensor("weights"), [Tensor("chosen")], name="gather") | Call(
    overloads("index_select"), Tensor("weights"), 0, Tensor("chosen"), name="gather"
)
_WEIGHTS = _GATHERED | Call(PERMUTES | TRANSPOSES, _GATHERED, name="swapped", where=lambda n: permutation(n) == _SWAP)


@fusion(Call(MATMULS, Tensor("rows"), _WEIGHTS) | Call(MATMULS, _WEIGHTS, Tensor("columns")))
def fuse_gathered_matmul(rewriter: Rewriter, match: Match) -> Node | None:
    is_mirrored = match.get("rows") is None  # (w @ x) is (x.T @ w.T).T
    x, weights, chosen = match["columns" if is_mirrored else "rows"], match["weights"], match["chosen"]
    if [val(each).ndim for each in (x, weights, chosen)] != [3, 3, 1] or not val(x).is_floating_point():
        return None
    if val(chosen).dtype not in INDEX_DTYPES or not same_size(val(x).shape[0], val(chosen).shape[0]):
        return None
    if "dim" in arguments(match["gather"]):  # index_select takes no negative index, so send one out of range.
        is_negative = rewriter.emit(aten.lt.Scalar, chosen, 0)
        chosen = rewriter.emit(aten.masked_fill.Scalar, chosen, is_negative, torch.iinfo(torch.int32).max)

    def swapped(node: Node, wanted: bool) -> Node:
        return rewriter.emit(aten.permute.default, node, _SWAP) if wanted else node

    weights = swapped(weights, is_mirrored != (match.get("swapped") is not None))
    return swapped(rewriter.emit(GATHER_MM, swapped(x, is_mirrored), weights, chosen), is_mirrored)


class FuseExpertsPass(RulePass):
    """Turns `x @ weights[chosen]`, either way round, into `pomona::gather_mm`."""

    rules = (fuse_gathered_matmul,)
