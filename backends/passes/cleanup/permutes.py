"""Rules for transposes and permutes."""

from torch.fx import Node

from pomona.backends.fx.nodes import PERMUTES, TRANSPOSES, arguments, aten, is_copy, op_of, operand, permutation
from pomona.backends.passes.engine import RulePass, rule
from pomona.backends.passes.rewriter import Rewriter


def _permute_like(rewriter: Rewriter, node: Node, source: Node, order: list[int]) -> Node:
    op = aten.permute_copy.default if is_copy(op_of(node)) else aten.permute.default
    return rewriter.emit(op, source, order, like=node)


@rule(TRANSPOSES | PERMUTES)
def spell_as_permute(rewriter: Rewriter, node: Node) -> Node | None:
    order = permutation(node)
    if op_of(node) in PERMUTES and list(arguments(node)["dims"]) == order:
        return None
    return _permute_like(rewriter, node, operand(node), order)


@rule(TRANSPOSES | PERMUTES)
def compose_permutes(rewriter: Rewriter, node: Node) -> Node | None:
    inner = rewriter.producer(operand(node), TRANSPOSES | PERMUTES)
    # A view of a copy has strides and storage that no single operator gives.
    if inner is None or (is_copy(op_of(inner)) and not is_copy(op_of(node))):
        return None
    first = permutation(inner)
    return _permute_like(rewriter, node, operand(inner), [first[axis] for axis in permutation(node)])


@rule(TRANSPOSES | PERMUTES)
def drop_identity_permute(rewriter: Rewriter, node: Node) -> Node | None:
    order = permutation(node)
    return operand(node) if order == sorted(order) else None


class CanonicalizePermutePass(RulePass):
    """Writes every transpose as a permute with no negative axis."""

    rules = (spell_as_permute,)


class CollapsePermutePass(RulePass):
    """Composes chains of permutes and transposes, and drops those that move nothing."""

    rules = (drop_identity_permute, compose_permutes)
