"""Recognizes a `scan` whose step is the gated delta rule."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from pomona.backends.fx.fused_ops import GATED_DELTA
from pomona.backends.fx.nodes import (
    CASTS,
    PERMUTES,
    TRANSPOSES,
    arguments,
    aten,
    is_tensor,
    keeps_order,
    op_of,
    operand,
    overloads,
    val,
)
from pomona.backends.fx.operators import bodies
from pomona.backends.fx.shapes import Size, is_one, same_shape
from pomona.backends.fx.tags import is_tagged
from pomona.backends.passes.engine import RulePass, rule
from pomona.backends.passes.patterns import Call, Match, Pattern, Tensor
from pomona.backends.passes.rewriter import Rewriter


@dataclass(frozen=True)
class _Spread(Pattern):
    """`inner`, reshaped to `rank` axes of which `axis` has size 1."""

    inner: Pattern
    rank: int
    axis: int

    def search(self, rewriter: Rewriter, value: object, match: Match) -> Iterator[Match]:
        if is_tensor(value) and val(value).ndim == self.rank and is_one(val(value).shape[self.axis]):
            source = rewriter.origin(value, keeps_order)
            if same_shape(val(source).shape[:2], val(value).shape[:2]):
                yield from self.inner.search(rewriter, source, match)


def _read(state: Pattern, key: str) -> Pattern:
    product = state * _Spread(Tensor(key), 4, -1)
    return Call(
        overloads("sum.dim_IntList"), product, keepdim=False, where=lambda n: arguments(n)["dim"] in ([-2], [2])
    )


_DECAY = Tensor("decay") | Call(overloads("exp"), _Spread(Tensor("log"), 4, -1) | Tensor("log"))
_DECAYED = Tensor("state") * _Spread(_DECAY, 4, -1)
_CHANGE = (Tensor("v") - _read(_DECAYED, "k")) * _Spread(Tensor("beta"), 3, -1)
_UPDATED = _DECAYED + _Spread(Tensor("k"), 4, -1) * _Spread(_CHANGE, 4, -2)


def _is_positive(node: Node) -> bool:
    """The kernels take the logarithm of a decay. Not `origin`, which stops at whatever a loop reads."""
    while keeps_order(node) or op_of(node) in CASTS | PERMUTES | TRANSPOSES | overloads("movedim.int", "flip"):
        node = operand(node)
    return op_of(node) in overloads("exp", "sigmoid")


def _operands(rewriter: Rewriter, match: Match, given: dict[Node, Node]) -> list[Node] | None:
    names = ("state", "q", "k", "v", "decay" if match.get("decay") else "log", "beta")
    if match["state"] is not next(iter(given)) or {match[name] for name in names} != given.keys():
        return None
    state, q, k, v, decay, beta = (given[match[name]] for name in names)
    if any(val(each).dtype != torch.float32 for each in given.values()) or val(state).ndim != 4:
        return None
    *heads, keys, values = val(state).shape

    def ends_in(x: Node, *sizes: Size) -> bool:
        return same_shape(val(x).shape[1:], [*heads, *sizes])

    is_gate = ends_in(decay) or ends_in(decay, 1) or ends_in(decay, keys)
    if not (is_gate and ends_in(q, keys) and ends_in(k, keys) and ends_in(v, values) and ends_in(beta)):
        return None
    if not match.get("decay"):
        decay = rewriter.emit(aten.exp.default, decay)
    elif not _is_positive(decay):
        return None
    return [state, q, k, v, decay if val(decay).ndim == 4 else rewriter.emit(aten.unsqueeze.default, decay, -1), beta]


@rule({torch.ops.higher_order.scan}, required=True)  # The engine offers a loop to no other kind of rule.
def fuse_delta_rule(rewriter: Rewriter, node: Node) -> Node | None:
    (body,), (handle, initial, inputs, more) = bodies(node), list(arguments(node).values())[:4]
    results = tree_leaves(body.graph.output_node().args[0])
    if (len(initial), len(inputs), len(results)) != (1, 5, 2) or any(map(is_tensor, more)):
        return None
    if any(map(is_tagged, (node, *body.graph.nodes))):
        return None
    inner = Rewriter(body, nested=True)
    given = dict(zip(body.graph.find_nodes(op="placeholder"), (*initial, *inputs), strict=False))
    for update in _UPDATED.matches(inner, results[0]):
        known = Match({**update.bound, "updated": inner.origin(results[0])})
        for match in _read(Tensor("updated"), "q").search(inner, results[1], known):
            if operands := _operands(rewriter, match, given):
                node.target, node.args = GATED_DELTA, tuple(operands)
                node.meta["val"] = tuple(val(node))
                rewriter.graph.erase_node(handle)
                delattr(rewriter.graph.owning_module, handle.target)
                return node
    return None


class FuseDeltaRulePass(RulePass):
    """Turns a `scan` of the gated delta rule into `pomona::gated_delta`."""

    rules = (fuse_delta_rule,)
