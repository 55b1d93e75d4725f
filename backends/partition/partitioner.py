"""The partitioner that both delegates share. They differ in their tables."""

import logging
from collections.abc import Mapping
from typing import ClassVar

from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from torch.export import ExportedProgram
from torch.fx import Node

from pomona.backends import passes
from pomona.backends.fx.programs import constants, mutated_buffers, writers
from pomona.backends.partition import buffers, prepare, signatures, state, unrunnable
from pomona.backends.partition.backend import in_our_words
from pomona.backends.partition.decompose import standard_decompositions
from pomona.backends.partition.exclusions import Exclusions
from pomona.backends.partition.plan import Partitions, Plan, calls, judge, make_plan
from pomona.backends.partition.refusals import Refusal
from pomona.backends.private.of_executorch import Lowering
from pomona.backends.private.of_torch import OpOverload
from pomona.backends.table import OperatorTable
from pomona.compile_specs.signature import SHARED_STATE_KEY, SIGNATURE_KEY, Guard
from pomona.errors import PomonaError

logger = logging.getLogger("pomona")


class DelegatePartitioner(Partitioner):
    """Claims every node that its table computes exactly. After lowering, `refusals` says what stayed outside."""

    backend_id: ClassVar[str]
    table: ClassVar[OperatorTable]

    def __init__(self, *, take_over_constant_data: bool, take_over_mutable_buffer: bool, exclude: object) -> None:
        super().__init__()
        self.take_over_constant_data = flag("take_over_constant_data", take_over_constant_data)
        self.take_over_mutable_buffer = flag("take_over_mutable_buffer", take_over_mutable_buffer)
        self.exclusions = Exclusions(exclude)
        self.refusals: list[Refusal] = []

    def fusions(self) -> list[type[passes.RulePass | passes.ProgramPass]]:
        """The passes that suit the backend."""
        return []

    def fuse(self, program: ExportedProgram) -> None:
        """Run them, in place, on a functional program that is not yet decomposed."""
        kinds = (passes.RemoveNoOpsPass, passes.CSEPass, *self.fusions())
        owns_weights = self.take_over_constant_data
        passes.fuse(program, [kind() for kind in kinds if owns_weights or issubclass(kind, passes.RulePass)])

    def review(self, program: ExportedProgram, partitions: Partitions, reasons: dict[Node, str]) -> dict[Node, str]:
        """Refuse claimed nodes for what only the whole graph shows. It is asked again until it refuses none."""
        return {}

    def compile_specs(self, program: ExportedProgram) -> list[CompileSpec]:
        """The options that travel to `preprocess`, and into the .pte, with each partition of this method."""
        return []

    @in_our_words("Preparing the model")
    def prepare(
        self, exported: ExportedProgram, shared: Mapping[str, str] | None = None
    ) -> tuple[ExportedProgram, Plan]:
        """A fused and decomposed copy of the user's program, in ATen dialect, and how it would be partitioned."""
        signatures.require_bounds(exported)
        program = self._functionalized(exported)
        buffers.declare(program, shared or {})
        buffers.give_tensor_result(program)
        self.fuse(program)
        program, plan = prepare.decomposed(program, self.table, self.plan)
        return program, prepare.guarded(program, plan, self.plan)

    def plan(self, program: ExportedProgram) -> Plan:
        verdicts = {n: self.exclusions.reason(n) or judge(n, self.table) for n in calls(program.graph)}
        reasons = {node: reason for node, reason in verdicts.items() if reason}
        return make_plan(program, reasons, lambda partitions, found: self.review(program, partitions, found))

    @in_our_words("Preparing the model")
    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        self.refusals, shared = [], {}
        for path in self.exclusions.unmatched(prepare.every_call(exported_program)):
            logger.warning("exclude names %r, which is no operator and no module that this method runs.", path)
        if lowering := Lowering.current():
            shared = self._file_state(lowering).expect(lowering.method)
        program, plan = self.prepare(exported_program, shared)
        unrunnable.mark(plan)
        if self.take_over_mutable_buffer:
            buffers.gather(program, shared, self.plan)
        prepare.drop_unused_tensors(program)
        prepare.drop_gradients(program)
        prepare.shield(program, (node for nodes in plan.partitions for node in nodes))
        return program

    def ops_to_not_decompose(self, ep: ExportedProgram) -> tuple[list[OpOverload], None]:
        kept = [op for op in standard_decompositions() if op in self.table.lowerings]
        if ep.dialect == "EDGE":  # Asked after lowering, for what must be gone by now. Sizes may remain.
            if lowering := Lowering.current():
                for key, signature in _loose_signatures(lowering).items():
                    lowering.add_named_data(key, signature)
            return [op for op in kept if not op._opname.startswith("sym_")], None
        # Every partitioner's hook has run, and nothing has yet failed in a way that would hide the cause.
        unrunnable.require_none(ep)
        # No filter: ExecuTorch's path for one breaks views. `prepare` has decomposed the nodes that we refuse.
        return kept, None

    @in_our_words("Partitioning")
    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        program, lowering = exported_program, Lowering.current()
        if not lowering:
            raise PomonaError(
                "to_edge() followed by to_backend() has already decomposed attention, norms and other fused operators. "
                f"Call to_edge_transform_and_lower(exported, partitioner=[{type(self).__name__}()]) instead."
            )
        lowering.restore_weights(program)
        plan = self.plan(program)
        tags = [f"{self.backend_id}_{number}" for number in range(len(plan.partitions))]
        for tag, members in zip(tags, plan.partitions, strict=True):
            for node in members:
                node.meta["delegation_tag"] = tag
                for source in node.all_input_nodes:
                    if source.op == "get_attr":
                        source.meta["delegation_tag"] = tag
        self._place_data(program)
        self._report(plan)
        file_state, method = self._file_state(lowering), lowering.method
        file_state.settle(method, program, self.table.name)
        # The first partitioner of a method still sees all of it.
        signature = lowering.note((SIGNATURE_KEY, method), lambda: _sign(lowering, program, has_delegate=bool(tags)))
        specs = [CompileSpec(SIGNATURE_KEY, signature), *self.compile_specs(program)]
        if file_state.shared(method):
            specs.append(CompileSpec(SHARED_STATE_KEY, file_state.digest()))
        return PartitionResult(program, {tag: DelegationSpec(self.backend_id, specs) for tag in tags})

    def _functionalized(self, exported: ExportedProgram) -> ExportedProgram:
        return state.functionalized(exported, lambda program: prepare.functionalized(program, self.exclusions))

    def _file_state(self, lowering: Lowering) -> state.FileState:
        return lowering.note(state.FileState, lambda: state.FileState.of(lowering.programs, self._functionalized))

    def _place_data(self, program: ExportedProgram) -> None:
        """Give each weight and each mutated buffer to the partition that uses it, where there is one."""
        if self.take_over_constant_data:
            for node in constants(program):
                if tags := {user.meta["delegation_tag"] for user in node.users if "delegation_tag" in user.meta}:
                    node.meta["delegation_tag"] = min(tags)
        written = writers(program)
        for node, name in mutated_buffers(program).items():
            tags = {user.meta.get("delegation_tag") for user in buffers.uses(node, written[name])}
            if self.take_over_mutable_buffer and node.users and len(tags) == 1 and None not in tags:
                node.meta["delegation_tag"] = tags.pop()
            else:
                node.meta["et_init_buffer"] = True  # Or ExecuTorch starts it from whatever is in memory.

    def _report(self, plan: Plan) -> None:
        refusals = [refusal for refusal in plan.refusals if refusal.operator != "executorch_call_delegate"]
        self.refusals += refusals
        if refusals:
            logger.warning(
                "%d operator(s) stay outside %s, which gets %d partition(s). First: %s. pomona.explain() lists all.",
                *(len(refusals), self.table.name, len(plan.partitions), refusals[0]),
            )


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise PomonaError(f"{name} must be True or False, not {value!r}.")
    return value


def _loose_signatures(lowering: Lowering) -> dict[str, bytes]:
    """Those that have no delegate to travel with, by their key in the file's named data."""
    return lowering.note(SIGNATURE_KEY, dict)


def _sign(lowering: Lowering, program: ExportedProgram, has_delegate: bool) -> bytes:
    method, exported = lowering.method, lowering.programs[lowering.method]
    guards = lowering.note((Guard, method), lambda: signatures.guards(exported, program))
    signature = signatures.method_signature(exported, program, list(guards.values())).to_bytes()
    if not has_delegate:
        _loose_signatures(lowering)[f"{SIGNATURE_KEY}.{method}"] = signature
    return signature
