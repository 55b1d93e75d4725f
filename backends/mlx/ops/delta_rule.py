"""The gated delta rule: Metal's kernel for the sizes that have one, and else a loop of matmuls."""

from functools import partial

from pomona.backends.fx.fused_ops import GATED_DELTA
from pomona.backends.mlx.ir.graph import Graph
from pomona.backends.mlx.ir.values import Value
from pomona.backends.mlx.ops.control import scanned, trip_count
from pomona.backends.mlx.table import lowering

# The widths of a key and of a value, and the numbers of their heads. For all others MLX has only a slower loop.
KERNEL_SIZES = {(128, 128, *heads) for heads in [(16, 16), (16, 32), (16, 48), (16, 64), (24, 24), (32, 32)]}


@lowering(GATED_DELTA)
def gated_delta(g: Graph, state: Value, q: Value, k: Value, v: Value, decay: Value, beta: Value) -> list[Value]:
    """The kernel has the batch before the tokens, and a state's values before its keys."""
    trip_count(g, q)
    whole = [g.move_axis(x, 0, 1) for x in (q, k)]
    for queries, keys in ([_unrepeated(g, x) for x in whole], whole):
        if queries.shape == keys.shape and (k.shape[3], v.shape[3], keys.shape[2], v.shape[2]) in KERNEL_SIZES:
            break
    else:
        return scanned(g, partial(_step, g), [state], [q, k, v, decay, beta])
    v, decay, beta = (g.move_axis(x, 0, 1) for x in (v, decay, beta))
    decay, state = g.reshape(decay, beta.shape) if decay.shape[-1] == 1 else decay, g.move_axis(state, -1, -2)
    outputs, last = g.value(v.dtype, v.shape), g.value(state.dtype, state.shape)
    g.statement("gated_delta", queries, keys, v, decay, beta, state).results.extend([outputs, last])
    return [g.move_axis(last, -1, -2), g.move_axis(outputs, 0, 1)]


def _unrepeated(g: Graph, x: Value) -> Value:
    """The array whose heads, each repeated in place, make up `x`. If there is none, `x`."""
    repeated = x.unshaped
    if repeated.ndim != 5 or not (spread := repeated.made_by("broadcast_to")):
        return x
    (batch, tokens, _, width), (heads, count) = x.shape, repeated.shape[2:4]
    if (spread[0].shape, repeated.shape) != ((batch, tokens, heads, 1, width), (batch, tokens, heads, count, width)):
        return x
    return g.reshape(spread[0], (batch, tokens, heads, width))


def _step(g: Graph, state: Value, q: Value, k: Value, v: Value, decay: Value, beta: Value) -> list[Value]:
    """It decays the key where it can, so that it writes the state only once."""
    heads, shape = beta.shape, v.shape
    q_row, k_row, v, decay_row, beta = (
        g.reshape(x, (*heads, 1, *(x.shape[2:] or [1]))) for x in (q, k, v, decay, beta)
    )
    k_column, decay_column = (g.reshape(x, (*x.shape, 1)) for x in (k, decay))
    recalled = g.matmul(k_row * decay_row, state)
    state = state * decay_column + k_column * ((v - recalled) * beta)
    return [state, g.reshape(g.matmul(q_row, state), shape)]
