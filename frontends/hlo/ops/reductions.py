"""Reductions: by ATen's own where the reducer is a familiar one, and otherwise in elementwise steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pomona.frontends.hlo.builder import Builder, neutral
from pomona.frontends.hlo.program import Block, Op
from pomona.frontends.hlo.translator import Translator, lowering
from pomona.frontends.hlo.values import Value, aten, extreme, others

MAX_ONE_BY_ONE = 16  # so few elements are reduced in XLA's own order


@dataclass(frozen=True)
class Reducer:
    """A reducer that is one commutative ATen operator."""

    step: Any
    whole: Any  # reduces (x, axes, keepdim)
    name: str  # as scatter_reduce calls it

    def neutral(self, g: Builder, dtype: torch.dtype) -> Value:
        return g.scalar(neutral(self.step, dtype) or 0, dtype)


SUM = Reducer(aten.add.Tensor, aten.sum.dim_IntList, "sum")
PRODUCT = Reducer(aten.mul.Tensor, aten.prod.dim_int, "prod")
MAX = Reducer(aten.maximum.default, aten.amax.default, "amax")
MIN = Reducer(aten.minimum.default, aten.amin.default, "amin")
ANY = Reducer(aten.logical_or.default, aten.any.dims, "amax")
ALL = Reducer(aten.logical_and.default, aten.all.dims, "amin")


def familiar_reducers(g: Translator, block: Block) -> list[Reducer] | None:
    """The reducer of each operand, if all are familiar and independent of each other."""
    arguments = g.probe(block)
    results = g.apply(block, *arguments)
    found = [
        reducer
        for result, x, y in zip(results, arguments, arguments[len(results) :], strict=False)
        for reducer in (SUM, PRODUCT, MAX, MIN, ANY, ALL)
        if result.made_by(reducer.step) in ((x, y), (y, x))
    ]
    return found if len(found) == len(results) else None


def with_initial(g: Builder, reducer: Reducer, x: Value, initial: Value) -> Value:
    return x if initial.scalar == reducer.neutral(g, x.dtype).scalar else g.map(reducer.step, initial, x)


def inputs_and_initials(op: Op, operands: Sequence[Value]) -> tuple[list[Value], list[Value]]:
    """Both in the results' types, which may be wider."""
    values = [x.to(op.result_type(i % len(op.results)).carrier) for i, x in enumerate(operands)]
    return values[: len(op.results)], values[len(op.results) :]


@lowering("reduce")
def reduce(g: Translator, op: Op, *operands: Value) -> list[Value]:
    (inputs, initials), block, axes = inputs_and_initials(op, operands), op.regions[0], sorted(op["dimensions"])
    kept, shape = others(inputs[0].rank, axes), op.result.shape
    if not inputs[0].size:
        return [initial.expand(shape) for initial in initials]
    reducers, count = familiar_reducers(g, block), inputs[0].size // op.result.size
    if reducers and not (reducers == [SUM] and rounds_each_step(inputs[0], count)):
        return [
            with_initial(g, reducer, _reduce(g, reducer, x, axes).pick(kept), initial)
            for reducer, x, initial in zip(reducers, inputs, initials, strict=True)
        ]
    if len(inputs) == 2 and len(axes) == 1 and (found := _arg_extreme(g, block, inputs, initials, axes[0])):
        return [x.pick(kept) for x in found]
    rows = [x.merge(axes, *([axis] for axis in kept)) for x in inputs]
    while rows[0].shape[0] > MAX_ONE_BY_ONE:
        rows = _halved(g, block, rows)
    totals = [initial.expand(shape) for initial in initials]
    for i in range(rows[0].shape[0]):
        totals = g.apply(block, *totals, *(x.slice(0, i, i + 1).reshape(shape) for x in rows))
    return totals


def rounds_each_step(x: Value, count: int) -> bool:
    """XLA's short sums in half precision round after every element, and ATen's kernels only at the end."""
    return x.dtype.is_floating_point and x.dtype.itemsize == 2 and count <= MAX_ONE_BY_ONE


def _reduce(g: Builder, reducer: Reducer, x: Value, axes: Sequence[int]) -> Value:
    # Left alone, PyTorch would sum and multiply integers in int64.
    dtype = {"dtype": x.dtype} if reducer in (SUM, PRODUCT) and not x.dtype.is_floating_point else {}
    if reducer is not PRODUCT:
        return g.reduce(reducer.whole, x, axes, **dtype)
    for axis in axes:
        x = g(reducer.whole, x, axis, True, **dtype)
    return x


def _halved(g: Translator, block: Block, rows: list[Value]) -> list[Value]:
    """Join neighbours along the first axis, which keeps the order of the elements."""
    size = rows[0].shape[0]
    paired = size - size % 2
    joined = g.apply(block, *(x.slice(0, first, paired, 2) for first in (0, 1) for x in rows))
    return [g.concatenate([pairs, x.slice(0, paired, size)], 0) for pairs, x in zip(joined, rows, strict=True)]


def _arg_extreme(
    g: Translator, block: Block, inputs: list[Value], initials: list[Value], axis: int
) -> tuple[Value, Value] | None:
    """JAX's argmax or argmin. Like PyTorch's, it finds the first NaN, or else the first extreme."""
    x, index = inputs
    if index != g.iota(x.shape, axis, index.dtype) or initials[1].scalar != 0 or x.dtype == torch.bool:
        return None
    a, i, b, j = arguments = g.probe(block)
    for reducer, target, better in ((MAX, aten.argmax.default, a > b), (MIN, aten.argmin.default, a < b)):
        wins = better | a.differs(a)
        expected = [g.where(wins, a, b), g.where(wins | (a.equals(b) & (i < j)), i, j)]
        if g.apply(block, *arguments) == expected and initials[0].scalar == extreme(x.dtype, highest=reducer is MIN):
            return g.reduce(reducer.whole, x, [axis]), g(target, x, axis, True).to(index.dtype)
    return None


@lowering("map")
def map_elements(g: Translator, op: Op, *operands: Value) -> list[Value]:
    return g.apply(op.regions[0], *operands)
