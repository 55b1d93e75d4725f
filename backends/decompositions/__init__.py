"""Decompositions into plain operators that both backends use, by family."""

from pomona.backends.decompositions import gathers, pooling, sampling, statistics  # noqa: F401  They fill the table.
from pomona.backends.decompositions.registry import SHARED

__all__ = ["SHARED"]
