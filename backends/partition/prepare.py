"""The stages that take a copy of the user's program to the one that is partitioned."""

from collections.abc import Callable, Iterable

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from pomona.backends import fallback
from pomona.backends.fallback import checks, detours, layouts, rules, stored
from pomona.backends.fx.operators import graphs, shielded
from pomona.backends.fx.programs import constants, drop_stored
from pomona.backends.fx.tags import do_not_delegate, is_tagged, tag_reason
from pomona.backends.partition.exclusions import Exclusions
from pomona.backends.partition.plan import Plan, calls, is_scalar, with_bodies
from pomona.backends.partition.unrunnable import without_kernel
from pomona.backends.passes import Rewriter, Rule
from pomona.backends.passes.engine import apply_required, fuse
from pomona.backends.private.of_torch import OpOverload
from pomona.backends.table import OperatorTable
from pomona.backends.tracing.decompose import decompose, standard_decompositions
from pomona.backends.tracing.distinct import run_decompositions
from pomona.backends.tracing.size_one import allow_size_one

Planner = Callable[[ExportedProgram], Plan]

_AFTER_TRACING = (
    rules.drop_metadata_check,
    rules.drop_copy_hint,
    rules.multiply_sizes,
    rules.keep_scalar_exact,
    rules.copy_viewed_operand,
)


def every_call(program: ExportedProgram) -> list[Node]:
    return [node for part in graphs(program.graph_module) for node in calls(part.graph)]


def functionalized(program: ExportedProgram, exclusions: Exclusions) -> ExportedProgram:
    """With no write in place, and a tag on each node that the user keeps outside."""
    apply_required(program, rules.drop_metadata_check, rules.separate_written_value, rules.copy_transposed_result)
    _tag(program, exclusions)
    fuse(program, [stored.DensifyPass()])
    allow_size_one(program)
    apply_required(program, rules.make_loop, rules.write_out_flex_attention)
    apply_required(program, rules.name_correction, rules.keep_pdist_whole)
    program = run_decompositions(program, {})
    apply_required(program, rules.drop_metadata_check, rules.root_strided_view)
    _tag(program, exclusions)
    return program


def _tag(program: ExportedProgram, exclusions: Exclusions) -> None:
    _keep_outside({n: why for n in every_call(program) if (why := tag_reason(n) or exclusions.reason(n))})


def _keep_outside(reasons: dict[Node, str]) -> None:
    for node, reason in reasons.items():
        do_not_delegate(node, reason)


def decomposed(program: ExportedProgram, table: OperatorTable, make_plan: Planner) -> tuple[ExportedProgram, Plan]:
    """With each node in a form that the backend takes, or else in one that ExecuTorch's kernels get right."""
    apply_required(program, rules.index_by_tensor, rules.let_few_boxes_survive)
    is_row_major = False
    while True:
        apply_required(program, layouts.allow_copy, rules.separate_data_readers)
        program = decompose(program, table)
        fuse(program, [detours.DropDetoursPass(), stored.DecodeFloat8Pass()])
        apply_required(program, *_AFTER_TRACING)
        plan = make_plan(program)
        if stored.fold_refused(program, plan.reasons, table):
            plan = make_plan(program)
        # A node that was kept whole for our sake, and then refused, needs another round.
        again = {node: why for node, why in _outside(plan).items() if _needs_expanding(node, table)}
        _keep_outside(again)
        if plan.reasons and not is_row_major and (is_row_major := layouts.make_row_major(program)):
            continue
        if not again:
            return program, _checked(program, _guarded(program, plan, make_plan), make_plan)


def _guarded(program: ExportedProgram, plan: Plan, make_plan: Planner) -> Plan:
    """The plan, once no node outside can end the process."""
    risky = {node: why for node, why in _outside(plan).items() if rules.may_divide_by_minus_one(node)}
    _keep_outside(risky)
    return make_plan(program) if risky and apply_required(program, rules.guard_floor_divisions(risky)) else plan


def _checked(program: ExportedProgram, plan: Plan, make_plan: Planner) -> Plan:
    """The plan, once each check that no delegate makes is made outside."""
    claimed = {inner for nodes in plan.partitions for node in nodes for inner in with_bodies(node)}
    left = [node for node in every_call(program) if node not in claimed and checks.is_check_of_data(node)]
    reasons = {node: plan.reasons.get(node, "it checks a value that is computed outside") for node in left}
    return make_plan(program) if left and apply_required(program, checks.run_checks(reasons)) else plan


def _outside(plan: Plan) -> dict[Node, str]:
    return {inner: reason for node, reason in plan.reasons.items() for inner in with_bodies(node)}


def _needs_expanding(node: Node, table: OperatorTable) -> bool:
    op = node.target
    if op not in table.lowerings or is_tagged(node) or is_scalar(node):  # Each tracing makes scalars anew, untagged.
        return False
    has_rewrite = op in table.decompositions or op in fallback.TABLE.decompositions
    return op in standard_decompositions() or (has_rewrite and without_kernel(node) is not None)


def drop_unused_tensors(program: ExportedProgram) -> None:
    """ExecuTorch would store a buffer that nothing reads, such as the second name of a tied one."""
    drop_stored(program, {node: name for node, name in constants(program).items() if not node.users})
    program.graph_module.recompile()


def drop_gradients(program: ExportedProgram) -> None:
    """ExecuTorch's passes would trace a loop's backward pass too, and that fails for a dynamic batch."""
    for name, tensor in program.state_dict.items():
        if tensor.requires_grad:
            program.state_dict[name] = torch.nn.Parameter(tensor, requires_grad=False)
    for node in program.graph.find_nodes(op="placeholder"):
        if isinstance(example := node.meta.get("val"), torch.Tensor) and example.requires_grad:
            node.meta["val"] = example.detach()


def with_reshapes(program: ExportedProgram) -> ExportedProgram:
    """Ready to be traced again, though a delegate's results are row-major where its nodes' may not have been."""
    apply_required(program, layouts.allow_copy)
    return program


def shield(program: ExportedProgram, claimed: Iterable[Node]) -> None:
    """Hide the claimed ATen operators that the edge dialect would reject for being outside Core ATen."""
    foreign = {inner for node in claimed for inner in with_bodies(node) if _is_foreign(inner)}

    def substitute(rewriter: Rewriter, node: Node) -> Node | None:
        if node not in foreign:
            return None
        node.target = shielded(node.target)
        return node

    if foreign:
        apply_required(program, Rule({node.target for node in foreign}, substitute, required=True))


def _is_foreign(node: Node) -> bool:
    op = node.target
    if not isinstance(op, OpOverload) or op.namespace != "aten" or op.is_view or is_scalar(node):
        return False
    known = torch.Tag.core in op.tags or torch.Tag.view_copy in op.tags or op in standard_decompositions()
    return not known and bool(op._schema.returns)
