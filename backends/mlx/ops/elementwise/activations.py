"""Activation functions and softmax."""

import math

from pomona.backends.fx.fused_ops import SWIGLU
from pomona.backends.mlx.ir.dtypes import floating, widened
from pomona.backends.mlx.ir.graph import Graph
from pomona.backends.mlx.ir.values import Value
from pomona.backends.mlx.table import aten, lowering


@lowering(aten.relu)
def relu(g: Graph, x: Value) -> Value:
    return g.maximum(x, 0)


@lowering(aten.gelu)
def gelu(g: Graph, x: Value, *, approximate: str = "none") -> Value:
    x = floating(g, x)
    if approximate == "tanh":  # (1 + tanh(y)) / 2 is sigmoid(2 * y), which is the cheaper one.
        scale = 2 * math.sqrt(2 / math.pi)
        return x * g.sigmoid((x * x * (0.044715 * scale) + scale) * x)
    return g.one_plus_erf(x * math.sqrt(0.5)) * x * 0.5


@lowering(aten.silu)
def silu(g: Graph, x: Value) -> Value:
    x = floating(g, x)
    return x * g.sigmoid(x)


@lowering(SWIGLU)
def swiglu(g: Graph, gate: Value, up: Value) -> Value:
    return g.cast(silu(g, gate), up.dtype) * up


@lowering(aten._softmax)
def softmax(g: Graph, x: Value, dim: int, half_to_float: bool) -> Value:
    x = widened(g, x) if half_to_float else x
    if 0 in x.shape:
        return x
    rows = g.move_axis(g.with_rank(x, 1), dim, -1)  # MLX has one kernel only for the last axis.
    result = g.emit("softmax", rows, -1, dtype=x.dtype, shape=rows.shape)
    return g.reshape(g.move_axis(result, -1, dim), x.shape)


@lowering(aten._log_softmax)
def log_softmax(g: Graph, x: Value, dim: int, half_to_float: bool) -> Value:
    if 0 in x.shape:
        return x
    x, axes = floating(g, x), [dim % x.ndim] if x.ndim else []
    shifted = x - g.reduce("max", x, axes)  # First, or large logits would lose their low bits.
    return shifted - g.log(g.reduce("sum", g.exp(shifted), axes))
