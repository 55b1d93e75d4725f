"""Means, layer norms and RMS norms. A weight or a bias joins its norm as the instruction that applies it arrives."""

import math
from collections.abc import Sequence
from typing import Any

from pomona.frontends.hlo.builder import Builder
from pomona.frontends.hlo.idioms.products import (
    Factor,
    coefficient,
    either_way,
    factorings,
    factors,
    reduced_axes,
    rounds_to,
    without,
)
from pomona.frontends.hlo.values import Origin, Value, aten, others

LAYER_NORM, RMS_NORM = aten.layer_norm.default, aten.rms_norm.default


def mean(g: Builder, product: Value) -> Value | None:
    """sum(x) / n."""
    number, parts = coefficient(factors(product, 1))
    if len(parts) != 1 or parts[0].divides:
        return None
    total = parts[0].value
    if (origin := total.term.origin) is None or origin.op is not aten.sum.dim_IntList:
        return None
    (x,) = origin.operands
    if not rounds_to(number, 1 / math.prod(x.shape[axis] for axis in origin.axes), x.dtype):
        return None
    return g.reduce(aten.mean.dim, x, origin.axes).pick(total.axes, total.shape)


def norm(g: Builder, product: Value) -> Value | None:
    """x / sqrt(mean(x * x) + epsilon), or the same of x - mean(x), times any other factors."""
    for parts in factorings(product):
        for root in parts:
            for spread, epsilon in _under_inverse_root(root):
                for part in parts:
                    rest = without(parts, [root, Factor(part.value)])
                    if rest is not None and (result := _norm_of(g, part.value, spread, epsilon)):
                        for factor in rest:
                            result = result / factor.value if factor.divides else result * factor.value
                            result = with_weight(g, result) or result
                        return result
    return None


def _under_inverse_root(factor: Factor) -> list[tuple[Value, float]]:
    """The ways to read a factor as 1 / sqrt(spread + epsilon)."""
    inside = factor.value.made_by(aten.sqrt.default if factor.divides else aten.rsqrt.default)
    power = factor.value.made_by(aten.pow.Tensor_Tensor)
    if power and power[1].scalar == (0.5 if factor.divides else -0.5):
        inside = power
    sums = either_way(inside[0], aten.add.Tensor) if inside else []
    return [(spread, epsilon.scalar) for spread, epsilon in sums if epsilon.scalar is not None and epsilon.scalar >= 0]


def _norm_of(g: Builder, y: Value, spread: Value, epsilon: float) -> Value | None:
    squared = reduced_axes(g, spread, aten.mean.dim, y * y)
    if (pair := y.made_by(aten.sub.Tensor)) and (axes := reduced_axes(g, pair[1], aten.mean.dim, pair[0])):
        x, centre = pair
        one_pass = g.reduce(aten.mean.dim, x * x, axes) - centre * centre  # as Flax has it, by default clamped at 0
        zero = g.scalar(0, x.dtype)
        if squared == axes or spread in (one_pass, g.maximum(one_pass, zero), g.maximum(zero, one_pass)):
            return normalised(g, LAYER_NORM, x, axes, epsilon)
    return normalised(g, RMS_NORM, y, squared, epsilon) if squared else None


def normalised(
    g: Builder,
    op: Any,
    x: Value,
    axes: Sequence[int],
    epsilon: float,
    weight: Value | None = None,
    bias: Value | None = None,
) -> Value:
    """A norm over any axes. The weight and the bias are broadcast to the shape of `x`."""
    kept = others(x.rank, axes)
    order = sorted(kept, key=lambda axis: x.axes[axis] or 0)
    rows = x.merge(*([axis] for axis in order), axes)
    affine = [v and v.merge(axes) for v in ((weight, bias) if op is LAYER_NORM else (weight,))]
    result = g(op, rows, [rows.shape[-1]], *affine, float(epsilon))
    if result.term.known is None and len(axes) == 1:
        result.term.origin = Origin(op, (rows,), (rows.rank - 1,))
    return result.reshape([x.shape[axis] for axis in (*order, *axes)]).place([*order, *axes], x.shape)


def with_weight(g: Builder, product: Value) -> Value | None:
    for x, weight in either_way(product, aten.mul.Tensor):
        for op in (LAYER_NORM, RMS_NORM):
            if x.made_by(op) and not any(x.term.args[2:-1]):
                return _with_argument(g, x, 2, weight)
    return None


def with_bias(g: Builder, x: Value, bias: Value) -> Value | None:
    return _with_argument(g, x, 3, bias) if x.made_by(LAYER_NORM) and x.term.args[3] is None else None


def _with_argument(g: Builder, x: Value, position: int, vector: Value) -> Value | None:
    """The norm `x` again with one more argument, if that varies only along the norm's axis."""
    axis = x.layout[-1]
    if axis is None or not set(vector.varying) <= {axis}:
        return None
    args = [*x.term.args[:position], vector.pick([axis]), *x.term.args[position + 1 :]]
    result = g(x.term.target, *args)
    result.term.origin = x.term.origin
    return result.pick(x.axes, x.shape)
