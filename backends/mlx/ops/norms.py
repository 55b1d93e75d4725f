"""Layer norm and RMS norm, each as one fused kernel."""

from collections.abc import Sequence

import torch

from pomona.backends.mlx.ir.dtypes import wide, widened
from pomona.backends.mlx.ir.graph import Graph, numel
from pomona.backends.mlx.ir.values import Size, Value
from pomona.backends.mlx.ops.reductions import mean
from pomona.backends.mlx.table import aten, lowering


def _normalized(
    g: Graph, primitive: str, x: Value, shape: Sequence[Size], factors: list[Value | None], eps: float
) -> Value:
    """MLX normalizes only the last axis, so the trailing ones are joined."""
    if 0 in x.shape:
        return x
    is_mixed = any(factor is not None and factor.dtype != x.dtype for factor in factors)
    dtype = wide(x.dtype) if is_mixed else x.dtype
    rows = g.cast(g.reshape(x, (*x.shape[: -len(shape)], numel(shape))), dtype)
    factors = [None if each is None else g.cast(g.reshape(each, [numel(shape)]), dtype) for each in factors]
    if dtype == torch.float64:  # The kernels would compute in 32 bits.
        rows = rows - mean(g, rows, -1, True) if primitive == "layer_norm" else rows
        rows = rows / g.sqrt(mean(g, g.square(rows), -1, True) + eps)
        for combine, factor in zip((g.multiply, g.add), factors, strict=False):
            rows = rows if factor is None else combine(rows, factor)
        return g.reshape(rows, x.shape)
    return g.reshape(g.emit(primitive, rows, *factors, eps, dtype=dtype, shape=rows.shape), x.shape)


@lowering(aten.native_layer_norm.default)
def layer_norm(
    g: Graph, x: Value, shape: Sequence[Size], weight: Value | None, bias: Value | None, eps: float
) -> tuple[Value, Value, Value]:
    # The statistics cost nothing unless the model reads them.
    axes = range(-len(shape), 0)
    center = mean(g, x, axes, True)
    spread = g.rsqrt(mean(g, g.square(widened(g, x) - center), axes, True) + eps)
    return _normalized(g, "layer_norm", x, shape, [weight, bias], eps), center, spread


@lowering(aten.rms_norm.default)
def rms_norm(g: Graph, x: Value, shape: Sequence[Size], weight: Value | None = None, eps: float | None = None) -> Value:
    return _normalized(g, "rms_norm", x, shape, [weight], torch.finfo(wide(x.dtype)).eps if eps is None else eps)
