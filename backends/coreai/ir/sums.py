"""Sums that stay accurate however long they are.

On a CPU, Core AI adds one term after another in float32, which loses up to 1% over a million terms. So a sum that
can be long is a sum of the sums of blocks. One that is short at every exported size stays a single operation.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from pomona.backends.coreai.ir.bindings import HALVES, ops
from pomona.backends.coreai.ir.hiding import hidden_matmul
from pomona.backends.coreai.ir.values import Size, Value

# The most terms that are added in one go. Each costs up to 1e-8 of the sum, and a half keeps only 1e-3 of it.
_SHORT, _SHORT_IN_HALF = 2**12, 2**15
_BLOCK = 128
# A matmul's blocks each have a whole result, so they are wider, and no model's own width reaches the limit.
_SHORT_MATMUL, _MATMUL_BLOCK = 2**15, 2**11


@dataclass(frozen=True)
class Axes:
    """The axes that a sum runs along, each with the largest size that it can have."""

    most: dict[int, int]

    @classmethod
    def of(cls, x: Value, dims: Iterable[int]) -> "Axes":
        """`x` is an operand of the node: only those know the ranges of their sizes."""
        return cls({dim: x.g.scalars.most(x.sizes[dim]) for dim in sorted({dim % x.ndim for dim in dims})})

    def _are_short(self, x: Value) -> bool:
        limit = _SHORT_IN_HALF if x.dtype in HALVES else _SHORT
        return not x.dtype.is_floating_point or math.prod(self.most.values()) <= limit

    def sum(self, x: Value) -> Value:
        """The axes stay, with a size of 1. A long sum of halves is float32."""
        return x.map(ops.reduce_sum, list(self.most)) if self._are_short(x) else self.sum_in_blocks(x)

    def sum_in_blocks(self, x: Value) -> Value:
        x = x.to(torch.float32)
        for dim, most in reversed(self.most.items()):
            while most > _BLOCK:
                sizes, blocks = x.g.sizes(x), _in_blocks(x, dim, _BLOCK)
                sizes[dim], most = x.g.size(blocks, 1), -(-most // _BLOCK)
                x = x.g.reshape(blocks.map(ops.reduce_sum, [2]), sizes)
            x = x.map(ops.reduce_sum, [dim])
        return x

    def mean(self, x: Value) -> Value:
        if self._are_short(x):
            return x.map(ops.reduce_mean, list(self.most))
        return self.sum(x) / x.g.product([x.g.size(x, dim) for dim in self.most])

    def running_sum(self, x: Value) -> Value:
        """Along the one axis."""
        ((dim, most),) = self.most.items()
        return _scan(x, dim) if self._are_short(x) else _running_sum(x, dim, most)


def _scan(x: Value, dim: int) -> Value:
    return x.map(ops.scan, np.uint32(dim), False, "sum")


def _running_sum(x: Value, dim: int, most: int) -> Value:
    if most <= _BLOCK:
        return _scan(x, dim)
    g, within = x.g, _scan(_in_blocks(x, dim, _BLOCK), 2)
    before, count, width, after = g.sizes(within)
    totals = g.pad(g.slice(within, 2, width - 1, 1), [(1, 0), (0, 0), (0, 0)])
    carried = _running_sum(g.slice(totals, 1, 0, count), 1, -(-most // _BLOCK))
    padded = g.reshape(within + carried, [before, count * width, after])
    return g.reshape(g.slice(padded, 1, 0, g.size(x, dim)), g.sizes(x))


def is_long_matmul(terms: int) -> bool:
    return terms > _SHORT_MATMUL


def long_matmul(a: Value, b: Value, terms: int) -> Value:
    """a @ b in float32, for two matrices or two equal batches of them. Each element has at most `terms` terms."""
    g, batch, rows, columns = a.g, a.g.sizes(a)[:-2], a.g.size(a, -2), a.g.size(b, -1)
    left, right = (_in_blocks(x.to(torch.float32), a.ndim - 2, _MATMUL_BLOCK) for x in (g.transpose(a), b))
    parts = g.transpose(left).map(hidden_matmul, right)
    return g.reshape(Axes({1: -(-terms // _MATMUL_BLOCK)}).sum_in_blocks(parts), [*batch, rows, columns])


def _in_blocks(x: Value, dim: int, widest: int) -> Value:
    """[all before `dim`, blocks, their width, all after it], filled up with zeros. A short axis is one block."""
    g, sizes = x.g, x.g.sizes(x)
    before, length, after = g.product(sizes[:dim]), sizes[dim], g.product(sizes[dim + 1 :])
    count: Size = (length + (widest - 1)) // widest
    width = (length + count - 1) // count
    padded = g.pad(g.reshape(x, [before, length, after]), [(0, count * width - length), (0, 0)])
    return g.reshape(padded, [before, count, width, after])
