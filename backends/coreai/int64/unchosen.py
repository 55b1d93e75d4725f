"""Keeps an integer that is made of a meaningless float, and that `where` then passes over, from needing 64 bits."""

import torch
from torch.fx import Node

from pomona.backends.coreai.int64 import roles
from pomona.backends.coreai.int64.bounds import name_of
from pomona.backends.coreai.int64.narrowing import LIMITS, DtypeBounds
from pomona.backends.fx.nodes import CASTS, aten, is_tensor, op_of, operand, overloads, readers, val
from pomona.backends.fx.shapes import same_shape
from pomona.backends.passes import Rewriter, RulePass, rule

_LIMIT = LIMITS[-1]
_POINTWISE = {"add", "sub", "mul", "neg", "clamp", "clamp_min", "clamp_max", "minimum", "maximum"}


def _path(rewriter: Rewriter, node: object) -> list[Node]:
    """The calls from the cast of a float up to `node`, if they work element by element and serve nothing else."""
    if not isinstance(node, Node) or not rewriter.is_free(node) or getattr(val(node), "dtype", None) != torch.int64:
        return []
    if sum(name_of(reader) != "full_like" for reader in readers(node)) != 1:
        return []
    if op_of(node) in CASTS and val(operand(node)).is_floating_point():
        return [node] if op_of(operand(node)) is not aten.hardtanh.default else []  # As this rule leaves it.
    if name_of(node) not in _POINTWISE and op_of(node) not in overloads("min.other", "max.other"):
        return []
    paths = (_path(rewriter, source) for source in node.all_input_nodes if is_tensor(source))
    return next(([*path, node] for path in paths if path), [])


@rule(overloads("where.self", "where.ScalarSelf", "where.ScalarOther"), required=True)
def mask_before_cast(rewriter: Rewriter, node: Node) -> Node | None:
    """As in the logarithm of a distance of 0, in T5's buckets. What is chosen is an index, and is checked."""
    test = operand(node)
    for branch, is_first in zip(node.args[1:], (True, False), strict=True):
        path = _path(rewriter, branch)
        if not path or not rewriter.is_free(node) or not same_shape(val(path[0]).shape, val(node).shape):
            continue
        if val(operand(path[0])).dtype == torch.float64:
            continue
        if "serving" not in rewriter.memo:
            rewriter.memo["serving"] = roles.serving(rewriter.graph, DtypeBounds())
        if node not in rewriter.memo["serving"]:
            continue
        unchosen = rewriter.emit(aten.logical_not.default, test) if is_first else test
        x = rewriter.emit(aten.masked_fill.Scalar, rewriter.cast(operand(path[0]), torch.float32), unchosen, 0)
        safe = rewriter.emit(aten.hardtanh.default, x, -_LIMIT, _LIMIT)
        fits = rewriter.emit(aten.all.default, rewriter.emit(aten.eq.Tensor, safe, x))
        rewriter.emit(aten._assert_async.msg, fits, f"an index that is made of a float is within {_LIMIT}")
        copies = {operand(path[0]): safe}  # Made again, because the test may come later in the graph than they do.
        for step in sorted({*path, *(each for inner in path[:-1] for each in readers(inner))}):
            with rewriter.graph.inserting_before(node):
                copy = rewriter.graph.node_copy(step)
            for old, new in copies.items():
                copy.replace_input_with(old, new)
            copies[step] = copy
        node.replace_input_with(path[-1], copies[path[-1]])
        return node
    return None


class MaskUnchosenIntegersPass(RulePass):
    rules = (mask_before_cast,)
