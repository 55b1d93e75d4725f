"""Put quantized weights into an exported program, as their stored parts and an operator that dequantizes them."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import Node
from torch.fx.node import map_arg

from pomona.compile_specs.packed import DEQUANTIZE
from pomona.frontends.quantization.packed_tensor import PackedTensor
from pomona.frontends.quantization.rounding import Packed
from pomona.frontends.quantization.selection import Weight, place

aten = torch.ops.aten


def replace_weights(program: ExportedProgram, packed: Mapping[Weight, Packed]) -> None:
    """Change `program` in place, and not the module that was exported. Tied weights stay one tensor."""
    editor = _Editor(program)
    for weight, parts in packed.items():
        names = [name for name in weight.names if name in program.state_dict]  # Other methods may have other names.
        if not editor.users(names):
            editor.remove(names)
            continue
        stored = editor.add(names[0], codes=parts.codes, scale=parts.scale, zero=parts.zero)
        first, dequantize = editor.users(names)[0], torch.ops.torchao.dequantize_affine.default
        editor.replace(names, editor.call(first, dequantize, *parts.arguments(*stored)), weight.is_transposed)
    editor.finish()


def keep_packed(program: ExportedProgram) -> None:
    """The same for each `PackedTensor`, which was traced as if it were a float tensor."""
    editor, ties = _Editor(program), defaultdict(list)
    for name, tensor in program.state_dict.items():
        if isinstance(tensor, PackedTensor):
            ties[place(tensor)].append(name)
    for names in ties.values():
        weight, users = program.state_dict[names[0]], editor.users(names)
        if not users:
            editor.remove(names)
            continue
        matrix = weight.matrix
        stored = editor.add(names[0], data=matrix.data, scales=matrix.scales, offsets=matrix.offsets)
        values = editor.call(users[0], DEQUANTIZE, *stored, matrix.bits, weight.dtype)
        if (
            weight.order is not None
            and not weight.is_transposed
            and all(x.target is aten.linear.default for x in users)
        ):
            (order,) = editor.add(names[0], order=weight.order.int())
            for user in users:  # Sorting the inputs in the same way leaves the weight packed.
                user.update_arg(0, editor.call(user, aten.index_select.default, user.args[0], -1, order))
        elif weight.order is not None:
            (places,) = editor.add(names[0], places=weight.order.argsort().int())
            values = editor.call(users[0], aten.index_select.default, values, -1, places)
        editor.replace(names, values, weight.is_transposed)
    editor.finish()


class _Editor:
    """Adds and removes a program's parameters, by their names."""

    def __init__(self, program: ExportedProgram) -> None:
        self._program, self._graph = program, program.graph
        placeholders = self._graph.find_nodes(op="placeholder")
        self._specs = dict(zip(placeholders, program.graph_signature.input_specs, strict=True))
        self._nodes = {spec.target: node for node, spec in self._specs.items()}
        example: Any = next(x.meta["val"] for x in placeholders if isinstance(x.meta["val"], Tensor))
        self._fake_mode = example.fake_mode

    def users(self, names: list[str]) -> list[Node]:
        return sorted({user for name in names if name in self._nodes for user in self._nodes[name].users})

    def add(self, name: str, **parts: Tensor | None) -> list[Node | None]:
        """The parts of the parameter `name`, in front of it."""
        return [None if tensor is None else self._add(name, part, tensor) for part, tensor in parts.items()]

    def _add(self, name: str, part: str, tensor: Tensor) -> Node:
        with self._graph.inserting_before(self._nodes[name]):
            node = self._graph.placeholder(f"{self._nodes[name].name}_{part}")
        node.target, node.meta["val"] = node.name, self._fake_mode.from_tensor(tensor, static_shapes=True)
        self._program.state_dict[f"{name}_{part}"] = torch.nn.Parameter(tensor, requires_grad=False)
        self._specs[node] = InputSpec(InputKind.PARAMETER, TensorArgument(node.name), f"{name}_{part}")
        return node

    def call(self, user: Node, operator: Callable[..., Any], *arguments: Any) -> Node:
        """A new node in front of `user`, and from its source line."""
        with self._graph.inserting_before(user), self._fake_mode:
            node = self._graph.call_function(operator, arguments)
            node.meta = {
                key: user.meta[key] for key in ("stack_trace", "nn_module_stack", "torch_fn") if key in user.meta
            }
            node.meta["val"] = operator(*map_arg(arguments, lambda each: each.meta["val"]))
        return node

    def replace(self, names: list[str], rows: Node, is_transposed: bool) -> None:
        if is_transposed:
            *leading, second_last, last = range(rows.meta["val"].ndim)
            rows = self.call(self.users(names)[0], aten.permute.default, rows, [*leading, last, second_last])
        for name in names:
            self._nodes[name].replace_all_uses_with(rows)
        self.remove(names)

    def remove(self, names: list[str]) -> None:
        for name in names:
            self._graph.erase_node(self._nodes.pop(name))
            del self._program.state_dict[name]

    def finish(self) -> None:
        self._program.graph_signature.input_specs[:] = [
            self._specs[x] for x in self._graph.find_nodes(op="placeholder")
        ]
        self._program.graph_module.recompile()
