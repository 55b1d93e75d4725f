"""The partitioner that both delegates share. They differ in their tables."""

import logging
from typing import Any, ClassVar

from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node

from pomona.backends.fx.operators import functional
from pomona.backends.fx.programs import constants, placeholders, private_copy, writers
from pomona.backends.fx.tags import lasting, set_lasting
from pomona.backends.partition import prepare, unrunnable
from pomona.backends.partition.decompose import standard_decompositions
from pomona.backends.partition.exclusions import Exclusions
from pomona.backends.partition.plan import Partitions, Plan, calls, judge, make_plan
from pomona.backends.partition.refusals import Refusal
from pomona.backends.partition.signatures import Origin, method_signature, require_bounds
from pomona.backends.table import OperatorTable
from pomona.compile_specs.signature import SIGNATURE_KEY, Signature
from pomona.errors import PomonaError

logger = logging.getLogger("pomona")

_ORIGIN = "pomona_origin"


class DelegatePartitioner(Partitioner):
    """Claims every node that its table computes exactly. After lowering, `refusals` says what stayed outside."""

    backend_id: ClassVar[str]
    table: ClassVar[OperatorTable]

    def __init__(self, *, take_over_constant_data: bool, take_over_mutable_buffer: bool, exclude: Any) -> None:
        super().__init__()
        self.take_over_constant_data = flag("take_over_constant_data", take_over_constant_data)
        self.take_over_mutable_buffer = flag("take_over_mutable_buffer", take_over_mutable_buffer)
        self.exclusions = Exclusions(exclude)
        self.refusals: list[Refusal] = []

    def fuse(self, program: ExportedProgram) -> None:
        """Run the backend's fusions, in place, on a functional program that is not yet decomposed."""

    def review(self, program: ExportedProgram, partitions: Partitions, reasons: dict[Node, str]) -> dict[Node, str]:
        """Refuse claimed nodes for what only the whole graph shows. It is asked again until it refuses none.

        The program is in ATen or in edge dialect, and its parameters and buffers may be fake.
        """
        return {}

    def compile_specs(self, program: ExportedProgram) -> list[CompileSpec]:
        """The options that travel to `preprocess`, and into the .pte, with each partition of this method."""
        return []

    def prepare(self, exported: ExportedProgram) -> tuple[ExportedProgram, Plan]:
        """A fused and decomposed copy of the user's program, in ATen dialect, and how it would be partitioned."""
        require_bounds(exported)
        program = prepare.functionalized(private_copy(exported), self.exclusions)
        self.fuse(program)
        program, plan = prepare.decomposed(program, self.table, self.plan)
        return program, prepare.guarded(program, plan, self.plan)

    def plan(self, program: ExportedProgram) -> Plan:
        verdicts = {n: self.exclusions.reason(n) or judge(n, self.table) for n in calls(program.graph)}
        reasons = {node: reason for node, reason in verdicts.items() if reason}
        return make_plan(program, reasons, lambda partitions, found: self.review(program, partitions, found))

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        for path in self.exclusions.unmatched(prepare.every_call(exported_program)):
            logger.warning("exclude names %r, which is no operator and no module that this method runs.", path)
        program, plan = self.prepare(exported_program)
        unrunnable.mark(plan)
        if self.take_over_mutable_buffer:
            prepare.give_buffers_own_writers(program)
        prepare.drop_unused_tensors(program)
        prepare.shield(program, (node for nodes in plan.partitions for node in nodes))
        origin = Origin.of(exported_program, program).to_text()
        for node in calls(program.graph):
            set_lasting(node, _ORIGIN, lasting(node, _ORIGIN) or origin)
        self.refusals = []
        return program

    def ops_to_not_decompose(self, ep: ExportedProgram) -> tuple[list[OpOverload], None]:
        kept = [op for op in standard_decompositions() if op in self.table.lowerings]
        if ep.dialect == "EDGE":  # Asked after lowering, for what must be gone by now. Sizes may remain.
            return [op for op in kept if not op._opname.startswith("sym_")], None
        # Every partitioner's hook has run, and nothing has yet failed in a way that would hide the cause.
        unrunnable.require_none(ep)
        # No filter: ExecuTorch's path for one breaks views. `prepare` has decomposed the nodes that we refuse.
        return kept, None

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        program, nodes = exported_program, calls(exported_program.graph)
        ours = [node for node in nodes if isinstance(functional(node.target), OpOverload)]
        marks = {mark for node in nodes if (mark := lasting(node, _ORIGIN))}
        if ours and not marks:
            raise PomonaError(
                "to_edge() followed by to_backend() has already decomposed attention, norms and other fused operators. "
                f"Call to_edge_transform_and_lower(exported, partitioner=[{type(self).__name__}()]) instead."
            )
        if not marks:
            return PartitionResult(program, {})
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
        signature = method_signature(program, Origin.from_text(min(marks)))
        specs = [CompileSpec(SIGNATURE_KEY, signature.to_bytes()), *self.compile_specs(program)]
        return PartitionResult(program, {tag: DelegationSpec(self.backend_id, specs) for tag in tags})

    def _place_data(self, program: ExportedProgram) -> None:
        """Give each weight and each mutated buffer to the partition that uses it, where there is one."""
        if self.take_over_constant_data:
            for node in constants(program):
                if tags := {user.meta["delegation_tag"] for user in node.users if "delegation_tag" in user.meta}:
                    node.meta["delegation_tag"] = min(tags)
        written = writers(program)
        for node, name in placeholders(program, InputKind.BUFFER).items():
            if name in written:
                readers = [user for user in written[name].users if user.op != "output"]
                tags = {user.meta.get("delegation_tag") for user in [*node.users, written[name], *readers]}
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


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise PomonaError(f"{name} must be True or False, not {value!r}.")
    return value


def require_shareable_state(compile_specs: dict[str, list[list[CompileSpec]]]) -> None:
    """Methods can share a mutated buffer only inside delegates: ExecuTorch gives each method its own copy."""
    signatures = {
        method: Signature.from_bytes(spec.value)
        for method, partitions in compile_specs.items()
        for spec in (partitions[0] if partitions else [])
        if spec.key == SIGNATURE_KEY
    }
    mutated = {slot.name for signature in signatures.values() for slot in signature.state}
    for method, signature in signatures.items():
        for name in mutated.intersection(signature.outside_buffers):
            if others := [other for other in signatures if other != method and name in signatures[other].buffers]:
                raise PomonaError(
                    f"The methods {method!r} and {others[0]!r} share the mutated buffer {name!r}, but in {method!r} it "
                    "is folded into a weight or stays outside the delegate, so each would have its own copy. Keep "
                    "take_over_mutable_buffer and take_over_constant_data on, and its uses in one partition."
                )
