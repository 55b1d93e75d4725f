"""Which nodes keep a model off the Neural Engine, by Apple's published rules. Only its compiler knows for sure."""

from collections.abc import Collection

import torch
from torch.fx import Node

from pomona.backends.coreai.int64.bounds import name_of
from pomona.backends.coreai.neural_engine.layouts import HIGHEST_RANK
from pomona.backends.fx.nodes import PERMUTES, RESHAPES, op_of, operand, val
from pomona.backends.fx.operators import bodies, operator_name
from pomona.backends.fx.shapes import tensors_in
from pomona.backends.fx.sizes import to_sympy
from pomona.backends.reasons import Kind, Reason

_NO_KERNEL = {"sort", "topk", "cumsum", "cumprod", "nonzero", "scatter", "scatter_add", "scatter_reduce", "index_add"}
_GATHERS = {"gather", "index", "index_select"}
# Our lowerings of these compute in float32, to be exact.
_WIDENED = {"elu", "expm1", "log1p", "atan2", "fmod", "remainder", "prod"}
_BLOCKWISE = {
    "pomona.dequantize.default",
    "torchao.dequantize_affine.default",
    "coreai.constexpr_blockwise_shift_scale.default",
}


def obstacle(node: Node, listed: Collection[str]) -> Reason | None:
    """`listed` names the dynamic sizes that have static functions. Integers, as of masks and lookups, pass."""
    fakes = tensors_in([val(each) for each in (node, *node.all_input_nodes)])
    symbols = {str(each) for x in fakes for size in x.shape for each in getattr(to_sympy(size), "free_symbols", ())}
    if bodies(node):
        return Reason(Kind.NOT_NEURAL, "the Neural Engine has no branches or loops")
    if not any(x.dtype.is_floating_point for x in fakes):
        return None
    if symbols - set(listed):
        return Reason(Kind.NOT_STATIC, "the Neural Engine takes only static shapes")
    # The frequencies of a rotary embedding are float32, but they serve once a call, before the first layer.
    computed = fakes[:1] if name_of(node) == "rope_at" else fakes
    if wide := [x.dtype for x in computed if x.dtype.is_floating_point and x.dtype != torch.float16]:
        return Reason(Kind.NOT_HALF, f"the Neural Engine has no {str(wide[0]).removeprefix('torch.')}")
    only_moves = op_of(node) in RESHAPES | PERMUTES or name_of(node) == "clone"
    if not only_moves and any(x.ndim > HIGHEST_RANK for x in fakes):
        return Reason(Kind.NOT_NEURAL, f"the Neural Engine takes a rank of at most {HIGHEST_RANK}")
    if operator_name(node.target) in _BLOCKWISE:
        return Reason(Kind.NOT_PALETTE, "the Neural Engine's compiler fails on block-wise weights")
    if name_of(node) in _GATHERS and operand(node).op != "placeholder":
        return Reason(Kind.NOT_NEURAL, "the Neural Engine gathers no activations")
    if name_of(node) in _NO_KERNEL:
        return Reason(Kind.NOT_NEURAL, "the Neural Engine neither sorts, scans nor scatters")
    return Reason(Kind.NOT_NEURAL, "it takes float32 to compute exactly") if name_of(node) in _WIDENED else None
