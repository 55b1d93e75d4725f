"""Fourier transforms, and complex tensors where they enter or leave. In between they are pairs of real numbers."""

import torch

from pomona.backends.fx.fused_ops import AS_COMPLEX, FFT
from pomona.backends.mlx.ir.graph import Graph
from pomona.backends.mlx.ir.values import Size, Value
from pomona.backends.mlx.table import TABLE, aten, lowering
from pomona.backends.reasons import Kind
from pomona.backends.table import Unsupported

TABLE.takes_complex.update([aten.view_as_real.default, AS_COMPLEX])


@lowering(aten.view_as_real.default)
def as_real(g: Graph, z: Value) -> Value:
    return g.emit("view", g.reshape(z, (*z.shape, 1)), torch.float32, dtype=torch.float32, shape=(*z.shape, 2))


@lowering(AS_COMPLEX)
def as_complex(g: Graph, x: Value) -> Value:
    if x.dtype != torch.float32:
        raise Unsupported("MLX has no complex type but complex64", Kind.COMPLEX)
    return g.reshape(g.emit("view", x, torch.complex64, dtype=torch.complex64, shape=(*x.shape[:-1], 1)), x.shape[:-1])


@lowering(FFT)
def fft(g: Graph, x: Value, bins: Size) -> Value:
    """Metal's real transform packs two signals into one, where a loud one or a NaN spills into the other."""
    none, axis = [0] * (x.ndim - 1), x.ndim - 2
    z = as_complex(g, g.pad(x, [*none, 0], [*none, 2 - x.shape[-1]], 0))
    return g.slice(as_real(g, g.emit("fft", z, axis, dtype=z.dtype, shape=z.shape)), axis, 0, bins)
