"""Find what neither a delegate nor ExecuTorch can run, and name it before ExecuTorch fails in its own words."""

from torch.export import ExportedProgram
from torch.fx import Node

from pomona.backends.fallback.table import TABLE, why_not_held
from pomona.backends.fx.operators import example_arguments, functional, operator_name
from pomona.backends.fx.tags import custom_meta, set_custom_meta
from pomona.backends.partition.plan import Plan, calls, is_scalar, with_bodies
from pomona.backends.partition.refusals import Refusal
from pomona.backends.reasons import Reason, kind_of
from pomona.errors import PomonaError

_STUCK = "pomona_stuck"  # A Refusal, or False once a partitioner of ours has taken the node.


class StuckError(PomonaError):
    def __init__(self, refusals: list[Refusal]) -> None:
        super().__init__(refusals)
        self.refusals = refusals

    def __str__(self) -> str:
        return (
            "Neither the delegate nor ExecuTorch's portable kernels can run:\n  "
            + "\n  ".join(dict.fromkeys(map(str, self.refusals)))
            + "\nRewrite that part of the model, or add the operator with register_lowering."
        )


def without_kernel(node: Node) -> Node | None:
    """The first call that `node` makes which ExecuTorch could not run outside a delegate."""
    for each in with_bodies(node):
        call = functional(each.target), *example_arguments(each), each.meta.get("val")
        if not is_scalar(each) and TABLE.refusal(*call):
            return each
    return None


def mark(plan: Plan) -> None:
    """Mark the nodes that cannot run, unless another partitioner of ours has taken them or will."""
    for node, reason in plan.reasons.items():
        if custom_meta(node, _STUCK) is None:
            culprit = without_kernel(node)
            set_custom_meta(node, _STUCK, _in_users_terms(culprit, reason) if culprit else _not_held(node))
    for nodes in plan.partitions:
        inside = set(nodes)
        for node in nodes:
            set_custom_meta(node, _STUCK, (not inside.issuperset(node.users) and _not_held(node)) or False)


def _not_held(node: Node) -> Refusal | None:
    """It names the call that the size comes from, and not a view that only hands it on."""
    if not (reason := why_not_held(node.meta.get("val"))):
        return None
    while earlier := next((each for each in node.all_input_nodes if why_not_held(each.meta.get("val"))), None):
        node, reason = earlier, why_not_held(earlier.meta["val"]) or reason
    return _in_users_terms(node, reason)


def _in_users_terms(node: Node, reason: str) -> Refusal:
    """A node may be a small part of what the user's line calls."""
    called = node.meta.get("torch_fn", ("", ""))[1].split(".")[1:2]
    if called and called[0].strip("_") not in operator_name(node.target):
        reason = Reason(kind_of(reason), f"it is part of {called[0]}, and {reason}")
    return Refusal.of(node, reason)


def require_none(program: ExportedProgram) -> None:
    if refusals := [refusal for node in calls(program.graph) if (refusal := custom_meta(node, _STUCK))]:
        raise StuckError(refusals)
