"""Call coreai-torch's own lowering of an operator."""

from typing import Any

import torch
from torch.fx import Graph as FxGraph
from torch.fx.node import Argument, map_aggregate

from pomona.backends.coreai.ir.bindings import ATEN_RESOLVERS, CUSTOM_RESOLVERS, ir, narrowed
from pomona.backends.coreai.ir.graph import Graph
from pomona.backends.coreai.ir.values import Value
from pomona.backends.coreai.table import lowering
from pomona.backends.private.of_torch import OpOverload
from pomona.backends.table import Condition, Operator


def resolve(g: Graph, op: OpOverload, *args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Value:
    """The first result of coreai-torch's resolver for `op`. It has `dtype`, or else that of the first argument."""
    scratch, values = FxGraph(), dict[str, Any]()

    def as_node(argument: Argument) -> Argument:
        if not isinstance(argument, Value):
            return argument
        node = scratch.placeholder(f"operand_{len(values)}")
        node.meta["val"] = torch.empty([size or 2 for size in argument.shape], dtype=argument.dtype, device="meta")
        values[node.name] = argument.ir
        return node

    dtype = narrowed(dtype or args[0].dtype)
    node = scratch.call_function(op, *map_aggregate((args, kwargs), as_node))
    node.meta["val"] = torch.empty((), dtype=dtype, device="meta")  # The resolvers that we use read only its dtype.
    resolver = ATEN_RESOLVERS[op.__name__] if op.namespace == "aten" else CUSTOM_RESOLVERS[op._opname]
    result: Any = resolver(values, node, ir.Location.current)
    return Value(g, result if isinstance(result, ir.Value) else result[0], dtype)


def use_resolvers(*operators: Operator, when: Condition | None = None) -> None:
    """Declare that coreai-torch's lowering of `operators` is exact, once the first argument has the result's dtype."""
    for op in operators:
        lowering(op, when=when)(lambda g, x, *args, op=op, **kwargs: resolve(g, op, x.to(g.dtype), *args, **kwargs))
