"""Finds which values share memory, and which nodes a write or a side effect pins in place."""

import math
import operator
from functools import cache
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from pomona.backends.fx.nodes import CASTS, COPYING_CASTS, MAY_COPY_VIEWS, arguments, op_of, operand, overloads, val
from pomona.backends.fx.operators import bodies
from pomona.backends.fx.shapes import is_contiguous, same_layout
from pomona.backends.private.of_torch import HigherOrderOperator, OpOverload
from pomona.backends.table import is_seeded

# A user's own operator may be random or keep state without saying so.
_PURE_NAMESPACES = {"aten", "prims", "dim_order_ops", "executorch_prim", "pomona", "torchao", "quantized_decomposed"}
_PURE_FUNCTIONS = {
    *(getattr(operator, name) for name in ("getitem", "add", "sub", "mul", "floordiv", "truediv", "mod", "neg")),
    *(getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "pow")),
    *(torch.sym_max, torch.sym_min, torch.sym_float, torch.sym_int, torch.sym_not, math.floor, math.ceil, math.trunc),
}
# These can return their input, or a view of it, though their schema does not say so.
_UNDECLARED_VIEWS = {
    *("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk", "einsum", "sum_to_size", "to_dense"),
    *("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout", "broadcast_tensors", "meshgrid"),
    *("atleast_1d", "atleast_2d", "atleast_3d", "cartesian_prod", "conj_physical", "dequantize", "data", "lift"),
}
# These see a tensor's storage and not only its elements.
STORAGE_READERS = overloads(
    "as_strided", "as_strided_copy", "as_strided_scatter", "as_strided_", "sym_storage_offset", "view.dtype", "set_"
)
# torch refuses to trace these when two operands share memory, so they count as writing: that keeps every copy.
_CONTROL_FLOW = {"cond", "while_loop", "scan", "map_impl", "associative_scan"}
_CONTIGUOUS = torch.ops.aten.contiguous.default


@cache
def _written_arguments(op: OpOverload) -> tuple[str, ...]:
    return tuple(arg.name for arg in op._schema.arguments if arg.alias_info and arg.alias_info.is_write)


@cache
def _aliased_arguments(op: OpOverload) -> tuple[str, ...]:
    undeclared = op.namespace == "aten" and op._opname in _UNDECLARED_VIEWS
    return tuple(arg.name for arg in op._schema.arguments if undeclared or arg.alias_info)


@cache
def _has_running_statistics(op: OpOverload) -> bool:
    return any(arg.name == "running_mean" for arg in op._schema.arguments) and "functional" not in op._opname


@cache
def _may_be_pure(op: OpOverload) -> bool:
    uninitialized = "empty" in op._opname.split("_")
    return op.namespace in _PURE_NAMESPACES and bool(op._schema.returns) and not uninitialized


def _nodes_among(node: Node, names: tuple[str, ...]) -> list[Node]:
    found: list[Node] = []
    if names:
        given = arguments(node)
        map_arg([given[name] for name in names], found.append)
    return found


def written(node: Node) -> list[Node]:
    """The inputs that `node` may write to."""
    op = op_of(node)
    if isinstance(op, OpOverload):
        if _has_running_statistics(op):  # Batch norm updates them in training, and its schema hides that.
            given = arguments(node)
            if given.get("training") or given.get("use_input_stats"):
                return _nodes_among(node, ("running_mean", "running_var"))
        return _nodes_among(node, _written_arguments(op))
    if node.op in ("placeholder", "get_attr", "output") or op in _PURE_FUNCTIONS:
        return []
    if isinstance(op, HigherOrderOperator) and op.name() not in _CONTROL_FLOW:
        inner = (inner for body in bodies(node) for inner in body.graph.nodes)
        if not any(written(each) or op_of(each) in STORAGE_READERS for each in inner):
            return []
    return node.all_input_nodes


def aliased(node: Node) -> list[Node]:
    """The inputs whose memory the result of `node` may share."""
    op = op_of(node)
    if not isinstance(op, OpOverload):
        is_scalar = op in _PURE_FUNCTIONS and op is not operator.getitem
        return [] if is_scalar or node.op == "output" else node.all_input_nodes
    if op in MAY_COPY_VIEWS or op is _CONTIGUOUS or (op in CASTS and op not in COPYING_CASTS):
        before, after = val(operand(node)), val(node)
        if before is None or after is None:
            return [operand(node)]
        if op in MAY_COPY_VIEWS:  # A view of a strided tensor is strided, and a copy is not.
            shares = is_contiguous(before) or not is_contiguous(after)
        else:
            shares = before.dtype == after.dtype and not arguments(node).get("copy") and same_layout(before, after)
        return [operand(node)] if shares else []
    return _nodes_among(node, _aliased_arguments(op))


def is_draw(node: Node) -> bool:
    """Whether `node` draws random numbers. Dropout that is switched off does not."""
    if not is_seeded(op_of(node)):
        return False
    given = arguments(node)
    return given.get("dropout_p") != 0 and given.get("train") is not False


def is_pure(node: Node) -> bool:
    """Whether `node` only computes a result, and the same one whenever its inputs are the same."""
    op = op_of(node)
    if node.meta.get("unbacked_bindings"):  # Later nodes are typed with the sizes that this very node defines.
        return False
    if not isinstance(op, OpOverload):
        return op in _PURE_FUNCTIONS
    return _may_be_pure(op) and not is_draw(node) and not written(node)


class Effects:
    """The memory that the values of one graph share, kept current while the graph is rewritten."""

    def __init__(self, graph: Graph, *, inputs_may_alias: bool) -> None:
        self._parent: dict[Node, Node] = {}
        self._given: set[Node] = set()  # The groups that hold an input or a weight.
        self._returned: set[Node] = set()
        nodes = list(graph.nodes)
        inputs = [node for node in nodes if node.op == "placeholder"]
        if inputs_may_alias:
            for node in inputs[1:]:
                self.join(node, inputs[0])
        for node in nodes:
            self.add(node)
        self._returned.update(map(self._group, nodes[-1].all_input_nodes))

        last_write: dict[Node, float] = {}
        for position, node in enumerate(nodes):
            for target in written(node):
                group = self._group(target)
                last_write[group] = max(position, last_write.get(group, 0))
            if op_of(node) in STORAGE_READERS:
                last_write[self._group(operand(node))] = math.inf
        self._unsettled = {
            node
            for position, node in enumerate(nodes if last_write else ())
            if any(last_write.get(self._group(each), -1) >= position for each in (node, *node.all_input_nodes))
        }

    def is_settled(self, node: Node) -> bool:
        """Whether nothing writes to the result of `node`, or to its inputs, once it has run."""
        return node not in self._unsettled

    def add(self, node: Node) -> None:
        if node.op in ("placeholder", "get_attr"):
            self._given.add(self._group(node))
        for source in aliased(node):
            self.join(node, source)

    def can_join(self, a: Node, b: Node) -> bool:
        """Whether `a` and `b` can share memory without the caller seeing a new alias."""
        a, b = self._group(a), self._group(b)
        seen = [group in self._returned or group in self._given for group in (a, b)]
        return a is b or not all(seen) or self._returned.isdisjoint((a, b))

    def join(self, a: Node, b: Node) -> None:
        a, b = self._group(a), self._group(b)
        if a is not b:
            self._parent[a] = b
            for groups in (self._given, self._returned):
                if a in groups:
                    groups.add(b)

    def _group(self, node: Any) -> Node:
        root = node
        while root in self._parent:
            root = self._parent[root]
        while node is not root:
            self._parent[node], node = root, self._parent[node]
        return root
