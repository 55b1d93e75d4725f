"""One name for an operator, whether a graph is in ATen or edge dialect."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from executorch.exir.passes import dim_order_ops_registry  # noqa: F401  Defines the dim_order_ops namespace.
from executorch.exir.passes.replace_aten_with_edge_pass import aten_to_edge, should_lower_to_edge
from torch.fx import GraphModule, Node
from torch.fx.node import Argument, map_arg
from torch.utils._pytree import tree_map_only

from pomona.backends.fx.programs import attribute
from pomona.backends.fx.shapes import fake_like, layout_key
from pomona.backends.private.of_executorch import EdgeOpOverload
from pomona.backends.private.of_torch import FakeTensor, OpOverload
from pomona.backends.table import Args, Kwargs

aten = torch.ops.aten

_LIBRARY = torch.library.Library("pomona", "FRAGMENT")
DIM_ORDER_CAST = torch.ops.dim_order_ops._to_dim_order_copy.default
DIM_ORDER_CLONE = torch.ops.dim_order_ops._clone_dim_order.default
_ORIGINALS: dict[object, OpOverload] = {
    DIM_ORDER_CAST: aten._to_copy.default,
    DIM_ORDER_CLONE: aten.clone.default,
    torch.ops.dim_order_ops._empty_dim_order.default: aten.empty.memory_format,
}


@functools.cache
def shielded(op: OpOverload) -> OpOverload:
    """A variant of `op` in the pomona namespace, which ExecuTorch neither decomposes nor rejects."""
    name = op.__name__.replace(".", "_").strip("_") + "_whole"
    schema = str(op._schema)
    _LIBRARY.define(name + schema[schema.index("(") :])
    _LIBRARY.impl(name, op, "CompositeExplicitAutograd")
    variant = getattr(torch.ops.pomona, name).default
    _ORIGINALS[variant] = op
    return variant


def in_aten(target: object) -> Any:
    """The ATen operator behind an edge one. Anything else is returned as it is."""
    return target._op if isinstance(target, EdgeOpOverload) else target


def functional(target: object) -> Any:
    """The ATen operator behind an edge, `*_copy`, dim-order or shielded one. Anything else is returned as it is."""
    op = in_aten(target)
    if op in _ORIGINALS:
        return _ORIGINALS[op]
    if isinstance(op, OpOverload) and torch.Tag.view_copy in op.tags:
        packet = getattr(aten, op._opname.removesuffix("_copy"))
        return getattr(packet, op._overloadname, op)
    return op


def keywords(node: Node) -> dict[str, Argument]:
    """The node's keyword arguments as its functional operator takes them."""
    return {key: value for key, value in node.kwargs.items() if key != "dim_order"}


def example_arguments(node: Node) -> tuple[Args, Kwargs]:
    """The node's (args, kwargs), with fake tensors and SymInts in place of nodes."""
    return map_arg((node.args, keywords(node)), lambda source: source.meta.get("val"))


def graphs(module: GraphModule) -> list[GraphModule]:
    """`module`, and the bodies of the higher-order operators in it at any depth."""
    return [part for part in module.modules() if isinstance(part, GraphModule)]


def bodies(node: Node) -> list[GraphModule]:
    """The graphs that a higher-order node runs."""
    found = [attribute(source) for source in node.all_input_nodes if source.op == "get_attr"]
    return [body for body in found if isinstance(body, GraphModule)]


def walk(
    module: GraphModule,
    values: dict[Node, Any],
    constant: Callable[[Node, torch.Tensor], object],
    call: Callable[[Node], object],
) -> None:
    """Given `values` for the placeholders of `module`, add a backend's value for each of its other nodes."""
    for node in module.graph.nodes:
        if node.op == "get_attr":
            held = getattr(module, node.target)
            values[node] = constant(node, held) if isinstance(held, torch.Tensor) else held
        elif node.op == "call_function":
            values[node] = call(node)


def to_edge_operators(module: GraphModule) -> None:
    """Put an ATen graph into the edge dialect, in place and without tracing it: each view is a row-major copy."""
    row_major: dict[Hashable, torch.Tensor] = {}

    def dense(tensor: FakeTensor) -> torch.Tensor:
        if (key := layout_key(tensor)) not in row_major:
            row_major[key] = fake_like(tensor, tensor.fake_mode, tensor.shape)
        return row_major[key]

    for node in (node for part in graphs(module) for node in part.graph.nodes):
        if "val" in node.meta:
            node.meta["val"] = tree_map_only(FakeTensor, dense, node.meta["val"])
        if should_lower_to_edge(node.target):
            node.target = aten_to_edge(as_copy(node.target))


def as_copy(op: OpOverload) -> OpOverload:
    """The `*_copy` variant of a view. Anything else is returned as it is."""
    return getattr(getattr(aten, op._opname + "_copy", None), op._overloadname, op) if op.is_view else op


def to_functional(module: GraphModule) -> None:
    """Turn an edge graph back into ATen operators, in place. Strides in `meta["val"]` mean nothing afterwards."""
    for part in graphs(module):
        for node in part.graph.nodes:
            if node.op == "call_function":
                node.target, node.kwargs = functional(node.target), keywords(node)


def operator_name(target: object) -> str:
    """Such as "aten.add.Tensor"."""
    op = functional(target)
    return str(op) if isinstance(op, OpOverload) else getattr(op, "__name__", str(op))
