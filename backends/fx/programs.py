"""The parts of an ExportedProgram that lowering needs: weights, state, inputs and outputs."""

import copy
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    SymIntArgument,
    TensorArgument,
)
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_structure

from pomona.backends.private.of_torch import LazyGraphModule

STORED = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


def with_graph(
    program: ExportedProgram, graph: Graph, signature: ExportGraphSignature, root: Mapping[str, object] | None = None
) -> ExportedProgram:
    """A program with another graph, and those of the tensors of `program` that `signature` names.

    `root` has the targets of the graph's `get_attr` nodes, if `program` does not. Nothing is verified, to save time.
    """
    copied, targets = copy.copy(program), {spec.target for spec in signature.input_specs}
    copied._graph_module = LazyGraphModule(program.graph_module if root is None else dict(root), graph)
    copied._graph_module.meta.update(program.graph_module.meta)
    copied._graph_signature = signature
    copied._state_dict = {name: tensor for name, tensor in program.state_dict.items() if name in targets}
    copied._constants = {name: tensor for name, tensor in program.constants.items() if name in targets}
    return copied


def attribute(node: Node) -> Any:
    """What a `get_attr` node stands for."""
    return attrgetter(str(node.target))(node.graph.owning_module)


def copy_node(graph: Graph, node: Node, copies: Mapping[Node, Node]) -> Node:
    """Copying renames a node that shadows a builtin, such as "input". A signature knows its inputs by name."""
    new = graph.node_copy(node, copies.__getitem__)
    if node.op == "placeholder":
        new.name = node.name
    return new


def renamed(specs: Iterable[OutputSpec], values: Iterable[object]) -> list[OutputSpec]:
    """The specs of outputs that these nodes now give."""
    return [
        replace(spec, arg=replace(spec.arg, name=value.name) if isinstance(value, Node) else spec.arg)
        for spec, value in zip(specs, values, strict=True)
    ]


def results(graph: Graph) -> Sequence[Any]:
    """What a program's graph returns: nodes, and for a method also plain constants."""
    return graph.output_node().args[0]  # type: ignore[return-value]


def private_copy(program: ExportedProgram) -> ExportedProgram:
    """A program whose graph and signature can be changed freely. It shares the tensors."""
    graph, copies, signature = Graph(), dict[Node, Node](), program.graph_signature
    for node in program.graph.nodes:
        copies[node] = copy_node(graph, node, copies)
    root = {node.target: attribute(node) for node in program.graph.find_nodes(op="get_attr", sort=False)}
    root = {name: copy.deepcopy(each) if isinstance(each, GraphModule) else each for name, each in root.items()}
    inputs = [replace(spec, arg=copy.copy(spec.arg)) for spec in signature.input_specs]
    outputs = renamed(signature.output_specs, results(graph))
    return with_graph(program, graph, ExportGraphSignature(inputs, outputs), root)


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
    pairs = zip(program.graph_signature.output_specs, results(program.graph), strict=True)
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
    pairs = zip(program.graph_signature.output_specs, results(program.graph), strict=True)
    return [value for spec, value in pairs if spec.kind == OutputKind.USER_OUTPUT]


def flat_program(
    source: ExportedProgram, graph: Graph, stored: Mapping[str, InputSpec], updates: Mapping[int, str | None]
) -> ExportedProgram:
    """A program for a graph that is made of parts of `source`. It takes and returns flat tuples.

    `stored` has the specs of the inputs that it holds itself, by name, and `updates` the buffer that an output is for.
    """

    def argument(node: Node) -> TensorArgument | SymIntArgument:
        return (SymIntArgument if isinstance(node.meta.get("val"), torch.SymInt) else TensorArgument)(node.name)

    inputs = [
        replace(stored.get(node.name) or InputSpec(InputKind.USER_INPUT, argument(node), None), arg=argument(node))
        for node in graph.find_nodes(op="placeholder")
    ]
    outputs = [
        OutputSpec(
            OutputKind.BUFFER_MUTATION if place in updates else OutputKind.USER_OUTPUT,
            argument(node),
            updates.get(place),
        )
        for place, node in enumerate(results(graph))
    ]
    program = with_graph(source, graph, ExportGraphSignature(inputs, outputs))
    in_spec = tree_structure(((0,) * (len(inputs) - len(stored)), {}))
    call = ModuleCallSignature([], [], in_spec, tree_structure((0,) * (len(outputs) - len(updates))))
    program._module_call_graph, program._example_inputs, program._guards_code = [ModuleCallEntry("", call)], None, []
    return program
