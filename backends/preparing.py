"""Rewrites that carry a graph through ExecuTorch's edge pipeline with its meaning intact."""

from collections.abc import Iterable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, TensorArgument
from torch.fx import Node

from pomona.backends.decomposing import standard_decompositions
from pomona.backends.operators import bodies, graphs, shielded
from pomona.backends.planning import calls, is_scalar
from pomona.backends.programs import placeholders

aten = torch.ops.aten

_SCALAR_FORMS = {
    aten.add.Tensor: aten.add.Scalar,
    aten.sub.Tensor: aten.sub.Scalar,
    aten.mul.Tensor: aten.mul.Scalar,
    aten.div.Tensor: aten.div.Scalar,
    aten.div.Tensor_mode: aten.div.Scalar_mode,
}


def every_call(program: ExportedProgram) -> list[Node]:
    return [node for part in graphs(program.graph_module) for node in calls(part.graph)]


def drop_metadata_checks(program: ExportedProgram) -> None:
    """Tracing has already settled these, and as extra users they would hide patterns from the fusions."""
    for node in every_call(program):
        if node.target is aten._assert_tensor_metadata.default:
            node.graph.erase_node(node)


def keep_scalars_exact(program: ExportedProgram) -> None:
    """ExecuTorch turns a number that stands for a tensor into float32, and then into the other operand's type.

    That rounds `float64 + 0.1` and makes `half * 1e5` infinite. It leaves the Scalar overloads alone.
    """

    def is_tensor(argument: Any) -> bool:
        return isinstance(argument, Node) and not is_scalar(argument)

    for node in every_call(program):
        if node.target in _SCALAR_FORMS and is_tensor(node.args[0]) and not is_tensor(node.args[1]):
            node.target = _SCALAR_FORMS[node.target]


def give_buffers_own_writers(program: ExportedProgram) -> None:
    """A delegate can hold a buffer only if it reads it, and makes a new value that serves nothing else."""
    buffers = {name: node for node, name in placeholders(program, InputKind.BUFFER).items()}
    output = program.graph.output_node()
    values = list(output.args[0])  # type: ignore[arg-type]
    for index, spec in enumerate(program.graph_signature.output_specs):
        if spec.kind == OutputKind.BUFFER_MUTATION:
            buffer, value = buffers[spec.target], values[index]
            if value.op == "placeholder" or values.count(value) > 1 or not buffer.users:
                with program.graph.inserting_before(output):
                    values[index] = program.graph.call_function(shielded(aten.copy.default), (buffer, value))
                values[index].meta = {"val": buffer.meta["val"], "nn_module_stack": {}}
                spec.arg = TensorArgument(values[index].name)
    output.args = (tuple(values),)


def shield(claimed: Iterable[Node]) -> None:
    """Hide the claimed ATen operators that the edge dialect would reject for being outside Core ATen."""
    for node in claimed:
        op = node.target
        for body in bodies(node):
            shield(calls(body.graph))
        if isinstance(op, OpOverload) and op.namespace == "aten" and not (op.is_view or is_scalar(node)):
            known = torch.Tag.core in op.tags or torch.Tag.view_copy in op.tags or op in standard_decompositions()
            if not known and op._schema.returns:
                node.target = shielded(op)
