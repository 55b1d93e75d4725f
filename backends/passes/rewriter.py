"""Edits one graph for a rule, and refuses an edit that a caller could observe."""

from collections.abc import Callable, Collection, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from executorch.exir.passes.replace_aten_with_edge_pass import aten_to_edge, should_lower_to_edge
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._pytree import tree_leaves

from pomona.backends.fx.constants import Constants
from pomona.backends.fx.effects import Effects, aliased, is_pure
from pomona.backends.fx.nodes import (
    CLONES,
    PERMUTES,
    is_identity,
    is_tensor,
    op_of,
    operand,
    permutation,
    readers,
    val,
)
from pomona.backends.fx.operators import DIM_ORDER_CAST, DIM_ORDER_CLONE, aten
from pomona.backends.fx.shapes import inverse, memory_order, same_layout, same_type, value_key
from pomona.backends.fx.tags import is_tagged
from pomona.backends.private.of_executorch import EdgeOpOverload
from pomona.backends.private.of_torch import FakeTensor, FakeTensorMode, enable_python_dispatcher
from pomona.backends.table import Args, Kwargs, Operator

Derived = dict[Hashable, Any]  # Tensors that rules have made from weights. The methods of one file share them.

_EDGE_FORMS = {
    aten.permute.default: aten.permute_copy.default,
    aten.view.default: aten.view_copy.default,
    aten.reshape.default: aten.view_copy.default,
    aten.unsqueeze.default: aten.unsqueeze_copy.default,
    aten.squeeze.dims: aten.squeeze_copy.dims,
    aten.split_with_sizes.default: aten.split_with_sizes_copy.default,
}
# These describe one node's result or operator. The rest of the metadata says where it came from.
_RESULT_KEYS = ("val", "tensor_meta", "unbacked_bindings", "spec", "example_value", "original_aten")


def provenance(node: Node) -> dict[str, object]:
    """The metadata that a replacement inherits: source lines, module path and tags."""
    return {key: value for key, value in node.meta.items() if key not in _RESULT_KEYS}


def results_meta(node: Node) -> dict[str, object]:
    """The rest of the metadata."""
    return {key: value for key, value in node.meta.items() if key in _RESULT_KEYS}


class Rewriter:
    """What a rule sees of a graph: the nodes that it may look through, and a way to make new ones."""

    def __init__(
        self,
        module: GraphModule,
        program: ExportedProgram | None = None,
        *,
        nested: bool = False,
        derived: Derived | None = None,
    ) -> None:
        self.graph, self.is_nested = module.graph, nested
        self.effects = Effects(self.graph, inputs_may_alias=nested)
        self.constants = Constants(self.graph, self.effects, program)
        self.memo: dict[Any, Any] = {}  # For rules that remember something. It is emptied before each sweep.
        self.derived = {} if derived is None else derived
        self._inferred: dict[object, Any] = {}
        self.root: Node = self.graph.output_node()
        self.fresh: list[Node] = []
        edge_ops = {op_of(node) for node in self.graph.nodes if isinstance(node.target, EdgeOpOverload)}
        self.is_edge = bool(edge_ops)
        self._uses_dim_order = self.is_edge and edge_ops.isdisjoint((aten._to_copy.default, aten.clone.default))
        values = (each for node in self.graph.nodes for each in tree_leaves(val(node)))
        self.mode = next((each.fake_mode for each in values if isinstance(each, FakeTensor)), None) or FakeTensorMode()

    def is_free(self, node: Node) -> bool:
        """Whether `node` may be replaced, bypassed or computed somewhere else."""
        typed = "val" in node.meta and all("val" in source.meta for source in node._input_nodes)
        return typed and self.effects.is_settled(node) and not is_tagged(node) and is_pure(node)

    def producer(self, argument: Any, ops: Collection[Operator]) -> Node | None:
        """`argument`, if it is a free call of one of `ops`."""
        return argument if op_of(argument) in ops and self.is_free(argument) else None

    def origin(self, argument: Any, through: Callable[[Node], bool] = is_identity) -> Any:
        """`argument`, seen past every free node that `through` accepts: by default, those that change no value."""
        while isinstance(argument, Node) and self.is_free(argument):
            if through(argument):
                argument = operand(argument)
            elif source := self._before_restride(argument):
                argument = source
            else:
                break
        return argument

    def _before_restride(self, node: Node) -> Node | None:
        """The input of a permute, a copy and the inverse permute, as `fit` adds them after a fused operator."""
        copy = self.producer(operand(node), CLONES) if op_of(node) in PERMUTES else None
        first = None if copy is None else self.producer(operand(copy), PERMUTES)
        if first is None:
            return None
        order = [permutation(first)[axis] for axis in permutation(node)]
        return operand(first) if order == sorted(order) else None

    def emit(self, op: Any, *args: Any, like: Node | None = None, **kwargs: Any) -> Node:
        """Add a call of an ATen operator, in the graph's dialect, before the node that is being rewritten.

        Its fake value is computed, unless the rule knows that it is that of `like`, strides included.
        """
        op = _EDGE_FORMS.get(op, op) if self.is_edge else op
        value = val(like) if like is not None else self._infer(op, *map_arg((args, kwargs), val))
        target = aten_to_edge(op) if self.is_edge and should_lower_to_edge(op) else op
        with self.graph.inserting_before(self.root):
            node = self.graph.call_function(target, args, kwargs)
        node.meta = {**provenance(self.root), "val": value}
        self.fresh.append(node)
        self.effects.add(node)
        self.constants.note(node)
        return node

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        if val(node).dtype == dtype:
            return node
        return self.emit(DIM_ORDER_CAST if self._uses_dim_order else aten._to_copy.default, node, dtype=dtype)

    def contiguous_copy(self, node: Node) -> Node:
        if self._uses_dim_order:
            return self.emit(DIM_ORDER_CLONE, node, dim_order=list(range(val(node).ndim)))
        return self.emit(aten.clone.default, node, memory_format=torch.contiguous_format)

    def store(self, name: str, tensor: torch.Tensor) -> Node:
        """Add a constant to the program."""
        return self.constants.store(name, tensor, self.mode)

    def without_guards(self) -> AbstractContextManager[object]:
        return self.mode.shape_env.suppress_guards() if self.mode.shape_env else nullcontext()

    def _infer(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        """The fake result of a call. Each layer of a model asks for the same ones."""
        if (key := (op, value_key((args, kwargs)))) not in self._inferred:
            with self.mode, self.without_guards(), enable_python_dispatcher(), torch.no_grad():
                self._inferred[key] = op(*args, **kwargs)
        return self._inferred[key]

    def tolerates(self, node: Node, value: torch.Tensor) -> bool:
        """Whether every reader of `node` gives the same strides when `node` has those of `value`."""
        if same_layout(val(node), value):
            return True
        for reader in readers(node):
            if not is_pure(reader) or aliased(reader) or not is_tensor(reader):
                return False
            inputs = map_arg((reader.args, reader.kwargs), lambda each: value if each is node else val(each))
            try:
                if not same_layout(val(reader), self._infer(op_of(reader), *inputs)):
                    return False
            except GuardOnDataDependentSymNode:
                return False
        return True

    def fit(self, old: Node, new: Node, *, exact: bool) -> Node | None:
        """`new`, if it can stand for `old`. Unless `exact`, a copy that restores the strides may be added."""
        before, after = val(old), val(new)
        if isinstance(before, torch.Tensor):
            if not isinstance(after, torch.Tensor) or not same_type(before, after):
                return None
            # A later `view` is valid only for the strides that it was traced with.
            if exact and not same_layout(before, after):
                return None
            if not exact and not self.tolerates(old, after):
                new = self._in_order(new, memory_order(before))
                if not same_layout(before, val(new)):
                    return None
        if _is_output(old) and (new.op != "call_function" or _is_output(new)):
            return None
        return new if self.effects.can_join(old, new) else None

    def _in_order(self, node: Node, order: list[int]) -> Node:
        if order == sorted(order):
            return self.contiguous_copy(node)
        dense = self.contiguous_copy(self.emit(aten.permute.default, node, order))
        return self.emit(aten.permute.default, dense, inverse(order))

    def replace(self, old: Node, new: Node) -> None:
        """Give the users of `old` to `new`, and erase what only `old` needed."""
        was_output = _is_output(old)
        self.effects.join(old, new)
        old.replace_all_uses_with(new)
        self.erase(old)
        if was_output:  # A program's signature knows its outputs by name.
            new.name = old.name

    def erase(self, node: Node) -> None:
        """Erase `node`, which has no reader, and then each pure input that is left with none."""
        pending = [node]
        while pending:
            node = pending.pop()
            if node._erased:
                continue
            for check in list(node.users):
                self.graph.erase_node(check)
            sources = node.all_input_nodes
            self.graph.erase_node(node)
            for source in sources:
                if source.op == "placeholder":
                    self.constants.release(source)
                elif not readers(source) and is_pure(source) and not is_tagged(source):
                    pending.append(source)

    def discard_unused(self) -> None:
        """Take back the new nodes that nothing came to use."""
        for node in reversed(self.fresh):
            if not node._erased and not node.users:
                self.graph.erase_node(node)


def _is_output(node: Node) -> bool:
    return node.graph.output_node() in node.users
