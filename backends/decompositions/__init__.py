"""Decompositions into plain operators that both backends use, by family."""

from pomona.backends.decompositions.registry import SHARED

__all__ = ["SHARED"]
