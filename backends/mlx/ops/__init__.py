"""The lowerings of ATen operators to MLX, a family in each module."""

from pomona.backends.mlx.ops import (
    attention,
    collectives,
    control,
    delta_rule,
    elementwise,
    indexing,
    layout,
    norms,
    products,
    quantized,
    reductions,
    scalars,
    signals,
)
