"""torch.cond and torch.while_loop."""

from collections.abc import Sequence

import torch
from torch.fx import GraphModule

from pomona.backends.mlx.ir.dtypes import common_type
from pomona.backends.mlx.ir.graph import Graph
from pomona.backends.mlx.ir.values import Operand, Value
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
