"""Put quantized weights into an exported program, in torchao's affine form."""

from collections.abc import Mapping

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import Node

from pomona.frontends.quantization.rounding import Packed
from pomona.frontends.quantization.selection import Weight


def replace_weights(program: ExportedProgram, packed: Mapping[Weight, Packed]) -> None:
    """Change `program` in place, and not the module that was exported. Tied weights stay one tensor."""
    specs = dict(zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True))
    named = {spec.target: node for node, spec in specs.items()}
    for weight, parts in packed.items():
        if any(name in named and named[name].users for name in weight.names):  # It may be another method's.
            specs.update(_replace(program, [named[name] for name in weight.names], weight, parts))
    program.graph_signature.input_specs[:] = [specs[node] for node in program.graph.find_nodes(op="placeholder")]
    program.graph_module.recompile()


def _replace(program: ExportedProgram, nodes: list[Node], weight: Weight, packed: Packed) -> dict[Node, InputSpec]:
    """Put three parameters and a dequantize in place of one tensor's placeholders. Return the new ones."""
    graph, fake = program.graph, nodes[0].meta["val"]
    added = {}
    for part in ("codes", "scale", "zero"):
        name, tensor = f"{weight.names[0]}_{part}", getattr(packed, part)
        with graph.inserting_before(nodes[0]):
            node = graph.placeholder(f"{nodes[0].name}_{part}")
        node.target, node.meta["val"] = node.name, fake.fake_mode.from_tensor(tensor, static_shapes=True)
        program.state_dict[name] = torch.nn.Parameter(tensor, requires_grad=False)
        added[node] = InputSpec(InputKind.PARAMETER, TensorArgument(node.name), name)
    first = min(user for node in nodes for user in node.users)
    origin = {key: first.meta[key] for key in ("stack_trace", "nn_module_stack", "torch_fn") if key in first.meta}
    with graph.inserting_before(first), fake.fake_mode:
        values = graph.call_function(torch.ops.torchao.dequantize_affine.default, packed.arguments(*added))
        values.meta = {**origin, "val": fake.new_empty(packed.codes.shape)}
        if weight.is_transposed:
            rows, values = values, graph.call_function(torch.ops.aten.permute.default, (values, [0, 2, 1]))
            values.meta = {**origin, "val": rows.meta["val"].mT}
    for node, name in zip(nodes, weight.names, strict=True):
        node.replace_all_uses_with(values)
        graph.erase_node(node)
        del program.state_dict[name]
    return added
