"""Finds out whether a program's in-place operators can be made functional one by one."""

from collections import defaultdict

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node

from pomona.backends.fx.effects import aliased, written
from pomona.backends.fx.nodes import aten, op_of
from pomona.backends.fx.operators import bodies
from pomona.backends.fx.programs import STORED, identity, placeholders, tensor_named
from pomona.backends.private.of_torch import HigherOrderOperator, OpOverload


def chain_writes(program: ExportedProgram) -> dict[Node, Node] | None:
    """Have all later readers of a written tensor read the write's result. That alone changes no value.

    Returns the last write of each written buffer, or None if some write can also be seen through another node. Then
    only tracing the whole program can make it functional.
    """
    buffers, latest = _sole_buffers(program), dict[Node, Node]()
    bases: dict[Node, set[Node]] = {}  # The nodes that allocated the memory which each node may share.
    aliases: dict[Node, list[Node]] = defaultdict(list)  # The other way around.
    for node in program.graph.nodes:
        if op_of(node) is aten.detach_.default:  # Export puts one after each literal tensor.
            node.target = aten.detach.default
        if _writes(node):
            if not _writes_first_operand(node):
                return None
            (target,) = written(node)
            for user in [user for user in target.users if user > node]:
                user.replace_input_with(target, node)
            for base in bases[target]:
                if any(user > node for alias in aliases.pop(base, ()) for user in alias.users):
                    return None
                if base.op != "call_function":
                    if base not in buffers or latest.get(base, base) is not target:
                        return None
                    latest[base] = node
        bases[node] = {base for source in aliased(node) for base in bases[source]} or {node}
        for base in bases[node]:
            aliases[base].append(node)
    is_functional_form = any(spec.target for spec in program.graph_signature.output_specs)
    return None if latest and is_functional_form else latest


def _sole_buffers(program: ExportedProgram) -> set[Node]:
    """The buffers that the graph reads under only one name."""
    names = defaultdict(list)
    for node, target in placeholders(program, *STORED).items():
        if node.users:
            names[identity(tensor_named(program, target))].append(node)
    return {nodes[0] for nodes in names.values() if len(nodes) == 1} & placeholders(program, InputKind.BUFFER).keys()


def _writes(node: Node) -> bool:
    if isinstance(node.target, HigherOrderOperator) and bodies(node):
        return any(_writes(inner) for body in bodies(node) for inner in body.graph.nodes)
    return bool(written(node))


def _writes_first_operand(node: Node) -> bool:
    """Whether `node` changes the elements of its first operand, and nothing else, and returns it."""
    op = node.target
    if not isinstance(op, OpOverload) or op.namespace != "aten" or not op._opname.endswith("_"):
        return False
    return torch.Tag.inplace_view not in op.tags and written(node) == [node.args[0]]
