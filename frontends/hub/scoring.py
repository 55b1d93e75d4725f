"""A language model's second method, which gives the logits of each of a few positions, and so checks a draft."""

import torch
from torch.export import Dim, ExportedProgram
from torch.fx import GraphModule, Node

from pomona.compile_specs.task import MOST_SCORED, Decoding

aten = torch.ops.aten


def scoring_program(program: ExportedProgram, decoding: Decoding) -> ExportedProgram | None:
    """`program` without its choice of the last position, on the same weights and state. None if it has no such form."""
    module, most = program.module(check_guards=False), min(MOST_SCORED, decoding.chunk)
    choices = _choices_of_the_last(module)
    if not choices or most < 2:
        return None
    for node in choices:
        node.replace_all_uses_with(node.all_input_nodes[0])
        module.graph.erase_node(node)
    module.recompile()
    length, example = Dim("tokens", min=1, max=most), [each[..., :most].clone() for each in program.example_inputs[0]]
    try:
        with torch.no_grad():
            return torch.export.export(module, tuple(example), dynamic_shapes=({1: length}, {0: length}))
    except RuntimeError:  # The head was traced with sizes that fit only one position.
        return None


def _choices_of_the_last(module: GraphModule) -> list[Node]:
    """The slices that lead to the result. There are none if a position's logits also depend on the call's length."""
    found, seen, pending = [], set[Node](), [module.graph.output_node()]
    while pending:
        node = pending.pop()
        if node.op == "placeholder":
            return []
        if node.target is aten.slice.Tensor and node.args[1:3] == (1, -1):
            found.append(node)
            if not isinstance(node.all_input_nodes[0].meta["val"].shape[1], int):
                continue
        pending += set(node.all_input_nodes) - seen
        seen.update(node.all_input_nodes)
    return found
