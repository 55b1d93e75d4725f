"""Decompositions into plain operators that both backends use, by family."""

from pomona.backends.decompositions import (
    arithmetic,
    gathers,
    layers,
    pooling,
    sampling,
    statistics,
)  # They fill the table.
from pomona.backends.decompositions.registry import OPTIONAL, SHARED
