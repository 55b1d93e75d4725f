"""Cut a run of operators out of a program, as a program of its own that takes eager's values as inputs."""

import operator
from dataclasses import dataclass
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
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._pytree import tree_structure

from pomona.backends.fx import programs
from pomona.backends.fx.sizes import linear_form
from pomona.backends.partition.plan import calls, is_scalar
from pomona.tools.verify.eager import copied


@dataclass(frozen=True)
class Piece:
    program: ExportedProgram
    inputs: list[Any]
    expected: list[Any]


class Cutter:
    """A piece keeps its weights, its state and its dynamic sizes, so it lowers as it did inside the whole."""

    def __init__(self, program: ExportedProgram, values: dict[Node, Any]) -> None:
        self._program, self._values = program, values
        self._stored = programs.placeholders(program, *programs.STORED)
        self._writers = programs.writers(program)
        self._fixed = {*programs.constants(program), *program.graph.find_nodes(op="get_attr")}
        for node in calls(program.graph):  # Such as a dequantize, which has to stay with its matmul.
            if node.all_input_nodes and self._fixed.issuperset(node.all_input_nodes):
                self._fixed.add(node)
        self.operators = [
            node for node in calls(program.graph) if not is_scalar(node) and node.target is not operator.getitem
        ]

    def cut(self, start: int, stop: int) -> Piece:
        own = set(self.operators[start:stop])
        own |= {user for node in own for user in node.users if user.target is operator.getitem}
        inside, taken = self._closure(own)
        outputs = [
            n for n in sorted(own) if isinstance(n.meta.get("val"), torch.Tensor) and not own.issuperset(n.users)
        ]
        # State that the piece only reads becomes an input, or it would be folded as a constant.
        unwritten = {name for name, writer in self._writers.items() if writer not in outputs}
        stored = sorted(node for node in taken if node in self._stored and self._stored[node] not in unwritten)
        inputs = sorted(taken.difference(stored))
        inputs += self._size_givers(inputs)
        graph, copies = Graph(), {}
        for node in [*stored, *inputs]:
            copies[node] = graph.placeholder(node.name)
            copies[node].target, copies[node].meta["val"] = copies[node].name, _dense(node.meta["val"])
        for node in sorted(inside):
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if node.target is torch.ops.aten.view.default:  # The inputs no longer have the strides that it relied on.
                copies[node].target = torch.ops.aten.reshape.default
        return self._assemble(graph, copies, stored, inputs, outputs)

    def _closure(self, own: set[Node]) -> tuple[set[Node], set[Node]]:
        """`own` with the sizes and constants that it computes on the way, and the values that all of these take."""
        inside, taken, pending = set(own), set(), list(own)
        while pending:
            for source in set(pending.pop().all_input_nodes) - inside:
                if source.op != "placeholder" and (source in self._fixed or is_scalar(source)):
                    inside.add(source)
                    pending.append(source)
                else:
                    taken.add(source)
        for node in calls(self._program.graph):  # What export asserts about those sizes.
            sources = node.all_input_nodes
            if is_scalar(node) and sources and all(source in inside and is_scalar(source) for source in sources):
                inside.add(node)
        return inside, taken

    def _size_givers(self, inputs: list[Node]) -> list[Node]:
        """The model's inputs that give a size which the piece would see only as in batch * length."""
        missing = {symbol for node in inputs for symbol in free_symbols(node.meta["val"])}
        missing -= {symbol for node in inputs for symbol, *form in _sizes(node) if form == [1, 0]}
        return [
            node
            for node in programs.user_inputs(self._program)
            if node not in inputs and any(form[0] in missing for form in _sizes(node))
        ]

    def _assemble(
        self, graph: Graph, copies: dict[Node, Node], stored: list[Node], inputs: list[Node], outputs: list[Node]
    ) -> Piece:
        def argument(node: Node) -> Any:
            return (SymIntArgument if is_scalar(node) else TensorArgument)(copies[node].name)

        tensors: dict[str, Any] = {}
        input_specs = []
        for node in stored:
            name, value = self._stored[node], self._values[node]
            is_parameter = isinstance(value, torch.nn.Parameter)
            tensors[name] = value if is_parameter else copied([value])[0]
            kind, persistent = (InputKind.PARAMETER, None) if is_parameter else (InputKind.BUFFER, True)
            input_specs.append(InputSpec(kind, argument(node), name, persistent))
        input_specs += [InputSpec(InputKind.USER_INPUT, argument(node), None) for node in inputs]
        written = {name: node for name, node in self._writers.items() if name in tensors}
        output_specs = [OutputSpec(OutputKind.BUFFER_MUTATION, argument(node), name) for name, node in written.items()]
        output_specs += [OutputSpec(OutputKind.USER_OUTPUT, argument(node), None) for node in outputs]
        graph.output(tuple(copies[node] for node in [*written.values(), *outputs]))

        example, expected = (copied([self._values[node] for node in nodes]) for nodes in (inputs, outputs))
        trees = tree_structure((tuple(example), {})), tree_structure(tuple(expected))
        used = {symbol for node in copies for symbol in free_symbols(node.meta.get("val"))}
        program = ExportedProgram(
            self._program.graph_module,
            graph,
            ExportGraphSignature(input_specs, output_specs),
            tensors,
            {symbol: span for symbol, span in self._program.range_constraints.items() if symbol in used},
            [ModuleCallEntry("", ModuleCallSignature([], [], *trees, [copies[node].name for node in inputs]))],
            (tuple(example), {}),
        )
        program._guards_code = []  # They name the whole model's inputs, which have met them.
        return Piece(program, example, expected)


def _sizes(node: Node) -> list[Any]:
    """The value's dynamic sizes, as (symbol, scale, offset)."""
    fake = node.meta.get("val")
    return [form for size in getattr(fake, "shape", [fake]) if (form := linear_form(size))]


def _dense(fake: Any) -> Any:
    if not isinstance(fake, torch.Tensor):
        return fake
    with fake.fake_mode:  # type: ignore[attr-defined]
        return torch.empty([_fresh(size) for size in fake.shape], dtype=fake.dtype)


def _fresh(size: Any) -> Any:
    """Tracing goes by identity: a size that is also another input's stride would be read with `sym_stride`."""
    return size if isinstance(size, int) else size.node.shape_env.create_symintnode(size.node.expr, hint=size.node.hint)
