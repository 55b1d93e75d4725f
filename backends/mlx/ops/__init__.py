"""The lowerings of ATen operators to MLX, a family in each module."""

from pomona.backends.mlx.ops import (
    activations,
    arithmetic,
    attention,
    control,
    indexing,
    layout,
    norms,
    products,
    quantized,
    reductions,
    scalars,
)
