"""Judge each node, and group the claimed ones into the fewest partitions."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Graph, Node

from pomona.backends.fx.operators import aten, bodies, example_arguments, functional, operator_name
from pomona.backends.fx.programs import constants
from pomona.backends.fx.sizes import SYMBOLIC
from pomona.backends.fx.tags import tag_reason
from pomona.backends.partition.refusals import Refusal
from pomona.backends.reasons import in_body
from pomona.backends.table import OperatorTable

# Checks that export leaves on sizes. They yield nothing, and go wherever their scalar goes.
SCALAR_CHECKS = {
    aten._assert_scalar.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
}

Partitions = list[list[Node]]


@dataclass(frozen=True)
class Plan:
    """The outcome of partitioning: each partition's nodes in graph order, and why the others fall back."""

    partitions: Partitions
    reasons: dict[Node, str]

    @property
    def refusals(self) -> list[Refusal]:
        return [Refusal.of(node, self.reasons[node]) for node in sorted(self.reasons)]


def is_scalar(node: Node) -> bool:
    """Whether `node` computes or checks a size or another Python number."""
    return isinstance(node.meta.get("val"), (*SYMBOLIC, int, float)) or functional(node.target) in SCALAR_CHECKS


def judge(node: Node, table: OperatorTable) -> str | None:
    """Why `node`, taken alone, cannot be delegated. A higher-order node needs all of its bodies."""
    if reason := tag_reason(node):
        return reason
    for body in bodies(node):
        for inner in calls(body.graph):
            if reason := judge(inner, table):
                return in_body(operator_name(inner.target), reason)
    if node.target is operator.getitem:
        return None
    return table.refusal(functional(node.target), *example_arguments(node), node.meta.get("val"))


def calls(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "call_function"]


def with_bodies(node: Node) -> list[Node]:
    """`node`, and every call that it makes if it is a higher-order one."""
    return [node, *(each for body in bodies(node) for inner in calls(body.graph) for each in with_bodies(inner))]


def make_plan(
    program: ExportedProgram, reasons: dict[Node, str], review: Callable[[Partitions, dict[Node, str]], dict[Node, str]]
) -> Plan:
    """Partition the nodes that have no reason against them, until `review` finds nothing more to refuse."""
    reasons = {node: reason for node, reason in reasons.items() if node.target is not operator.getitem}
    weights = set(constants(program))
    shared: set[Node] = set()  # Scalars that ExecuTorch computes, because a delegate returns only tensors.
    while True:
        level = _levels(program.graph, reasons.keys() | shared, weights)
        if crossing := {node for node in level if is_scalar(node) and _crosses(node, level)}:
            shared |= crossing
            continue
        groups = defaultdict(list)
        for node, number in level.items():
            groups[number].append(node)
        partitions = [sorted(groups[number]) for number in sorted(groups)]
        if idle := [nodes for nodes in partitions if all(map(is_scalar, nodes)) or _gives_nothing(nodes)]:
            shared.update(*idle)
            continue
        more = {node: why for node, why in review(partitions, reasons).items() if node in level}
        if not more:
            return Plan(partitions, reasons)
        reasons.update({_owner(node): reason for node, reason in more.items()})


def _gives_nothing(nodes: list[Node]) -> bool:
    """Whether a partition only checks values from outside. ExecuTorch cannot call a delegate that has no result."""
    inside = set(nodes)
    has_check = any(functional(node.target) is aten._assert_async.msg for node in nodes)
    return has_check and all(inside.issuperset(node.users) for node in nodes)


def _owner(node: Node) -> Any:
    return node.args[0] if node.target is operator.getitem else node


def _levels(graph: Graph, outside: set[Node], weights: set[Node]) -> dict[Node, int]:
    """Number each claimed node by how many partitions must have ended before it can run.

    A path that leaves the delegate and comes back forces a new partition, so the longest such path
    sets the least possible count, and equal numbers can always run together.
    """
    level: dict[Node, int] = {}
    ready: dict[Node, int] = {}  # For a node outside: the first partition that can use it.
    for node in calls(graph):
        sources = node.all_input_nodes
        if _owner(node) in outside:
            ready[node] = max((level[s] + 1 if s in level else ready.get(s, 0) for s in sources), default=0)
        else:
            level[node] = max((level.get(s, ready.get(s, 0)) for s in sources), default=0)
    # Run what hangs on no activation where it is used: then weights and sizes cross no boundary.
    movable = _independent(level, weights)
    for node in reversed(movable):
        users = [user for user in node.users if user.users or not is_scalar(user)]
        if users and all(user in level for user in users):
            level[node] = min(level[user] for user in users)
    for node in level:  # A check follows its scalar.
        level[node] = max([level[node], *(level[s] for s in node.all_input_nodes if s in level)])
    return level


def _independent(claimed: Iterable[Node], weights: set[Node]) -> list[Node]:
    """The single-valued nodes that are computed from weights, the inputs' sizes and each other alone."""
    found: dict[Node, None] = {}
    for node in claimed:
        others = [source for source in node.all_input_nodes if source not in found and source not in weights]
        sizes_only = is_scalar(node) and all(source.op == "placeholder" for source in others)
        if (sizes_only or not others) and not isinstance(node.meta.get("val"), list | tuple):
            found[node] = None
    return list(found)


def _crosses(node: Node, level: dict[Node, int]) -> bool:
    if functional(node.target) in SCALAR_CHECKS:
        return any(source not in level for source in node.all_input_nodes)
    return any(level.get(user) != level[node] for user in node.users)
