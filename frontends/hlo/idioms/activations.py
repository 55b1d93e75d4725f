"""Softmax and GELU."""

import math

from pomona.frontends.hlo.builder import Builder
from pomona.frontends.hlo.idioms.products import Factor, coefficient, factors, reduced_axes, rounds_to, without
from pomona.frontends.hlo.values import Origin, Value, aten


def softmax(g: Builder, product: Value) -> Value | None:
    """exp(x - max(x)) / sum(exp(x - max(x))). Without the shift it overflows, which aten.softmax would hide."""
    match factors(product):
        case [Factor(power, False), Factor(total, True)] | [Factor(total, True), Factor(power, False)]:
            pass
        case _:
            return None
    if not (shifted := power.made_by(aten.exp.default)) or not (pair := shifted[0].made_by(aten.sub.Tensor)):
        return None
    x, highest = pair
    axes = reduced_axes(g, highest, aten.amax.default, x)
    if len(axes) != 1 or axes != _summed_axes(g, total, power):
        return None
    result = g(aten.softmax.int, x.term, x.axes[axes[0]])
    result.term.origin = Origin(aten.softmax.int, (Value.of(x.term),), (x.axes[axes[0]] or 0,))
    return result.pick(x.axes, x.shape)


def _summed_axes(g: Builder, total: Value, x: Value) -> list[int]:
    if x.dtype.itemsize == 2 and (wide := total.made_by(aten._to_copy.default)):  # JAX sums halves in float32
        return reduced_axes(g, wide[0], aten.sum.dim_IntList, x.to(wide[0].dtype))
    return reduced_axes(g, total, aten.sum.dim_IntList, x)


def gelu(g: Builder, product: Value) -> Value | None:
    """x * erfc(-x / sqrt(2)) / 2."""
    outer, parts = coefficient(factors(product))
    for part in parts:
        if outer == 0.5 and not part.divides and (argument := part.value.made_by(aten.erfc.default)):
            inner, negated = coefficient(factors(argument[0], 1))
            x = negated[0].value.made_by(aten.neg.default) if len(negated) == 1 and not negated[0].divides else ()
            if x and rounds_to(inner, math.sqrt(0.5), product.dtype) and without(parts, [part, Factor(x[0])]) == []:
                return g.map(aten.gelu.default, x[0])
    return None
