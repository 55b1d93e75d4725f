"""Fuses written-out attention into `scaled_dot_product_attention`."""

import math

import torch
from torch.fx import Node

from pomona.backends.fx.nodes import (
    CASTS,
    EXPANDS,
    MATMULS,
    PERMUTES,
    RESHAPES,
    SDPA,
    SLICES,
    TRANSPOSES,
    aten,
    is_identity,
    on_last_axis,
    op_of,
    operand,
    overloads,
    permutation,
    val,
)
from pomona.backends.fx.shapes import same_shape
from pomona.backends.passes.cleanup.casts import is_lossless, is_widening
from pomona.backends.passes.engine import RulePass
from pomona.backends.passes.patterns import Call, Match, Number, Tensor, fusion
from pomona.backends.passes.rewriter import Rewriter

WHERE = overloads("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar")
_MASKED_FILL = overloads("masked_fill.Scalar", "masked_fill.Tensor")
REARRANGING = EXPANDS | PERMUTES | RESHAPES | SLICES | TRANSPOSES
# A score this low gets a weight of exactly zero beside any realistic one. -1e4, also in use, does not.
_HIDING_FILL = -1e9
# Adding this leaves nothing of a score, in bfloat16 and in float32 alike.
_ABSORBING_BIAS = -1e30
# Adding up to this costs a half-precision score no more than ordinary rounding.
_HARMLESS_BIAS = 16.0

_MATMUL = Call(MATMULS, Tensor("query"), Tensor("keys"), name="matmul")
_SCALED = _MATMUL * Number("scale") | _MATMUL / Number("divisor") | _MATMUL
_MASKED = (
    _SCALED + Tensor("bias")
    | Call(_MASKED_FILL, _SCALED, Tensor("hidden"), Number("fill"))
    | Call(WHERE, Tensor("hidden"), Number("fill"), _SCALED)
    | Call(WHERE, Tensor("shown"), _SCALED, Number("fill"))
    | _SCALED
)
_SOFTMAX = Call(overloads("softmax.int", "_softmax"), _MASKED | Call(CASTS, _MASKED), where=on_last_axis)


def _possible_values(rewriter: Rewriter, value: Node | float) -> torch.Tensor | None:
    """Every number that a mask can hold, or None when that depends on the inputs."""
    if not isinstance(value, Node):
        return torch.tensor([value], dtype=torch.float64)
    node = rewriter.origin(value, lambda each: op_of(each) in REARRANGING or is_widening(each) or is_identity(each))
    if rewriter.constants.is_known(node):
        return rewriter.constants.value(node).flatten().double()
    if rewriter.producer(node, WHERE):
        first, second = (_possible_values(rewriter, branch) for branch in node.args[1:])
        if first is not None and second is not None:
            return torch.cat([first, second]).to(val(node).dtype).double()
    return None


def _row_maxima(rewriter: Rewriter, bias: Node) -> torch.Tensor | None:
    if rewriter.constants.is_known(bias):
        return rewriter.constants.value(bias).amax(-1).double()
    return _possible_values(rewriter, bias)


def _rounds_alike(maxima: torch.Tensor | None, dtype: torch.dtype) -> bool:
    """Whether adding the mask in float32, as the fused operator does, agrees with adding it in `dtype`."""
    if dtype in (torch.float32, torch.float64):
        return True
    return maxima is not None and bool(((maxima.abs() <= _HARMLESS_BIAS) | (maxima <= _ABSORBING_BIAS)).all())


def transposed(rewriter: Rewriter, keys: Node) -> Node:
    rank = val(keys).ndim
    order = [*range(rank - 2), rank - 1, rank - 2]
    if rewriter.producer(keys, PERMUTES | TRANSPOSES) and permutation(keys) == order:
        return operand(keys)
    return rewriter.emit(aten.permute.default, keys, order)


def with_rows(rewriter: Rewriter, mask: Node | None) -> Node | None:
    """Attention takes no mask of a rank below 2."""
    while mask is not None and val(mask).ndim < 2:
        mask = rewriter.emit(aten.unsqueeze.default, mask, 0)
    return mask


def _attend(rewriter: Rewriter, match: Match, scale: float, mask: Node | None = None) -> Node:
    mask = with_rows(rewriter, mask)
    return rewriter.emit(SDPA, match["query"], transposed(rewriter, match["keys"]), match["values"], mask, scale=scale)


def _attend_with_bias(rewriter: Rewriter, match: Match, scale: float) -> Node | None:
    bias, dtype = match["bias"], val(match["query"]).dtype
    if val(bias).dtype != dtype or val(bias).ndim == 0:
        return None
    maxima = _row_maxima(rewriter, bias)
    if not _rounds_alike(maxima, dtype):
        return None
    result = _attend(rewriter, match, scale, bias)
    if maxima is not None and not maxima.isneginf().any():
        return result
    # On a row that is all -inf, softmax gives NaN and the fused operator gives zeros.
    dead = rewriter.emit(aten.eq.Scalar, rewriter.emit(aten.amax.default, bias, [-1], True), -math.inf)
    return rewriter.emit(aten.masked_fill.Scalar, result, dead, math.nan)


def _attend_with_fill(rewriter: Rewriter, match: Match, scale: float) -> Node | None:
    condition, fill = match.get("shown") or match["hidden"], match["fill"]
    if not fill <= _HIDING_FILL or val(condition).ndim == 0 or val(condition).dtype != torch.bool:
        return None
    shown = match.get("shown") or rewriter.emit(aten.logical_not.default, condition)
    result = _attend(rewriter, match, scale, shown)
    if rewriter.constants.is_known(shown) and rewriter.constants.value(shown).any(-1).all():
        return result
    # On a row that is all filled, softmax gives NaN for -inf, and equal weights for a finite number.
    dead = rewriter.emit(aten.logical_not.default, rewriter.emit(aten.any.dim, shown, -1, True))
    if torch.tensor(fill, dtype=torch.float64).to(val(result).dtype).isinf():
        return rewriter.emit(aten.masked_fill.Scalar, result, dead, math.nan)
    return rewriter.emit(aten.where.self, dead, rewriter.emit(aten.mean.dim, match["values"], [-2], True), result)


@fusion(Call(MATMULS, _SOFTMAX | Call(CASTS, _SOFTMAX), Tensor("values"), name="result"))
def fuse_attention(rewriter: Rewriter, match: Match) -> Node | None:
    query, keys, values, scores = (val(match[name]) for name in ("query", "keys", "values", "matmul"))
    if query.ndim < 3 or not all(same_shape(query.shape[:-2], other.shape[:-2]) for other in (keys, values)):
        return None
    steps = [val(call) for call in match.calls if call is not match["result"]]
    if not all(same_shape(step.shape, scores.shape) and is_lossless(query.dtype, step.dtype) for step in steps):
        return None
    if not query.dtype.is_floating_point or values.dtype != query.dtype or match.get("divisor") == 0:
        return None
    scale = match.get("scale", 1.0) / match.get("divisor", 1.0)
    if not 0 < scale < math.inf or any(isinstance(size, int) and size == 0 for size in scores.shape):
        return None
    if match.get("bias"):
        return _attend_with_bias(rewriter, match, scale)
    if match.get("fill") is not None:
        return _attend_with_fill(rewriter, match, scale)
    return _attend(rewriter, match, scale)


class FuseAttentionPass(RulePass):
    """Turns matmul, scale, mask, softmax and matmul into `aten.scaled_dot_product_attention`."""

    rules = (fuse_attention,)
