"""The rule that drops operators that change nothing."""

from torch.fx import Node

from pomona.backends.fx.nodes import MAYBE_IDENTITIES, is_identity, operand
from pomona.backends.passes.cleanup.permutes import drop_identity_permute
from pomona.backends.passes.engine import RulePass, rule
from pomona.backends.passes.rewriter import Rewriter


@rule(MAYBE_IDENTITIES)
def drop_identity(rewriter: Rewriter, node: Node) -> Node | None:
    # The engine keeps the copies that matter: against a write, an aliased output or a change of strides.
    return operand(node) if is_identity(node) else None


class RemoveNoOpsPass(RulePass):
    """Drops aliases, clones, idle dropout, and each cast, view, permute, slice or expand that changes nothing."""

    rules = (drop_identity, drop_identity_permute)
