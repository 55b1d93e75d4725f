"""A language model's second method, which gives the logits of each of a few positions, and so checks a draft."""

import copy
from collections.abc import Collection
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node, map_arg

from pomona.compile_specs.task import MOST_SCORED, Decoding

aten = torch.ops.aten


def scoring_program(program: ExportedProgram, decoding: Decoding) -> ExportedProgram | None:
    """`program` without its choice of the last position, on the same weights and state. None if it has no such form.

    The two differ only after that choice, so only that part is traced again.
    """
    graph, most = Graph(), min(MOST_SCORED, decoding.chunk)
    graph.output(graph.graph_copy(program.graph, {}))
    module, choices = (
        GraphModule(program.graph_module, graph),
        _choices_of_the_last(graph, program.graph_signature.user_inputs),
    )
    if not choices or most < 2:
        return None
    changed = {user for node in choices for user in node.users}
    for node in choices:
        node.replace_all_uses_with(node.all_input_nodes[0])
        graph.erase_node(node)
    try:
        _infer_again(module, changed)
    except RuntimeError:  # The head was traced with sizes that fit only one position.
        return None

    signature = copy.deepcopy(program.graph_signature)
    for spec, node in zip(signature.output_specs, graph.output_node().all_input_nodes, strict=True):
        spec.arg.name = node.name
    (input_ids,) = (node for node in graph.find_nodes(op="placeholder") if node.name == signature.user_inputs[0])
    ranges, length = dict(program.range_constraints), input_ids.meta["val"].shape[1].node.expr
    ranges[length] = type(ranges[length])(ranges[length].lower, most)
    return ExportedProgram(
        module,
        graph,
        signature,
        program.state_dict,
        ranges,
        program.module_call_graph,
        (tuple(each[..., :most].clone() for each in program.example_inputs[0]), {}),
        program.constants,
        verifiers=program.verifiers,
    )


def _infer_again(module: GraphModule, changed: set[Node]) -> None:
    """Find the shapes of the `changed` nodes and of all that follow from them, assuming nothing new of the length."""
    mode = next(iter(module.graph.nodes)).meta["val"].fake_mode

    def value(node: Node) -> Any:
        return module.get_submodule(str(node.target)) if node.op == "get_attr" else node.meta["val"]

    # As in tracing. Without the Python dispatcher, an operator such as pad takes only sizes that are static.
    with mode, enable_python_dispatcher(), mode.shape_env.error_on_new_guards(), torch.no_grad():
        for node in module.graph.nodes:
            if node in changed and node.op == "call_function":
                args, kwargs = map_arg((node.args, node.kwargs), value)
                node.meta["val"] = node.target(*args, **kwargs)
                changed.update(node.users)


def _choices_of_the_last(graph: Graph, inputs: Collection[object]) -> list[Node]:
    """The slices that lead to the result. There are none if a position's logits also depend on the call's length."""
    found, seen, pending = [], set[Node](), [graph.output_node()]
    while pending:
        node = pending.pop()
        if node.op == "placeholder" and node.name in inputs:
            return []
        if node.target is aten.slice.Tensor and node.args[1:3] == (1, -1):
            found.append(node)
            if not isinstance(node.all_input_nodes[0].meta["val"].shape[1], int):
                continue
        pending += set(node.all_input_nodes) - seen
        seen.update(node.all_input_nodes)
    return found
