"""Fuses the gate of a SwiGLU feed-forward block."""

from torch.fx import Node

from pomona.backends.fx.fused_ops import SWIGLU
from pomona.backends.fx.nodes import overloads, val
from pomona.backends.fx.shapes import same_type
from pomona.backends.passes.engine import RulePass
from pomona.backends.passes.patterns import Call, Match, Tensor, fusion
from pomona.backends.passes.rewriter import Rewriter

_SILU = Call(overloads("silu"), Tensor("gate")) | Tensor("gate") * Call(overloads("sigmoid"), Tensor("gate"))


@fusion(_SILU * Tensor("up"))
def fuse_swiglu(rewriter: Rewriter, match: Match) -> Node | None:
    gate, up = match["gate"], match["up"]
    fits = same_type(val(gate), val(up)) and val(gate).dtype.is_floating_point
    return rewriter.emit(SWIGLU, gate, up) if fits else None


class FuseSwiGLUPass(RulePass):
    """Turns `silu(gate) * up` into `pomona::swiglu`."""

    rules = (fuse_swiglu,)
