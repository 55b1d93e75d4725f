"""Rules that take out the detours which decompositions leave, through a complex tensor or a wide one."""

import torch
from torch.fx import Node

from pomona.backends.fx.fused_ops import AS_COMPLEX
from pomona.backends.fx.nodes import COPYING_CASTS, arguments, aten, on_last_axis, op_of, operand, overloads, val
from pomona.backends.fx.shapes import is_last_axis, same_shape
from pomona.backends.passes import Rewriter, rule
from pomona.backends.passes.engine import ProgramPass

_AS_REAL = overloads("view_as_real")
_WIDE = (torch.float64, torch.int64)


@rule(_AS_REAL, required=True)
def cancel_complex_views(rewriter: Rewriter, node: Node) -> Node | None:
    """Also where the user keeps them outside, because few of ExecuTorch's kernels take a complex tensor."""
    source = operand(node)
    if op_of(source) is not AS_COMPLEX:
        return None
    node.target, node.args = aten.alias.default, (operand(source),)
    if not source.users:
        rewriter.graph.erase_node(source)
    return node


@rule(overloads("select.int"), exact=False)
def pick_part(rewriter: Rewriter, node: Node) -> Node | None:
    """One of two tensors that were joined as a pair."""
    pair, dim, index = arguments(node).values()
    pair = rewriter.producer(rewriter.origin(pair), overloads("cat"))
    if not pair or not is_last_axis(dim, val(pair)) or not on_last_axis(pair):
        return None
    parts = [rewriter.producer(part, overloads("unsqueeze")) for part in arguments(pair)["tensors"]]
    fits = isinstance(index, int) and all(
        part and same_shape(val(operand(part)).shape, val(node).shape) for part in parts
    )
    return operand(parts[index]) if fits else None


@rule(COPYING_CASTS, exact=False)
def skip_wide_cast(rewriter: Rewriter, node: Node) -> Node | None:
    """From float32 to float32 through float64, as PT2E passes a scale on."""
    wide = rewriter.producer(operand(node), COPYING_CASTS)
    if not wide or val(wide).dtype != torch.float64 or not val(operand(wide)).dtype == val(node).dtype == torch.float32:
        return None
    return operand(wide)


@rule(_AS_REAL | COPYING_CASTS, exact=False)
def convert_constant(rewriter: Rewriter, node: Node) -> Node | None:
    """A stored tensor is converted now, if a backend might not hold it as it is."""
    source, constants = operand(node), rewriter.constants
    if not constants.is_stored(source) or not constants.is_known(node):
        return None
    if op_of(node) not in _AS_REAL and (val(source).dtype not in _WIDE or val(node).dtype in _WIDE):
        return None
    if (name := constants.name_for("converted", node)) not in rewriter.memo:
        rewriter.memo[name] = rewriter.store(name, constants.value(node).clone())
    return rewriter.memo[name]


class DropDetoursPass(ProgramPass):
    rules = (cancel_complex_views, pick_part, skip_wide_cast, convert_constant)
