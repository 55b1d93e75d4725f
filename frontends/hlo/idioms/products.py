"""Takes sums and products apart, in whatever order they were written."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from pomona.frontends.hlo.builder import Builder
from pomona.frontends.hlo.values import Value, aten

_MAX_DEPTH = 3  # no idiom needs more, and a long chain of products must not take quadratic time


@dataclass(frozen=True)
class Factor:
    value: Value
    divides: bool = False


def factors(x: Value, depth: int = _MAX_DEPTH, divides: bool = False) -> list[Factor]:
    for op, flips in ((aten.mul.Tensor, False), (aten.div.Tensor, True)):
        if depth and (pair := x.made_by(op)):
            return factors(pair[0], depth - 1, divides) + factors(pair[1], depth - 1, divides != flips)
    return [] if x.scalar == 1 else [Factor(x, divides)]


def factorings(x: Value) -> Iterator[list[Factor]]:
    """Ever finer lists of factors, because what an idiom works on may be a product itself."""
    previous = None
    for depth in range(1, _MAX_DEPTH + 1):
        if (found := factors(x, depth)) != previous:
            yield (previous := found)


def without(product: list[Factor], wanted: list[Factor]) -> list[Factor] | None:
    """The other factors, if all the wanted ones are there."""
    rest = list(product)
    for factor in wanted:
        if factor not in rest:
            return None
        rest.remove(factor)
    return rest


def either_way(x: Value, op: Any) -> list[tuple[Value, Value]]:
    """The operands of a commutative operator, in both orders."""
    pair = x.made_by(op)
    return [(pair[0], pair[1]), (pair[1], pair[0])] if pair else []


def coefficient(product: list[Factor]) -> tuple[float, list[Factor]]:
    """The product of the factors that are known numbers, and the other factors."""
    number, rest = 1.0, []
    for factor in product:
        if (scalar := factor.value.scalar) and math.isfinite(scalar):
            number = number / scalar if factor.divides else number * scalar
        else:
            rest.append(factor)
    return number, rest


def rounds_to(number: float, exact: float, dtype: torch.dtype) -> bool:
    """Whether a constant of this type is as near to `exact` as the type allows."""
    return math.isclose(number, exact, rel_tol=torch.finfo(dtype).eps / 2)


def reduced_axes(g: Builder, reduced: Value, op: Any, x: Value) -> list[int]:
    """The axes of `x` along which `op` gave `reduced`, broadcast back over them. None of them if it did not."""
    origin = reduced.term.origin
    if origin is None or origin.op is not op or origin.operands[0].term is not x.term:
        return []
    axes = [axis for axis, behind in enumerate(x.axes) if behind in origin.axes]
    return axes if g.reduce(op, x, axes).expand(x.shape) == reduced else []
