"""The stages of lowering, and the context in which they see all the methods of a file at once."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch.export import ExportedProgram

from pomona.backends.fx import programs
from pomona.backends.fx.operators import to_edge_operators
from pomona.backends.partition import buffers, delegates, prepare, signatures, state, unrunnable
from pomona.backends.partition.backend import FileContext, Progress, in_our_words
from pomona.backends.partition.plan import Plan
from pomona.backends.passes.rewriter import Derived
from pomona.compile_specs.signature import SHARED_STATE_KEY, SIGNATURE_KEY

if TYPE_CHECKING:
    from pomona.backends.partition.partitioner import DelegatePartitioner

logger = logging.getLogger("pomona")

TAG = "delegation_tag"  # ExecuTorch's key in a node's metadata.


@dataclass
class Method:
    """One method on its way through one partitioner."""

    name: str
    partitioner: "DelegatePartitioner"
    program: ExportedProgram  # As the last stage left it.
    plan: Plan = field(default_factory=lambda: Plan([], {}))
    specs: list[CompileSpec] = field(default_factory=list)  # Those of each of its partitions.

    @property
    def tags(self) -> list[str]:
        return [f"{self.partitioner.backend_id}_{number}" for number in range(len(self.plan.partitions))]


class Lowering(FileContext):
    """Takes the methods of one file from `torch.export` to calls of delegates.

    `prepare` and then `delegate` go through all the stages. Where ExecuTorch has to see every operator, the hooks in
    partitioner.py call the same stages, and let it do the cutting.
    """

    def __init__(self, exported: Mapping[str, ExportedProgram], progress: Progress | None = None) -> None:
        super().__init__(progress)
        self.exported = exported
        self.loose_signatures: dict[str, bytes] = {}  # Of methods with no delegate to carry one, by their key.
        self._signatures: dict[str, bytes] = {}
        self._derived: Derived = {}

    def prepare(self, partitioners: Mapping[str, "DelegatePartitioner"]) -> list[Method]:
        """Each method in the form in which it is partitioned."""
        methods = [Method(name, partitioners[name], program) for name, program in self.exported.items()]
        self._each(methods, "Functionalizing", self.functionalize)
        self.find_state({method.name: method.program for method in methods})
        self._each(methods, "Fusing", self.fuse)
        self._each(methods, "Decomposing", self.decompose)
        return methods

    def delegate(self, methods: list[Method]) -> dict[str, ExportedProgram]:
        """What is left of each method for ExecuTorch: calls of delegates, and the operators that fall back."""
        for method in methods:
            unrunnable.require_none(method.program)
        self._each(methods, "Partitioning", self.claim)
        left: dict[str, ExportedProgram] = {}
        for backend in dict.fromkeys(method.partitioner.backend for method in methods):
            left |= self._convert([method for method in methods if method.partitioner.backend is backend])
        return {name: left[name] for name in self.exported}

    def _each(self, methods: list[Method], doing: str, stage: Callable[[Method], None]) -> None:
        for method in methods:
            self.announce(f"{doing} {method.name}")
            stage(method)

    @in_our_words("Preparing the model")
    def functionalize(self, method: Method) -> None:
        """From here on the program is a copy, with no write in place."""
        partitioner, exported = method.partitioner, method.program
        partitioner.refusals = []
        partitioner.check(exported)
        for path in partitioner.exclusions.unmatched(prepare.every_call(exported)):
            logger.warning("exclude names %r, which is no operator and no module that this method runs.", path)
        method.program = partitioner.functionalized(exported)

    def find_state(self, functional: Mapping[str, ExportedProgram]) -> None:
        """A tensor that any method mutates is state in all of them."""
        self.state = state.FileState.of(self.exported, functional)

    @in_our_words("Preparing the model")
    def fuse(self, method: Method) -> None:
        buffers.declare(method.program, self.state.expect(method.name))
        buffers.give_tensor_result(method.program)
        method.partitioner.fuse(method.program, self._derived)

    @in_our_words("Preparing the model")
    def decompose(self, method: Method) -> None:
        """Afterwards each node is in a form that the backend takes, or else that ExecuTorch's kernels get right."""
        partitioner = method.partitioner
        program, plan = prepare.decomposed(method.program, partitioner.table, partitioner.plan)
        unrunnable.mark(plan)
        if partitioner.take_over_mutable_buffer:
            buffers.gather(program, self.state.shared(method.name), partitioner.plan)
        prepare.drop_unused_tensors(program)
        prepare.drop_gradients(program)
        method.program, method.plan = program, plan

    @in_our_words("Partitioning")
    def claim(self, method: Method) -> None:
        """Tag the nodes, weights and state of each partition, and write its compile specs."""
        name, partitioner, program = method.name, method.partitioner, method.program
        method.plan = partitioner.plan(program)
        for tag, members in zip(method.tags, method.plan.partitions, strict=True):
            for node in members:
                for each in (node, *(source for source in node.all_input_nodes if source.op == "get_attr")):
                    each.meta[TAG] = tag
        _place_data(partitioner, program)
        _report(partitioner, method.plan)
        self.state.settle(name, program, partitioner.table.name)
        if name not in self._signatures:  # The first partitioner of a method still sees all of it.
            self.guards[name] = signatures.guards(self.exported[name], program)
            signature = signatures.method_signature(self.exported[name], program, list(self.guards[name].values()))
            self._signatures[name] = signature.to_bytes()
            if not method.tags:
                self.loose_signatures[f"{SIGNATURE_KEY}.{name}"] = self._signatures[name]
        method.specs = [CompileSpec(SIGNATURE_KEY, self._signatures[name]), *partitioner.compile_specs(program)]
        if self.state.shared(name):
            method.specs.append(CompileSpec(SHARED_STATE_KEY, self.state.digest()))

    def _convert(self, methods: list[Method]) -> dict[str, ExportedProgram]:
        """Convert all the partitions of one backend together, so that they share their weights."""
        backend = methods[0].partitioner.backend
        held = {
            node for each in methods for node in each.program.graph.find_nodes(op="placeholder") if TAG in node.meta
        }
        cuts = {
            each.name: [delegates.cut(each.program, nodes, held) for nodes in each.plan.partitions] for each in methods
        }
        partitions = {name: [_in_edge_dialect(cut.program) for cut in own] for name, own in cuts.items()}
        specs = {each.name: [each.specs] * len(cuts[each.name]) for each in methods}
        results, left = backend.preprocess_file(partitions, specs, self), {}
        for method in methods:
            calls = [
                (
                    cut,
                    delegates.LoweredBackendModule(
                        cut.program, backend.__name__, result.processed_bytes, method.specs, result.data_store_output
                    ),
                )
                for cut, result in zip(cuts[method.name], results[method.name], strict=True)
            ]
            left[method.name] = delegates.call_delegates(method.program, calls, held)
        return left


def _in_edge_dialect(partition: ExportedProgram) -> ExportedProgram:
    """A copy in the form that ExecuTorch gives to `preprocess`."""
    program = programs.private_copy(partition)
    to_edge_operators(program.graph_module)
    return program


def _place_data(partitioner: "DelegatePartitioner", program: ExportedProgram) -> None:
    """Give each weight and each mutated buffer to the partition that uses it, where there is one."""
    if partitioner.take_over_constant_data:
        for node in programs.constants(program):
            if tags := {user.meta[TAG] for user in node.users if TAG in user.meta}:
                node.meta[TAG] = min(tags)
    written = programs.writers(program)
    for node, name in programs.mutated_buffers(program).items():
        tags = {user.meta.get(TAG) for user in buffers.uses(node, written[name])}
        if partitioner.take_over_mutable_buffer and node.users and len(tags) == 1 and None not in tags:
            node.meta[TAG] = tags.pop()
        else:
            node.meta["et_init_buffer"] = True  # Or ExecuTorch starts it from whatever is in memory.


def _report(partitioner: "DelegatePartitioner", plan: Plan) -> None:
    refusals = [refusal for refusal in plan.refusals if refusal.operator != "executorch_call_delegate"]
    partitioner.refusals += refusals
    if refusals:
        logger.warning(
            "%d operator(s) fall back from %s, which gets %d partition(s). First: %s. pomona.explain() lists all.",
            *(len(refusals), partitioner.table.name, len(plan.partitions), refusals[0]),
        )
