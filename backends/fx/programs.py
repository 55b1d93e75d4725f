"""The parts of an ExportedProgram that lowering needs: weights, state, inputs and outputs."""

import copy
from collections.abc import Hashable, Mapping

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

STORED = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


def private_copy(program: ExportedProgram) -> ExportedProgram:
    """A program whose graph and signature can be changed freely. It shares the tensors."""
    twin = copy.copy(program)
    twin._graph_module = copy.deepcopy(program.graph_module)
    twin._graph_signature = copy.deepcopy(program.graph_signature)
    twin._state_dict, twin._constants = dict(program.state_dict), dict(program.constants)
    # Copying a graph renames nodes that shadow a builtin, such as "input", and the signature goes by name.
    for old, new in zip(program.graph.nodes, twin.graph.nodes, strict=True):
        new.name = old.name
    return twin


def placeholders(program: ExportedProgram, *kinds: InputKind) -> dict[Node, str]:
    """The placeholders of these kinds, each with the name of the tensor behind it."""
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return {node: spec.target or node.name for node, spec in pairs if spec.kind in kinds}


def tensor_named(program: ExportedProgram, target: str) -> torch.Tensor:
    return (program.state_dict[target] if target in program.state_dict else program.constants[target]).detach()


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for two names of one tensor."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def writers(program: ExportedProgram) -> dict[str, Node]:
    """The node that gives each mutated buffer its new value, by the buffer's name."""
    pairs = zip(program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True)
    return {str(spec.target): node for spec, node in pairs if spec.kind == OutputKind.BUFFER_MUTATION}


def mutated_buffers(program: ExportedProgram) -> dict[Node, str]:
    mutated = writers(program)
    return {node: target for node, target in placeholders(program, InputKind.BUFFER).items() if target in mutated}


def constants(program: ExportedProgram) -> dict[Node, str]:
    """The placeholders of parameters, constants and buffers that this program never writes."""
    mutated = writers(program)
    stored = placeholders(program, *STORED)
    return {node: target for node, target in stored.items() if target not in mutated}


def drop_stored(program: ExportedProgram, unread: Mapping[Node, str]) -> None:
    """Remove stored inputs that only export's checks still use. Each comes with the name of its tensor."""
    for node in unread:
        for each in [*node.users, node]:
            program.graph.erase_node(each)
    specs, names = program.graph_signature.input_specs, {node.name for node in unread}
    specs[:] = [spec for spec in specs if spec.arg.name not in names]
    for target in set(unread.values()) - {spec.target for spec in specs}:
        program.state_dict.pop(target, None)
        program.constants.pop(target, None)


def user_inputs(program: ExportedProgram) -> list[Node]:
    return list(placeholders(program, InputKind.USER_INPUT))


def user_outputs(program: ExportedProgram) -> list[Node]:
    """A method may also return plain constants, but a partition never does."""
    pairs = zip(program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True)
    return [value for spec, value in pairs if spec.kind == OutputKind.USER_OUTPUT]
