"""The rule that merges equal computations."""

import struct
from typing import Any

from torch.fx import Node

from pomona.backends.fx.nodes import arguments
from pomona.backends.passes.engine import RulePass, rule
from pomona.backends.passes.rewriter import Rewriter


def _key(argument: Any) -> object:
    """A key that tells apart what Python calls equal: 1, 1.0 and True, or 0.0 and -0.0."""
    if isinstance(argument, Node) or argument is None:
        return argument
    if isinstance(argument, list | tuple):
        return list, *map(_key, argument)
    if isinstance(argument, float | complex):
        return type(argument), struct.pack("dd", argument.real, argument.imag)
    if isinstance(argument, int | str):
        return type(argument), argument
    return type(argument), id(argument) if hasattr(argument, "shape") else repr(argument)


@rule(None)
def reuse_equal_node(rewriter: Rewriter, node: Node) -> Node | None:
    key = (node.target, _key(list(arguments(node).values())))
    earlier = rewriter.memo.get(key)
    if earlier is not None and not earlier._erased and earlier < node:
        return earlier
    rewriter.memo[key] = node
    return None


class CSEPass(RulePass):
    """Computes equal calls once. Random and mutating operators stay, as do operators that it does not know."""

    rules = (reuse_equal_node,)
