"""Sorting by a comparator that orders keys, and top-k."""

import math
from dataclasses import dataclass

import torch

from pomona.frontends.hlo.builder import Builder
from pomona.frontends.hlo.emit import needed
from pomona.frontends.hlo.ops.elementwise import COMPARISONS, ordered, total_order
from pomona.frontends.hlo.program import Op, Refusal
from pomona.frontends.hlo.translator import Translator, lowering
from pomona.frontends.hlo.values import Value, aten

_NO_KEYS = "its comparator does not compare one key after another"


@dataclass(frozen=True)
class Comparison:
    left: Value
    right: Value
    descending: bool


@lowering("sort")
def sort(g: Translator, op: Op, *operands: Value) -> list[Value]:
    block, axis = op.regions[0], op.get("dimension", -1) % operands[0].rank

    def comparisons(first: list[Value], second: list[Value]) -> list[Comparison]:
        return _comparisons(g.apply(block, *(x for pair in zip(first, second, strict=True) for x in pair))[0])

    # Each comparison has to be between the same key of its two elements, in either order.
    arguments = g.probe(block)
    a, b = arguments[::2], arguments[1::2]
    directions = []
    for mixed, of_a, of_b in zip(comparisons(a, b), comparisons(a, a), comparisons(b, b), strict=True):
        if of_a.left != of_a.right or {mixed.left, mixed.right} != {of_a.left, of_b.left}:
            raise Refusal(_NO_KEYS)
        directions.append(mixed.descending == (mixed.left == of_a.left))

    # Stable sorts, from the last key to the first.
    values = list(operands)
    for index in reversed(range(len(directions))):
        key = _key(g, comparisons(a, a)[index].left, dict(zip(a, values, strict=True))).expand(values[0].shape)
        order = g(aten.sort.stable, key, stable=True, dim=axis, descending=directions[index])[1]
        values = [g(aten.gather.default, x, axis, order) for x in values]
    return values


def _comparisons(result: Value) -> list[Comparison]:
    """Take apart `x0 < y0 or (x0 == y0 and (x1 < y1 or ...))`."""
    for direction in ("LT", "LE", "GT", "GE"):
        if pair := result.made_by(COMPARISONS[direction]):
            return [Comparison(pair[0], pair[1], direction.startswith("G"))]
    if (either := result.made_by(aten.logical_or.default)) and (tied := either[1].made_by(aten.logical_and.default)):
        strict = either[0].made_by(aten.lt.Tensor) or either[0].made_by(aten.gt.Tensor)
        if strict and set(strict) == set(tied[0].made_by(aten.eq.Tensor)):
            return _comparisons(either[0]) + _comparisons(tied[1])
    raise Refusal(_NO_KEYS)


def _key(g: Builder, key: Value, operands: dict[Value, Value]) -> Value:
    """Compute on whole operands what `key` computes on their stand-ins."""
    for element, operand in operands.items():
        if element.dtype.is_floating_point and key == total_order(g, _canonical(g, element)):
            return operand  # JAX's usual order of floats is PyTorch's own
    done = {element.term: operand for element, operand in operands.items()}
    newest = max(term.serial for term in done)
    for term in needed([key.term], newest):
        if term.serial > newest and term.target:
            done[term] = g.map(term.target, *(done.get(x) or Value.of(x) for x in term.args), **dict(term.kwargs))
    return done.get(key.term, key)


def _canonical(g: Builder, x: Value) -> Value:
    return g.where(x.differs(x), math.nan, g.where(x.equals(0), 0, x))


@lowering("chlo.top_k", "mhlo.topk")
def top_k(g: Builder, op: Op, x: Value) -> list[Value]:
    return largest(g, x, op.operand(0).dtype, op["k"], op.get("largest", True))


def largest(g: Builder, x: Value, dtype: torch.dtype, k: int, descending: bool = True) -> list[Value]:
    """A stable sort, because among equals XLA takes the lowest index and aten.topk any."""
    key = total_order(g, x) if dtype.is_floating_point else ordered(x, dtype)
    order = g(aten.sort.stable, key, stable=True, dim=-1, descending=descending)[1].slice(x.rank - 1, 0, k)
    return [g(aten.gather.default, x, x.rank - 1, order), order.to(torch.int32)]
