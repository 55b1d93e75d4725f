"""Most of ExecuTorch's kernels take only row-major tensors, so a program with a part outside computes in no other."""

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, TensorArgument
from torch.fx import Node

from pomona.backends.fx.nodes import aten, is_tensor, overloads, val
from pomona.backends.fx.programs import placeholders
from pomona.backends.fx.shapes import is_contiguous, memory_order
from pomona.backends.passes import Rewriter, rule
from pomona.backends.passes.engine import apply_required
from pomona.backends.passes.rewriter import provenance

_FORMATS = {(0, 2, 3, 1): torch.channels_last, (0, 2, 3, 4, 1): torch.channels_last_3d}


def memory_format(node: Node) -> torch.memory_format | None:
    """ExecuTorch keeps a channels-last tensor as it is, and makes any other row-major."""
    return _FORMATS.get(tuple(memory_order(val(node)))) if is_tensor(node) and not is_contiguous(val(node)) else None


@rule(None, required=True)
def _drop_format(rewriter: Rewriter, node: Node) -> Node | None:
    if node.kwargs.get("memory_format") not in _FORMATS.values():
        return None
    node.update_kwarg("memory_format", torch.contiguous_format)
    return node


@rule(overloads("view", "_unsafe_view"), required=True)
def allow_copy(rewriter: Rewriter, node: Node) -> Node:
    """A view is valid only for the strides that it was traced with. Where nothing is written, a copy is as good."""
    node.target = aten.reshape.default
    return node


def make_row_major(program: ExportedProgram) -> bool:
    """Inputs and stored tensors keep their layout, and are copied. If it returns True, trace the program again."""
    formats = {node: found for node in program.graph.find_nodes(op="placeholder") if (found := memory_format(node))}
    if not apply_required(program, _drop_format) and not formats:
        return False
    rewriter, output = Rewriter(program.graph_module), program.graph.output_node()
    for node in formats:
        if readers := sorted(user for user in node.users if user is not output):
            rewriter.root = readers[0]
            copy = rewriter.contiguous_copy(node)
            for reader in readers:
                reader.replace_input_with(node, copy)
    # What is written back has to be laid out like its target.
    targets = {name or node.name: node for node, name in placeholders(program, *InputKind).items()}
    values = list(output.args[0])
    for index, spec in enumerate(program.graph_signature.output_specs):
        if targets.get(spec.target) in formats:
            rewriter.root = output
            copy = rewriter.emit(aten.clone.default, values[index], memory_format=formats[targets[spec.target]])
            copy.meta = {**provenance(values[index]), **copy.meta}
            values[index], spec.arg = copy, TensorArgument(copy.name)
    output.args = (tuple(values),)
    program.graph_module.recompile()
    return True
