"""The entries of Core AI's table, by family. Importing a module declares them."""

from pomona.backends.coreai.ops import (
    attention,
    compression,
    control,
    creation,
    elementwise,
    indexing,
    linear,
    norms,
    pooling,
    reductions,
    shapes,
)
