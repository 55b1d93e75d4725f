"""The lowerings of ATen operators to MLX, a family in each module."""

from pomona.backends.mlx.ops import (
    attention,
    collectives,
    control,
    delta_rule,
    elementwise,
    indexing,
    layout,
    linear,
    norms,
    quantized,
    reductions,
    scalars,
    signals,
)
