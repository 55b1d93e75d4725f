"""The entries of Core AI's table, by family. Importing a module declares them."""

from pomona.backends.coreai.ops import (
    attention,
    compression,
    control,
    creation,
    elementwise,
    embeddings,
    indexing,
    linear,
    norms,
    pooling,
    reductions,
    shapes,
)
