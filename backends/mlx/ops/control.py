"""Branches and loops."""

from collections.abc import Callable, Sequence

import torch
from torch.fx import GraphModule

from pomona.backends.fx.fused_ops import SURVIVORS
from pomona.backends.mlx.ir.dtypes import common_type
from pomona.backends.mlx.ir.graph import Graph
from pomona.backends.mlx.ir.values import Operand, Size, Value
from pomona.backends.mlx.table import lowering
from pomona.backends.mlx.translate import translate


def _arrays(g: Graph, values: Sequence[Operand]) -> list[Value]:
    """A body passes only arrays, so a number goes as one of rank 0."""
    return [g.cast(value, common_type(value)) for value in values]


def _like(g: Graph, arrays: Sequence[Value], originals: Sequence[Operand]) -> list[Operand]:
    return [x if isinstance(original, Value) else g.item(x) for x, original in zip(arrays, originals, strict=True)]


@lowering(torch.ops.higher_order.cond)
def cond(
    g: Graph, test: Operand, then: GraphModule, otherwise: GraphModule, operands: Sequence[Operand]
) -> list[Operand]:
    yielded: list[Operand] = []

    def branch(module: GraphModule) -> list[Value]:
        yielded[:] = translate(g, module, operands)
        return _arrays(g, yielded)

    results = g.cond(g.item(test) if isinstance(test, Value) else test, lambda: branch(then), lambda: branch(otherwise))
    return _like(g, results, yielded)


@lowering(torch.ops.higher_order.while_loop)
def while_loop(
    g: Graph, test: GraphModule, body: GraphModule, initial: Sequence[Operand], more: Sequence[Operand]
) -> list[Operand]:
    first = _arrays(g, initial)
    carried = [g.value(x.dtype, x.shape) for x in first]
    bodies = [
        g.body(lambda module=module: _arrays(g, translate(g, module, [*_like(g, carried, initial), *more])))  # type: ignore[misc]
        for module in (test, body)
    ]
    g.statement("loop", first, *bodies).results.extend(carried)
    return _like(g, carried, initial)


@lowering(SURVIVORS)
def survivors(g: Graph, hides: Value) -> Value:
    shape = hides.shape[:1]
    first = [g.full(shape, fill, torch.bool) for fill in (1, 0)]
    kept, before = g.value(torch.bool, shape), g.value(torch.bool, shape)
    test = g.body(lambda: [g.reduce("any", kept.ne(before), [0])])
    body = g.body(lambda: [~g.reduce("any", hides & g.reshape(kept, (*shape, 1)), [0], keep=False), kept])
    g.statement("loop", first, test, body).results.extend([kept, before])
    return kept


def trip_count(g: Graph, x: Value) -> Size:
    g.require(x.shape[0] > 0, "A scan needs at least one row.")
    return x.shape[0]


def scanned(
    g: Graph, step: Callable[..., list[Value]], initial: Sequence[Value], inputs: Sequence[Value]
) -> list[Value]:
    """`step` goes from the carried values and a row of each input to the next carried values and a row of results."""
    count, index, carried = trip_count(g, inputs[0]), g.symbol(), [g.value(x.dtype, x.shape) for x in initial]

    def iterate() -> list[Value]:
        results = step(*carried, *(g.reshape(g.slice(x, 0, index, index + 1), x.shape[1:]) for x in inputs))
        return results[: len(carried)] + [g.reshape(y, (1, *y.shape)) for y in results[len(carried) :]]

    built = g.body(iterate)
    results = carried + [g.value(y.dtype, (count, *y.shape[1:])) for y in built.yields[len(carried) :]]
    g.statement("scan", str(index), count, list(initial), built).results.extend(results)
    return results


@lowering(torch.ops.higher_order.scan)
def scan(
    g: Graph, body: GraphModule, initial: Sequence[Value], inputs: Sequence[Value], more: Sequence[Operand]
) -> list[Value]:
    return scanned(g, lambda *values: translate(g, body, [*values, *more]), initial, inputs)
