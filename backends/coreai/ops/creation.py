"""Operators that make a tensor out of sizes and numbers."""

from collections.abc import Sequence
from typing import Any

import torch

from pomona.backends.coreai.ir import counts
from pomona.backends.coreai.ir.graph import Graph
from pomona.backends.coreai.ir.values import Operand, Size, Value
from pomona.backends.coreai.table import aten, is_static, lowering
from pomona.backends.reasons import Kind, Reason


@lowering(aten.full.default)
def full(g: Graph, size: Sequence[Size], fill_value: Operand, **options: object) -> Value:
    return g.broadcast(g.operand(fill_value, g.dtype), size)


@lowering(aten.full_like.default)
def full_like(g: Graph, x: Value, fill_value: Operand, **options: object) -> Value:
    return full(g, g.sizes(x), fill_value)


@lowering(aten.empty.memory_format, aten.empty_strided.default, aten.empty_permuted.default)
def empty(g: Graph, size: Sequence[Size], *layout: object, **options: object) -> Value:
    return full(g, size, 0)


@lowering(aten.scalar_tensor.default)
def scalar_tensor(g: Graph, value: Operand, **options: object) -> Value:
    return g.operand(value, g.dtype)


def _countable(*ends: object, **options: object) -> str | None:
    whole = all(isinstance(each, int | torch.SymInt) for each in ends)
    return None if whole or is_static(ends) else Reason(Kind.DYNAMIC, "its length is a rounded fraction of a size")


@lowering(aten.arange.start_step, when=_countable)
def arange(g: Graph, start: Any, end: Any, step: Any = 1, **options: object) -> Value:
    ends = (start, end, step)
    if any(isinstance(each, float) for each in ends):  # PyTorch computes these in float64.
        return g.constant(torch.arange(start, end, step, dtype=g.result.dtype))
    count = g.result_shape[0]
    if counts.counts_in(g.result):
        return g.arange(g.scalars.value(counts.held(count))) * step + start
    return g.arange(count if isinstance(count, int) else -((start - end) // step)) * step + start
