"""Folds an inference batch norm into the convolution before it."""

import operator

import torch
from torch.fx import Node

from pomona.backends.fx.nodes import arguments, op_of, overloads, val
from pomona.backends.passes.engine import ProgramPass
from pomona.backends.passes.patterns import Call, Match, fusion
from pomona.backends.passes.rewriter import Rewriter

_TRANSPOSED = overloads("conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input")
_FORWARD = overloads(*(f"conv{rank}d{form}" for rank in (1, 2, 3) for form in ("", ".padding")))
_CONVOLUTION = Call(_FORWARD | _TRANSPOSED | overloads("convolution"), name="conv")
_WHOLE = Call(overloads("batch_norm"), _CONVOLUTION, training=False, name="norm")
_FUNCTIONAL = Call(overloads("_native_batch_norm_legit_no_training"), _CONVOLUTION, name="norm")


def _survives_cast(exact: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether each row of `exact` keeps its precision in `dtype`, with no overflow and no underflow."""
    limits, peak = torch.finfo(dtype), torch.maximum(exact.amax(1), -exact.amin(1))
    return bool((((peak >= limits.tiny) & (peak <= limits.max)) | (peak == 0)).all())


@fusion(_WHOLE | Call({operator.getitem}, _FUNCTIONAL, 0))
def fold_batch_norm(rewriter: Rewriter, match: Match) -> Node | None:
    constants, op = rewriter.constants, op_of(match["conv"])
    conv, norm = arguments(match["conv"]), arguments(match["norm"])
    statistics = [conv["bias"], *(norm[name] for name in ("weight", "bias", "running_mean", "running_var"))]
    if None in statistics[3:] or not all(constants.is_known(each) for each in statistics if each):
        return None
    # Without a batch axis, the norm's channels are not the convolution's.
    if not constants.is_private(conv["weight"], [match["conv"]]) or val(match["conv"]).ndim != val(conv["weight"]).ndim:
        return None

    shift, gamma, beta, mean, variance = (
        constants.value(each).double() if each else torch.tensor(default, dtype=torch.float64)
        for each, default in zip(statistics, (0, 1, 0, 0, 1), strict=True)
    )
    scale = gamma / torch.sqrt(variance + norm["eps"])
    weight = constants.value(conv["weight"])
    dtype, grouped = weight.dtype, weight.double().unflatten(0, (conv["groups"], -1))
    # A transposed convolution keeps its output channels on the second axis of each group.
    swap = (1, 2) if op in _TRANSPOSED or conv.get("transposed") else (1, 1)
    by_output = grouped.transpose(*swap)
    rows = by_output.reshape(len(scale), -1) * scale[:, None]
    bias = ((shift - mean) * scale + beta).to(dtype)
    if not _survives_cast(rows, dtype) or not bias.isfinite().all():
        return None

    folded = rows.reshape(by_output.shape).transpose(*swap).flatten(0, 1).to(dtype)
    sources = (conv["weight"], *statistics, norm["eps"], conv["groups"], swap)
    conv["weight"] = rewriter.store(constants.name_for("normed", *sources), folded)
    conv["bias"] = rewriter.store(constants.name_for("normed_bias", *sources), bias)
    return rewriter.emit(op, *conv.values())


class FoldBatchNormPass(ProgramPass):
    """Folds inference batch norm into the weights of the convolution that feeds it."""

    rules = (fold_batch_norm,)
