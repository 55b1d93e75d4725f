"""`run_decompositions` for a program that repeats itself: each distinct call is traced once.

The layers of a model make the same calls on tensors of the same shapes. One sample of each goes into a small program,
which torch traces, and what a sample became is copied to the place of every call like it.
"""

import itertools
import operator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from pomona.backends.fx import programs
from pomona.backends.fx.effects import STORAGE_READERS
from pomona.backends.fx.nodes import aten, is_tensor, val
from pomona.backends.fx.operators import graphs
from pomona.backends.fx.shapes import fake_like, same_layout, same_type, tensors_in, value_key
from pomona.backends.fx.sizes import SYMBOLIC
from pomona.backends.fx.tags import tag_reason
from pomona.backends.passes.rewriter import provenance, results_meta
from pomona.backends.private.of_torch import FakeTensor, OpOverload, is_composite, is_preservable
from pomona.backends.table import Expansion
from pomona.backends.tracing.writes import chain_writes

MOST_DISTINCT = 0.5  # Of the calls. With more samples, tracing the whole program is as fast.
_CHECKS = {aten._assert_async.msg, aten._assert_scalar.default}

# It ends a sample, and holds its results. As outputs of the program, views would be compared with their bases.
_LIBRARY = torch.library.Library("pomona", "FRAGMENT")
_LIBRARY.define("end_of_sample(Tensor[] results) -> Tensor")
torch.library.register_fake("pomona::end_of_sample", lambda results: torch.empty(0), lib=_LIBRARY)
_END = torch.ops.pomona.end_of_sample.default


class _NeedsWholeTrace(Exception):
    """What a call becomes depends on more than its operands, or changes what later calls become."""


@dataclass
class _Sample:
    """One distinct call, and what tracing made of it."""

    call: Node
    operands: list[Node] = field(default_factory=list)  # The traced program's inputs for the call's tensors.
    steps: list[Node] = field(default_factory=list)
    results: list[Node] = field(default_factory=list)


def run_decompositions(program: ExportedProgram, table: dict[Any, Expansion]) -> ExportedProgram:
    """As `program.run_decompositions(table)`, for a private copy."""
    try:
        _require_plain(program)
        if (writes := chain_writes(program)) is not None:
            samples = _samples(program.graph, table)
            distinct = list({id(each): each for each in samples.values()}.values())
            if len(distinct) <= MOST_DISTINCT * sum(node.op == "call_function" for node in program.graph.nodes):
                return _Splicer(program, _trace(program, distinct, table)).spliced(samples, writes)
    except _NeedsWholeTrace:
        pass
    return program.run_decompositions(table)


def _require_plain(program: ExportedProgram) -> None:
    """No size from the data, no reader of a storage, no tensor subclass and no token that orders effects."""
    if programs.placeholders(program, InputKind.TOKEN, InputKind.CUSTOM_OBJ):
        raise _NeedsWholeTrace
    for node in (node for part in graphs(program.graph_module) for node in part.graph.nodes):
        if node.meta.get("unbacked_bindings") or node.target in STORAGE_READERS or node.op == "call_module":
            raise _NeedsWholeTrace
    for tensor in tensors_in([val(node) for node in program.graph.nodes]):
        if type(tensor) is not FakeTensor or tensor.layout != torch.strided or tensor.is_complex():
            raise _NeedsWholeTrace


def _is_number(node: Node) -> bool:
    return isinstance(val(node), (*SYMBOLIC, int, float))


def _tensor_operands(call: Node) -> list[Node]:
    return [source for source in call.all_input_nodes if is_tensor(source)]


def _results(call: Node) -> list[Node]:
    """`call`, or the items that are taken of it."""
    return [call] if is_tensor(call) else list(call.users)


def _is_final(call: Node, table: dict[Any, Expansion]) -> bool:
    """Whether tracing would leave `call` as it is."""
    op = call.target
    if op in (operator.getitem, *_CHECKS) or _is_number(call):
        return True
    if op in table or not isinstance(op, OpOverload) or op._schema.is_mutable:
        return False
    return is_preservable(op) if is_composite(op) else torch.Tag.core in op.tags or op.namespace == "pomona"


def _samples(graph: Graph, table: dict[Any, Expansion]) -> dict[Node, _Sample]:
    """The sample of each call that tracing may change."""
    distinct, samples = dict[object, _Sample](), {}
    for call in graph.nodes:
        if call.op != "call_function" or _is_final(call, table):
            continue
        if not (results := _results(call)) or not all(map(is_tensor, results)):
            raise _NeedsWholeTrace
        taken = [item.args[1] for item in results if item is not call]
        places = map_arg((call.args, call.kwargs), call.all_input_nodes.index)  # One node may be several operands.
        arguments = map_arg((call.args, call.kwargs), lambda source: source if source.op == "get_attr" else val(source))
        key = call.target, tag_reason(call), value_key([arguments, places, taken])
        samples[call] = distinct.setdefault(key, _Sample(call))
    return samples


def _sized_inputs(program: ExportedProgram) -> list[Node]:
    """The inputs that tracing reads dynamic sizes from."""
    return [node for node in programs.user_inputs(program) if _is_sized(val(node))]


def _is_sized(value: object) -> bool:
    return isinstance(value, (torch.Tensor, *SYMBOLIC)) and has_free_symbols(value)


def _trace(program: ExportedProgram, samples: list[_Sample], table: dict[Any, Expansion]) -> ExportedProgram:
    """Trace the samples together, and fill them in. The result's first inputs are the sized ones of `program`."""
    graph, copies = Graph(), dict[Node, Node]()

    def add_input(like: Node) -> Node:
        node, value = graph.placeholder(f"input_{len(graph.nodes)}"), val(like)
        node.meta["val"] = fake_like(value, value.fake_mode, value.shape, value.stride()) if is_tensor(like) else value
        return node

    def copy_of(node: Node) -> Node:
        """A number or a body. A size is read from an input or from an operand, or else the node is not there."""
        if node not in copies:
            if is_tensor(node) or node.op == "placeholder":
                raise _NeedsWholeTrace
            copies[node] = graph.node_copy(node, copy_of)
        return copies[node]

    copies.update((node, add_input(node)) for node in _sized_inputs(program))
    operands = [{source: add_input(source) for source in _tensor_operands(each.call)} for each in samples]
    ends = []
    for sample, own in zip(samples, operands, strict=True):
        own.update((source, copy_of(source)) for source in sample.call.all_input_nodes if not is_tensor(source))
        own[sample.call] = graph.node_copy(sample.call, own.__getitem__)
        results = [own.get(each) or graph.node_copy(each, own.__getitem__) for each in _results(sample.call)]
        ends.append(graph.call_function(_END, (results,)))
        ends[-1].meta["nn_module_stack"] = {}
    graph.output(tuple(ends))

    traced = programs.flat_program(program, graph, {}, {})
    traced = traced.run_decompositions(table) if samples else traced
    _require_plain(traced)
    inputs, pending = iter(programs.user_inputs(traced)[len(_sized_inputs(program)) :]), iter(samples)
    steps: list[Node] = []
    for node in traced.graph.nodes:
        if node.target is _END:
            sample = next(pending)
            sample.operands = [next(inputs) for _ in _tensor_operands(sample.call)]
            sample.steps, sample.results, steps = steps, list(node.args[0]), []
            for old, new in zip(_results(sample.call), sample.results, strict=True):
                if not same_type(val(old), val(new)) or not same_layout(val(old), val(new)):
                    raise _NeedsWholeTrace
        elif node.op == "call_function" and not _is_number(node) and node.target is not aten._assert_scalar.default:
            steps.append(node)
    if not _size_checks(traced.graph) <= _size_checks(program.graph):
        raise _NeedsWholeTrace
    return traced


def _size_checks(graph: Graph) -> set[object]:
    checks = graph.find_nodes(op="call_function", target=aten._assert_scalar.default)
    return {value_key(val(check.args[0])) for check in checks if isinstance(check.args[0], Node)}


class _Splicer:
    """Builds the graph in which each call is replaced by the steps of its sample."""

    def __init__(self, program: ExportedProgram, traced: ExportedProgram) -> None:
        self.program, self.traced, self.graph = program, traced, Graph()
        self.copies: dict[Node, Node] = {}  # Of the nodes of both programs. For a step, its latest one.
        self.numbers: dict[object, Node] = {}
        self.attributes: dict[str, object] = {}
        self.constants: dict[str, torch.Tensor] = {}
        self.input_specs = list(program.graph_signature.input_specs)

    def spliced(self, samples: dict[Node, _Sample], writes: dict[Node, Node]) -> ExportedProgram:
        self._add_inputs()
        for node in self.program.graph.nodes:
            if node in samples:
                self._add_steps(node, samples[node])
            elif _is_number(node):
                self._copy(node)
            elif node.op == "call_function" and node not in self.copies:
                self.copies[node] = self.graph.node_copy(node, self._copy)
        buffers, output = programs.placeholders(self.program, InputKind.BUFFER), self.program.graph.output_node()
        updates = {target: self._new_value(writes[node]) for node, target in buffers.items() if node in writes}
        values = (*updates.values(), *map_arg(output.args[0], self._copy))
        self.graph.output(values).meta = dict(output.meta)
        specs = [OutputSpec(OutputKind.BUFFER_MUTATION, TensorArgument(""), target) for target in updates]
        specs = programs.renamed([*specs, *self.program.graph_signature.output_specs], values)
        signature = ExportGraphSignature(self.input_specs, specs)
        program = programs.with_graph(self.program, self.graph, signature, self.attributes)
        program.constants.update(self.constants)
        program.graph.eliminate_dead_code()
        return program

    def _add_inputs(self) -> None:
        """The program's own, with the tensors that the decompositions made from literals before the user's."""
        for node in self.program.graph.find_nodes(op="placeholder"):
            self.copies[node] = programs.copy_node(self.graph, node, {})
        sized = map(self._copy, _sized_inputs(self.program))
        self.copies.update(zip(programs.user_inputs(self.traced), sized, strict=False))
        given = [self.copies[node] for node in programs.user_inputs(self.program)]
        for node, target in programs.placeholders(self.traced, *programs.STORED).items():
            name = next(name for n in itertools.count() if self._is_free(name := f"literal_{n}"))
            with self.graph.inserting_before(given[0]) if given else nullcontext():
                new = self.copies[node] = self.graph.placeholder(f"c_{name}")
            new.target, new.meta, self.constants[name] = new.name, dict(node.meta), self.traced.constants[target]
            spec = InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(new.name), name)
            self.input_specs.insert(len(self.input_specs) - len(given), spec)

    def _is_free(self, name: str) -> bool:
        return not any(name in table for table in (self.constants, self.program.constants, self.program.state_dict))

    def _add_steps(self, call: Node, sample: _Sample) -> None:
        self.copies.update(zip(sample.operands, map(self._copy, _tensor_operands(call)), strict=True))
        for step in sample.steps:
            new = self.copies[step] = self.graph.node_copy(step, self._copy)
            new.meta = {**provenance(call), **results_meta(step)}
        self.copies.update(zip(_results(call), map(self._copy, sample.results), strict=True))

    def _copy(self, node: Node) -> Node:
        """The copy of a node. That of a number or a body is made on demand."""
        if node in self.copies:
            return self.copies[node]
        if node.op == "get_attr":
            self.attributes[name := f"body_{len(self.attributes)}"] = programs.attribute(node)
            self.copies[node] = self.graph.create_node("get_attr", name)
        elif node.op == "call_function" and _is_number(node):
            if (key := value_key(val(node))) not in self.numbers:
                self.numbers[key] = self.graph.node_copy(node, self._copy)
            self.copies[node] = self.numbers[key]
        else:  # A size that tracing reads from the operand of a later sample.
            raise _NeedsWholeTrace
        return self.copies[node]

    def _new_value(self, write: Node) -> Node:
        """A buffer that is overwritten does not depend on its old value."""
        value = self.copies[write]
        source = value.all_input_nodes[-1] if value.target is aten.copy.default else value
        return source if is_tensor(source) and same_type(val(source), val(value)) else value
