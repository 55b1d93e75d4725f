"""Decompositions into plain operators that both backends use, by family."""

# They fill the tables.
from pomona.backends.decompositions import (
    arithmetic,
    draws,
    gathers,
    layers,
    numerics,
    pooling,
    sampling,
    scans,
    statistics,
)
from pomona.backends.decompositions.numerics.pairs import PAIRS
from pomona.backends.decompositions.registry import OPTIONAL, SHARED
