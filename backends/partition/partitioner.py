"""The partitioner that both delegates share. They differ in their tables."""

from collections.abc import Mapping
from typing import ClassVar, TypeGuard

from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from torch.export import ExportedProgram
from torch.fx import Node

from pomona.backends import passes
from pomona.backends.partition import prepare, signatures, state, unrunnable
from pomona.backends.partition.backend import DelegateBackend, in_our_words
from pomona.backends.partition.driver import Lowering, Method
from pomona.backends.partition.exclusions import Exclusions
from pomona.backends.partition.plan import Partitions, Plan, calls, is_scalar, judge, make_plan
from pomona.backends.partition.refusals import Refusal
from pomona.backends.passes.rewriter import Derived
from pomona.backends.private.call_stack import EdgeCall
from pomona.backends.private.of_executorch import add_named_data
from pomona.backends.private.of_torch import OpOverload
from pomona.backends.table import OperatorTable
from pomona.backends.tracing.decompose import standard_decompositions
from pomona.errors import PomonaError


class DelegatePartitioner(Partitioner):
    """Claims every node that its table computes exactly. After lowering, `refusals` says what stayed outside."""

    backend: ClassVar[type[DelegateBackend]]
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

    def fuse(self, program: ExportedProgram, derived: Derived | None = None) -> None:
        """Run them, in place, on a functional program that is not yet decomposed."""
        kinds = (passes.RemoveNoOpsPass, passes.CSEPass, *self.fusions())
        owns_weights = self.take_over_constant_data
        passes.fuse(program, [kind() for kind in kinds if owns_weights or issubclass(kind, passes.RulePass)], derived)

    def review(self, program: ExportedProgram, partitions: Partitions, reasons: dict[Node, str]) -> dict[Node, str]:
        """Refuse claimed nodes for what only the whole graph shows. It is asked again until it refuses none."""
        return {}

    def compile_specs(self, program: ExportedProgram) -> list[CompileSpec]:
        """The options that travel to `preprocess`, and into the .pte, with each partition of this method."""
        return []

    def check(self, exported: ExportedProgram) -> None:
        """Raise now what would otherwise fail only after the conversion."""

    def functionalized(self, exported: ExportedProgram) -> ExportedProgram:
        """A copy of the user's program with no write in place."""
        signatures.require_bounds(exported)
        return state.functionalized(exported, lambda program: prepare.functionalized(program, self.exclusions))

    def plan(self, program: ExportedProgram) -> Plan:
        verdicts = {n: self.exclusions.reason(n) or judge(n, self.table) for n in calls(program.graph)}
        reasons = {node: reason for node, reason in verdicts.items() if reason}
        return make_plan(program, reasons, lambda partitions, found: self.review(program, partitions, found))

    @in_our_words("Preparing the model")
    def prepare(self, exported: ExportedProgram) -> tuple[ExportedProgram, Plan]:
        """A fused and decomposed copy of the user's program, in ATen dialect, and how it would be partitioned."""
        method = Method("forward", self, self.functionalized(exported))
        Lowering({method.name: exported}).fuse(method)
        return prepare.decomposed(method.program, self.table, self.plan)

    # ExecuTorch's hooks.

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        call = EdgeCall.current()
        hooks = call.context(lambda: _Hooks.of(call, self)) if call else _Hooks({"forward": exported_program})
        name = call.transformed_method if call else "forward"
        if name in hooks.delegated:
            return prepare.with_reshapes(hooks.delegated[name])
        if not (method := hooks.prepared.pop(name, None)):
            hooks.functionalize(method := Method(name, self, exported_program))
            hooks.fuse(method)
            hooks.decompose(method)
        prepare.shield(method.program, (node for nodes in method.plan.partitions for node in nodes))
        return method.program

    def ops_to_not_decompose(self, ep: ExportedProgram) -> tuple[list[OpOverload], None]:
        kept = [op for op in standard_decompositions() if op in self.table.lowerings]
        if ep.dialect == "EDGE":  # Asked after lowering, for what must be gone by now. Sizes may remain.
            if call := EdgeCall.current():
                add_named_data(call.edge, call.context(lambda: _Hooks.of(call, self)).loose_signatures)
            return [op for op in kept if not op._opname.startswith("sym_")], None
        # Every partitioner's hook has run, and nothing has yet failed in a way that would hide the cause.
        unrunnable.require_none(ep)
        # No filter: ExecuTorch's path for one breaks views. `prepare` has decomposed the nodes that we refuse.
        return kept, None

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        if not (call := EdgeCall.current()):
            raise PomonaError(
                "to_edge() followed by to_backend() has already decomposed attention, norms and other fused operators. "
                f"Call to_edge_transform_and_lower(exported, partitioner=[{type(self).__name__}()]) instead."
            )
        hooks = call.context(lambda: _Hooks.of(call, self))
        method = Method(call.partitioned_method, self, exported_program)
        if method.name in hooks.delegated:
            signatures.require_dynamic(hooks.exported[method.name], exported_program)
        else:
            call.restore_weights(exported_program)
            hooks.claim(method)
        spec = DelegationSpec(self.backend_id, method.specs)
        return PartitionResult(exported_program, dict.fromkeys(method.tags, spec))


class _Hooks(Lowering):
    """The lowering that the hooks of one call of `to_edge_transform_and_lower` share."""

    def __init__(self, exported: Mapping[str, ExportedProgram]) -> None:
        super().__init__(exported)
        self.delegated: dict[str, ExportedProgram] = {}  # What `delegate` left of each method.
        self.prepared: dict[str, Method] = {}  # Or else the methods that wait for their first hook.

    @classmethod
    def of(cls, call: EdgeCall, asking: DelegatePartitioner) -> "_Hooks":
        """If nothing but our partitioners has to see the operators, ExecuTorch gets only what they leave."""
        hooks, lists = cls(call.programs), call.partitioners
        first = {name: each[0] for name, each in lists.items() if each and _has_our_hooks(each[0])}
        if len(first) == len(lists):
            methods = hooks.prepare(first)
            is_alone = not call.needs_edge_graph and all(len(each) == 1 for each in lists.values())
            if is_alone and not any(map(_takes_numbers, methods)):
                hooks.delegated = hooks.delegate(methods)
            else:
                hooks.prepared = {method.name: method for method in methods}
        elif len(lists) > 1:  # Another hook may change a method before ours sees it, but not what it mutates.
            with in_our_words("Preparing the model"):
                hooks.find_state({name: asking.functionalized(each) for name, each in call.programs.items()})
        return hooks


def _takes_numbers(method: Method) -> bool:
    """torch cannot trace the call of a delegate that gets a symbolic number, and ExecuTorch would ask it to."""
    partitions = map(set, method.plan.partitions)
    return any(
        is_scalar(source) and source not in nodes
        for nodes in partitions
        for node in nodes
        for source in node.all_input_nodes
    )


def _has_our_hooks(partitioner: Partitioner) -> TypeGuard[DelegatePartitioner]:
    """A subclass with hooks of its own expects to see every operator."""
    hooks = "transform_for_pre_decomposition", "partition"
    return all(getattr(type(partitioner), hook) is getattr(DelegatePartitioner, hook) for hook in hooks)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise PomonaError(f"{name} must be True or False, not {value!r}.")
    return value
