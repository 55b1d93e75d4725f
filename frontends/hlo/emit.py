"""Writes the terms that a result needs as FX graphs, and those as an ExportedProgram."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.utils import _pytree as pytree

from pomona.frontends.hlo.builder import Builder, terms_in
from pomona.frontends.hlo.values import Term, Value, aten

_MAX_EXAMPLE_BYTES = 2**30


@dataclass(frozen=True, eq=False)
class Subgraph:
    """A branch or a part of a loop, as an argument of a higher-order operator."""

    parameters: Sequence[Term]
    result: Term | tuple[Term, ...]


def own_tensors(g: Builder, values: Iterable[Value]) -> tuple[Term, ...]:
    """Whole, contiguous tensors that share memory with nothing else, as higher-order operators demand."""
    terms: list[Term] = []
    for value in values:
        term = g.whole(value)
        fake = g.empty(value.shape, value.dtype)
        terms.append(g.record(aten.clone.default, (term,), fake, memory_format=torch.contiguous_format).term)
    return tuple(terms)


def needed(results: Iterable[Term], newer_than: int = -1) -> list[Term]:
    """The terms that the results depend on, oldest first. Nothing behind a term up to `newer_than` is visited."""
    seen, pending = set(), list(results)
    while pending:
        if (term := pending.pop()) not in seen:
            seen.add(term)
            if term.serial > newer_than:
                pending += terms_in(term.args)
    return sorted(seen, key=lambda term: term.serial)


def exported_program(g: Builder, inputs: Sequence[Term], results: Sequence[Value]) -> ExportedProgram:
    outputs: dict[Term, None] = {}
    for result in results:
        term = g.whole(result)
        outputs[own_tensors(g, [result])[0] if term.target is None or term in outputs else term] = None
    constants = {f"constant{i}": term for i, term in enumerate(t for t in needed(outputs) if t.is_constant)}
    names = {term: f"c_{name}" for name, term in constants.items()} | {t: f"arg{i}" for i, t in enumerate(inputs)}
    module = _graph_module(names, tuple(outputs))
    returned = module.graph.output_node().all_input_nodes
    signature = ExportGraphSignature(
        [InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(names[term]), name) for name, term in constants.items()]
        + [InputSpec(InputKind.USER_INPUT, TensorArgument(names[term]), None) for term in inputs],
        [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(n.name), None) for n in returned],
    )
    call = ModuleCallSignature(
        inputs=[],
        outputs=[],
        in_spec=pytree.tree_structure(((0,) * len(inputs), {})),
        out_spec=pytree.tree_structure(0 if len(outputs) == 1 else (0,) * len(outputs)),
        forward_arg_names=[names[term] for term in inputs],
    )
    return ExportedProgram(
        root=module,
        graph=module.graph,
        graph_signature=signature,
        state_dict={},
        range_constraints={},
        module_call_graph=[ModuleCallEntry("", call)],
        example_inputs=_examples([term.fake for term in inputs]),
        constants={name: _packed(term.known) for name, term in constants.items()},
    )


def _examples(inputs: list[torch.Tensor]) -> Any:
    """Inputs for those who want to run the program: seeded random floats, and zeros, which are valid indices."""
    if sum(like.nbytes for like in inputs) > _MAX_EXAMPLE_BYTES:
        return None
    random, examples = torch.Generator().manual_seed(0), (torch.zeros(x.shape, dtype=x.dtype) for x in inputs)
    return tuple(x.normal_(generator=random) if x.is_floating_point() else x for x in examples), {}


def _packed(tensor: Any) -> torch.Tensor:
    """A folded slice or transpose is a view of another constant, and needs a storage of its own to be saved."""
    if tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes:
        return tensor.view(-1).view(tensor.shape)  # with the usual strides on its unit axes
    return tensor.clone(memory_format=torch.contiguous_format)


def _graph_module(parameters: dict[Term, str], result: Any) -> fx.GraphModule:
    root, graph = torch.nn.Module(), fx.Graph()
    nodes = {term: graph.placeholder(name) for term, name in parameters.items()}
    children: list[str] = []

    def argument(item: Any) -> Any:
        if not isinstance(item, Subgraph):
            return nodes[item] if isinstance(item, Term) else item
        children.append(name := f"subgraph{len(children)}")
        root.add_module(name, _graph_module({term: f"arg{i}" for i, term in enumerate(item.parameters)}, item.result))
        return graph.create_node("get_attr", name)

    newest_outside = max((term.serial for term in parameters if not term.is_constant), default=-1)
    for term in needed(terms_in(result), newest_outside):
        if term not in nodes:
            node = graph.call_function(term.target, fx.node.map_aggregate(term.args, argument), dict(term.kwargs))
            nodes[term] = node
            if term.trace:
                node.meta["stack_trace"] = term.trace
    for term, node in nodes.items():
        node.meta["val"] = term.fake
    graph.output(fx.node.map_aggregate(result, argument))
    return fx.GraphModule(root, graph)
