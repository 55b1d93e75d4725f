"""Constants, and instructions that only move elements."""

from collections.abc import Sequence

from pomona.frontends.hlo.builder import Builder
from pomona.frontends.hlo.program import Op, Refusal
from pomona.frontends.hlo.translator import lowering
from pomona.frontends.hlo.values import Value, aten

Padding = Sequence[Sequence[int]]  # before and after, for each axis


@lowering("constant", elementwise=True)
def constant(g: Builder, op: Op) -> Value:
    if op["value"] is None:
        raise Refusal("its values were left out when it was printed, or are kept in a dense_resource")
    return g.constant(op["value"]).to(op.result.carrier)


@lowering("iota")
def iota(g: Builder, op: Op) -> Value:
    return g.iota(op.result.shape, op["iota_dimension"], op.result.carrier)


@lowering("get_dimension_size")
def get_dimension_size(g: Builder, op: Op, x: Value) -> Value:
    return g.scalar(x.shape[op["dimension"]], op.result.carrier)


@lowering("broadcast_in_dim", elementwise=True)
def broadcast_in_dim(g: Builder, op: Op, x: Value) -> Value:
    return x.place(op["broadcast_dimensions"], op.result.shape) if op.result.shape else x


@lowering("broadcast")
def broadcast(g: Builder, op: Op, x: Value) -> Value:
    return x.expand(op.result.shape)


@lowering("reshape", elementwise=True)
def reshape(g: Builder, op: Op, x: Value) -> Value:
    return x if op.operand(0) == op.result else x.reshape(op.result.shape)


@lowering("transpose")
def transpose(g: Builder, op: Op, x: Value) -> Value:
    return x.pick(op["permutation"])


@lowering("reverse")
def reverse(g: Builder, op: Op, x: Value) -> Value:
    return flipped(g, x, op["dimensions"])


@lowering("concatenate")
def concatenate(g: Builder, op: Op, *parts: Value) -> Value:
    return g.concatenate(parts, op["dimension"])


@lowering("slice")
def strided_slice(g: Builder, op: Op, x: Value) -> Value:
    for axis, bounds in enumerate(zip(op["start_indices"], op["limit_indices"], op["strides"], strict=True)):
        x = x.slice(axis, *bounds)
    return x


@lowering("pad")
def pad(g: Builder, op: Op, x: Value, fill: Value) -> Value:
    if not x.size:
        return fill.expand(op.result.shape)
    x = dilated(g, x, fill, [gap + 1 for gap in op["interior_padding"]])
    return padded(g, x, fill, list(zip(op["edge_padding_low"], op["edge_padding_high"], strict=True)))


def flipped(g: Builder, x: Value, axes: Sequence[int]) -> Value:
    behind = [x.axes[axis] for axis in axes if axis in x.varying]
    return g(aten.flip.default, x.term, behind).pick(x.axes, x.shape) if behind else x


def padded(g: Builder, x: Value, fill: Value, padding: Padding) -> Value:
    """Pad the edges. A negative amount cuts instead."""
    growth = [(max(before, 0), max(after, 0)) for before, after in padding]
    if fill.scalar is not None and any(map(any, growth)):
        first = next(axis for axis, amounts in enumerate(growth) if any(amounts))
        x = g(aten.constant_pad_nd.default, x, [n for pair in reversed(growth[first:]) for n in pair], fill.scalar)
    else:
        for axis, amounts in enumerate(growth):
            before, after = (fill.expand((*x.shape[:axis], n, *x.shape[axis + 1 :])) for n in amounts)
            x = g.concatenate([before, x, after], axis)
    for axis, (low, high) in enumerate(padding):
        x = x.slice(axis, max(-low, 0), x.shape[axis] - max(-high, 0))
    return x


def dilated(g: Builder, x: Value, fill: Value, factors: Sequence[int]) -> Value:
    """Put `factor - 1` fills between neighbours along each axis."""
    for axis, factor in enumerate(factors):
        if factor > 1 and (size := x.shape[axis]) > 1:
            before, after = x.shape[:axis], x.shape[axis + 1 :]
            gaps = [(0, factor - 1 if i == axis + 1 else 0) for i in range(x.rank + 1)]
            x = padded(g, x.reshape([*before, size, 1, *after]), fill, gaps).reshape([*before, size * factor, *after])
            x = x.slice(axis, 0, (size - 1) * factor + 1)
    return x


def window_padding(op: Op, rank: int) -> list[list[int]]:
    return [[0, 0]] * rank if op.get("padding") is None else op["padding"].tolist()
