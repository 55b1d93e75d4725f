"""The table of lowerings, one file a family of instructions."""

from pomona.frontends.hlo.ops import (  # noqa: F401
    bits,
    collectives,
    control,
    custom_calls,
    elementwise,
    indexing,
    linear,
    reductions,
    shapes,
    sorting,
    windows,
)
