"""Fuses written-out RMS norm and layer norm: first the statistics, then the casts, weight and bias around them."""

import torch
from torch.fx import Node

from pomona.backends.fx.nodes import CASTS, arguments, aten, is_identity, op_of, operand, overloads, val
from pomona.backends.fx.shapes import is_last_axis, same_shape
from pomona.backends.passes.cleanup.casts import is_lossless, is_widening
from pomona.backends.passes.engine import Rule, RulePass
from pomona.backends.passes.patterns import Call, Match, Number, Pattern, Tensor, fusion
from pomona.backends.passes.rewriter import Rewriter
from pomona.backends.table import Operator

RMS_NORM, LAYER_NORM = aten.rms_norm.default, aten.layer_norm.default
# Not float16: there the written-out square overflows above 256, and the fused operator's does not.
_STATISTIC_DTYPES = (torch.bfloat16, torch.float32, torch.float64)
_POW = overloads("pow.Tensor_Scalar", "pow.Tensor_Tensor")


def _reduces_last_axis(node: Node) -> bool:
    given, source = arguments(node), val(operand(node))
    return bool(given["keepdim"]) and is_last_axis(given["dim"], source) and val(node).dtype == source.dtype


def _mean(value: Pattern) -> Pattern:
    return Call(overloads("mean.dim"), value, where=_reduces_last_axis)


def _square(value: Pattern) -> Pattern:
    return Call(_POW, value, 2) | Call(overloads("square"), value) | Call(overloads("mul.Tensor"), value, value)


def _normalized(value: Pattern, variance: Pattern) -> Pattern:
    shifted = variance + Number("eps")
    root = Call(overloads("sqrt"), shifted) | Call(_POW, shifted, 0.5)
    reciprocal = Call(overloads("reciprocal"), root)
    # Python's `1 / root` is traced as `reciprocal(root) * 1`.
    scaled = Call(overloads("mul.Tensor"), reciprocal, 1)
    inverse = Call(overloads("rsqrt"), shifted) | Call(_POW, shifted, -0.5) | reciprocal | scaled
    return value * inverse | value / root


def _emit_norm(rewriter: Rewriter, op: Operator, x: Node, eps: float, *affine: Node | None) -> Node | None:
    width = val(x).shape[-1]
    if not isinstance(width, int) or not val(x).dtype.is_floating_point:
        return None
    weight, bias = (*affine, None, None)[:2]
    return rewriter.emit(op, x, [width], weight, *([bias] if op is LAYER_NORM else []), eps)


def _unwidened(rewriter: Rewriter, node: Node) -> Node:
    return rewriter.origin(node, lambda each: is_widening(each) or is_identity(each))


@fusion(_normalized(Tensor("x"), _mean(_square(Tensor("squared")))))
def fuse_rms_statistics(rewriter: Rewriter, match: Match) -> Node | None:
    # T5 squares a float32 copy and scales the original, so the two need only hold the same values.
    x = match["squared"]
    if _unwidened(rewriter, x) is not _unwidened(rewriter, match["x"]) or val(x).dtype not in _STATISTIC_DTYPES:
        return None
    return _emit_norm(rewriter, RMS_NORM, x, float(match["eps"]))


def _is_biased_variance(node: Node) -> bool:
    given = arguments(node)
    return _reduces_last_axis(node) and (given.get("correction") == 0 or given.get("unbiased") is False)


def _over_last_axis(node: Node) -> bool:
    return len(arguments(node)["normalized_shape"]) == 1


_CENTERED = Tensor("x") - _mean(Tensor("x"))
_VARIANCE = _mean(_square(_CENTERED)) | Call(
    overloads("var.correction", "var.dim"), Tensor("x"), where=_is_biased_variance
)


# The second form is what FuseRMSNormPass makes of the first.
@fusion(
    _normalized(_CENTERED, _VARIANCE)
    | Call({RMS_NORM}, _CENTERED, eps=Number("eps"), name="rms", where=_over_last_axis)
)
def fuse_layer_statistics(rewriter: Rewriter, match: Match) -> Node | None:
    x, rms = match["x"], match.get("rms")
    weight = arguments(rms)["weight"] if rms else None
    if val(x).dtype not in _STATISTIC_DTYPES or (weight and val(weight).dtype != val(x).dtype):
        return None
    return _emit_norm(rewriter, LAYER_NORM, x, float(match["eps"]), weight)


def _with_affine(rewriter: Rewriter, norm: Node, role: str, parameter: Node) -> Node | None:
    given, dtype = arguments(norm), val(norm).dtype
    fits = same_shape(val(parameter).shape, given["normalized_shape"]) and is_lossless(val(parameter).dtype, dtype)
    if not fits or not rewriter.constants.is_weight(parameter) or val(given["input"]).dtype != dtype:
        return None
    given[role] = rewriter.cast(parameter, dtype)
    if any(val(other).dtype != dtype for other in (given["weight"], given.get("bias")) if other):
        return None
    return _emit_norm(rewriter, op_of(norm), given["input"], given["eps"], given["weight"], given.get("bias"))


def _absorb_weight(op: Operator, **unset: None) -> Rule:
    @fusion(Call({op}, weight=None, name="norm", where=_over_last_axis, **unset) * Tensor("weight"))
    def absorb(rewriter: Rewriter, match: Match) -> Node | None:
        return _with_affine(rewriter, match["norm"], "weight", match["weight"])

    return absorb


@fusion(Call({LAYER_NORM}, bias=None, name="norm", where=_over_last_axis) + Tensor("bias"))
def absorb_bias(rewriter: Rewriter, match: Match) -> Node | None:
    return _with_affine(rewriter, match["norm"], "bias", match["bias"])


def _absorb_casts(op: Operator) -> Rule:
    @fusion(Call(CASTS, Call({op}, eps=Number("eps"), name="norm", where=_over_last_axis), name="cast"))
    def absorb(rewriter: Rewriter, match: Match) -> Node | None:
        # The fused operator computes half precision in float32 by itself.
        given, dtype = arguments(match["norm"]), val(match["cast"]).dtype
        if val(match["norm"]).dtype != torch.float32 or dtype not in (torch.float16, torch.bfloat16):
            return None
        x, *affine = (given.get(role) and _unwidened(rewriter, given[role]) for role in ("input", "weight", "bias"))
        if x is None or any(val(each).dtype != dtype for each in (x, *affine) if each):
            return None
        return _emit_norm(rewriter, op, x, match["eps"], *affine)

    return absorb


class FuseRMSNormPass(RulePass):
    """Turns a written-out RMS norm over the last axis, with its casts and weight, into `aten.rms_norm`."""

    rules = (fuse_rms_statistics, _absorb_casts(RMS_NORM), _absorb_weight(RMS_NORM))


class FuseLayerNormPass(RulePass):
    """Turns a written-out layer norm over the last axis, with its casts, weight and bias, into `aten.layer_norm`."""

    rules = (fuse_layer_statistics, _absorb_casts(LAYER_NORM), _absorb_weight(LAYER_NORM, bias=None), absorb_bias)
