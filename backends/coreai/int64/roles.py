"""Find the values that serve as an index, a position or a mask. An int64 input may be narrowed only for those."""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import Argument
from torch.utils._pytree import tree_leaves

from pomona.backends.coreai.int64.bounds import MIXING, SELECTING, WITH_PLACES, name_of
from pomona.backends.coreai.int64.intervals import INT32
from pomona.backends.fx.nodes import arguments, val
from pomona.backends.fx.operators import bodies
from pomona.backends.fx.shapes import tensors_in

_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_LOGIC = {f"{kind}_{name}" for kind in ("logical", "bitwise") for name in ("and", "or", "not")}


def serving(graph: Graph, proven: Mapping[Node, Any]) -> set[Node]:
    """`proven` has the bounds that hold whatever the inputs are."""

    def is_small(argument: Argument) -> bool:
        return not isinstance(argument, Node) or proven[argument].within(INT32)

    def toward_position(node: Node) -> list[Node]:
        name = name_of(node)
        if name in ("add", "neg", "abs", "cumsum", "sum"):
            return node.all_input_nodes
        # A difference or a product of two unknown values can be small while they are not.
        if name in ("sub", "mul") and any(map(is_small, node.args[:2])):
            return node.all_input_nodes
        return _carried(node) if _is_integral(node) and all(map(_is_integral, _carried(node))) else []

    def toward_angle(node: Node) -> list[Node]:
        if name_of(node) in ("mul", "add", "mm", "bmm", "matmul", "div"):
            return [source for source in node.all_input_nodes if name_of(source) != "add" or _is_integral(source)]
        return _carried(node)

    def toward_mask(node: Node) -> list[Node]:
        name, numbers = name_of(node), [each for each in node.args[:2] if not isinstance(each, Node)]
        if name in (("eq", "ne", "gt", "add", "sub", "mul") if numbers else _LOGIC) or name in ("any", "all"):
            return node.all_input_nodes
        return node.all_input_nodes if name == "mul" and _is_integral(node) else _carried(node)

    positions, angles, masks = [], [], []
    for node in graph.nodes:
        name = name_of(node)
        given = arguments(node) if name else {}
        positions += _nodes([given.get("index"), given.get("indices")])
        if name == "_local_scalar_dense" or node.target is torch.ops.higher_order.while_loop:
            positions += node.all_input_nodes
        elif name in _COMPARISONS and len(node.all_input_nodes) == 2:
            positions += [a for a, b in (node.args[:2], node.args[1::-1]) if is_small(b) and _is_ramp(b)]
        elif name == "rope_at":
            positions.append(node.args[1])
        elif name in ("sin", "cos") and not _is_integral(node.args[0]):
            angles.append(node.args[0])
        elif name == "scaled_dot_product_attention":
            masks += _nodes(given["attn_mask"])
        elif name == "cached_attention":
            positions += _nodes(node.args[3:5])
            masks += _nodes(node.args[5])
        elif name == "where":
            masks.append(node.args[0])
        elif name in ("_softmax", "_safe_softmax") and name_of(node.args[0]) == "add":
            masks += node.args[0].all_input_nodes
        elif bodies(node):
            positions += _serving_inside(node, proven)
    # A tensor whose own values are returned is data, even if it also decides a `where`.
    returned = _upstream(graph.output_node().all_input_nodes, _int64_operands)
    # So is what other arithmetic has made, such as a hash that is compared with 0.
    computed: set[Node] = set()
    for node in filter(_int64_operands, graph.nodes):
        if not is_small(node) and not ((sources := toward_mask(node)) and computed.isdisjoint(sources)):
            computed.add(node)
    return (
        _upstream(positions, toward_position)
        | _upstream(angles, toward_angle)
        | (_upstream(masks, toward_mask) - returned - computed)
    )


def _serving_inside(node: Node, proven: Mapping[Node, Any]) -> list[Node]:
    """The operands of a `cond` that one of its branches uses in such a role."""
    found = []
    for body in bodies(node) if node.target is torch.ops.higher_order.cond else ():
        inner = serving(body.graph, proven)
        pairs = zip(node.args[3], body.graph.find_nodes(op="placeholder"), strict=True)  # type: ignore[arg-type]
        found += _nodes([operand for operand, name in pairs if name in inner])
    return found


def _upstream(sinks: Iterable[Node], step: Callable[[Node], list[Node]]) -> set[Node]:
    found, pending = set(), list(sinks)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += step(node)
    return found


def _carried(node: Node) -> list[Node]:
    """The operands whose elements `node` passes on."""
    name = name_of(node)
    if name in MIXING:
        return _nodes([arguments(node)[key] for key in MIXING[name]])
    if node.target is operator.getitem:
        source: Any = node.args[0]
        return [] if name_of(source) in WITH_PLACES and node.args[1] == 1 else [source]
    return _nodes(node.args[0]) if name in SELECTING or name == "_to_copy" else []


def _int64_operands(node: Node) -> list[Node]:
    wide = getattr(node.meta.get("val"), "dtype", None) == torch.int64
    return node.all_input_nodes if wide else []


def _is_ramp(node: Node) -> bool:
    def step(each: Node) -> list[Node]:
        return each.all_input_nodes if name_of(each) in ("add", "sub") else _carried(each)

    return any(name_of(each) == "arange" for each in _upstream([node], step))


def _is_integral(node: Argument) -> bool:
    return not any(each.dtype.is_floating_point for each in tensors_in(val(node))[:1])


def _nodes(arguments: Argument) -> list[Node]:
    return [each for each in tree_leaves(arguments) if isinstance(each, Node)]
