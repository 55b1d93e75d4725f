"""Cut the partitions out of a method, and put a call of a delegate in the place of each."""

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from executorch.exir import lowered_backend_module
from executorch.exir.delegate import executorch_call_delegate
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputKind
from torch.fx import Graph, Node, map_arg

from pomona.backends.fallback.layouts import memory_format
from pomona.backends.fx import programs
from pomona.backends.fx.nodes import val
from pomona.backends.private.of_torch import detect_fake_mode

# Or ExecuTorch drops, as dead code, a delegate whose only result is the new state.
torch.fx.has_side_effect(executorch_call_delegate)


class _Partition(ExportedProgram):
    """Each of ExecuTorch's passes finds a delegate's results by running its program on fake tensors."""

    def __init__(self, program: ExportedProgram, results: list[tuple[torch.Tensor, torch.memory_format]]) -> None:
        vars(self).update(vars(program))
        self.results = results

    def module(self, check_guards: bool = True) -> Any:
        if detect_fake_mode() is None:
            return super().module(check_guards)
        return lambda *inputs: tuple(torch.empty(x.shape, dtype=x.dtype, memory_format=how) for x, how in self.results)


class LoweredBackendModule(lowered_backend_module.LoweredBackendModule):
    """Nothing changes it, so it is never copied. torch knows the class by its name."""

    def __deepcopy__(self, memo: object) -> Self:
        return self


@dataclass(frozen=True)
class Cut:
    """One partition as a program of its own, and the nodes of the method that it takes and gives."""

    program: ExportedProgram
    nodes: list[Node]
    inputs: list[Node]
    outputs: list[Node]


def cut(program: ExportedProgram, nodes: list[Node], held: Collection[Node]) -> Cut:
    """`held` has the weights and buffers that live in delegates."""
    inside, output = set(nodes), program.graph.output_node()
    sources = list({source: None for node in nodes for source in node.all_input_nodes if source not in inside})
    stored = [source for source in sources if source in held]
    inputs = [source for source in sources if source not in held and source.op != "get_attr"]
    new_values, buffers = programs.writers(program), programs.mutated_buffers(program)
    updated = [buffers[source] for source in stored if source in buffers]
    by_spec = zip(program.graph_signature.output_specs, output.args[0], strict=True)
    given = [(value, spec.target) for spec, value in by_spec if isinstance(value, Node) and spec.target not in updated]
    returned = dict(reversed(given))  # Writes come first, and a node may be both written and returned.
    outputs = [node for node in nodes if node in returned or not inside.issuperset(node.users.keys() - {output})]

    graph, copies = Graph(), dict[Node, Node]()
    for source in [*stored, *inputs]:
        new = copies[source] = graph.placeholder(source.name)
        new.target, new.meta = new.name, dict(source.meta)
    for node in [*(source for source in sources if source.op == "get_attr"), *nodes]:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in [*map(new_values.__getitem__, updated), *outputs]))
    specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
    own = {copies[source].name: specs[source.name] for source in stored}
    partition = programs.flat_program(program, graph, own, dict(enumerate(updated)))

    # Results are row-major, but for one that ExecuTorch copies into a channels-last input or buffer.
    targets = {name: memory_format(node) for node, name in programs.placeholders(program, *InputKind).items()}
    formats = [targets.get(returned.get(node) or "") or torch.contiguous_format for node in outputs]
    return Cut(_Partition(partition, [*zip(map(val, outputs), formats, strict=True)]), nodes, inputs, outputs)


def call_delegates(
    program: ExportedProgram, delegates: Sequence[tuple[Cut, LoweredBackendModule]], held: Collection[Node]
) -> ExportedProgram:
    """What is left of `program` for ExecuTorch. `delegates` are in an order in which they can run."""
    graph, copies, root = Graph(), dict[Node, Node](), dict[str, object]()
    claimed = {node for each, _ in delegates for node in each.nodes}
    output, signature = program.graph.output_node(), program.graph_signature
    state = {target for node, target in programs.mutated_buffers(program).items() if node in held}
    results = [pair for pair in zip(signature.output_specs, output.args[0], strict=True) if pair[0].target not in state]
    returned = {value for _, value in results if isinstance(value, Node)}

    def stays(node: Node) -> bool:
        if node in held or node.op == "get_attr":
            return node in returned or not claimed.issuperset(node.users.keys() - {output})
        return node not in claimed and node is not output

    def add_ready(nodes: list[Node]) -> list[Node]:
        """Returns those that have to wait for a delegate."""
        for node in nodes:
            if all(source in copies for source in node.all_input_nodes):
                copies[node] = programs.copy_node(graph, node, copies)
                if node.op == "get_attr":
                    root[str(node.target)] = programs.attribute(node)
        return [node for node in nodes if node not in copies]

    waiting = add_ready([node for node in program.graph.nodes if stays(node)])
    for index, (each, module) in enumerate(delegates):
        root[name := f"lowered_module_{index}"] = module
        call = graph.call_function(executorch_call_delegate, (graph.get_attr(name), *map(copies.get, each.inputs)))
        call.meta = {"val": [val(node) for node in each.outputs], "nn_module_stack": {}}
        for place, node in enumerate(each.outputs):
            copies[node] = graph.call_function(operator.getitem, (call, place))
            copies[node].meta = {"val": val(node), "nn_module_stack": {}}
        waiting = add_ready(waiting)
    values = map_arg(tuple(value for _, value in results), copies.__getitem__)
    graph.output(values)
    names = {node.name for node in graph.find_nodes(op="placeholder")}
    inputs = [spec for spec in signature.input_specs if spec.arg.name in names]
    outputs = programs.renamed((spec for spec, _ in results), values)
    return programs.with_graph(program, graph, ExportGraphSignature(inputs, outputs), root)
