"""Reads a node the same way in an ATen graph and in an edge graph."""

from functools import cache
from typing import Any

import torch
from torch.fx import Node

from pomona.backends.fx.operators import DIM_ORDER_CAST, DIM_ORDER_CLONE, aten, in_aten
from pomona.backends.fx.shapes import is_last_axis, is_static, same_type
from pomona.backends.private.of_torch import OpOverload
from pomona.backends.table import Args, Kwargs, Operator


def overloads(*names: str) -> frozenset[Operator]:
    """ATen overloads by name: "mul.Tensor", or "neg" for the default one."""
    parts = (name.partition(".") for name in names)
    return frozenset(getattr(getattr(aten, packet), overload or "default") for packet, _, overload in parts)


def with_copies(*names: str) -> frozenset[Operator]:
    """The named view operators, and the `_copy` variants that stand for them in an edge graph."""
    parts = [name.partition(".") for name in names]
    return overloads(*names, *(f"{packet}_copy{dot}{overload}" for packet, dot, overload in parts))


COPYING_CASTS = overloads("_to_copy") | {DIM_ORDER_CAST}
CASTS = COPYING_CASTS | overloads("to.dtype", "to.dtype_layout", "to.device", "to.other", "type_as")
CLONES = overloads("clone", "contiguous", "lift_fresh_copy") | with_copies("alias", "detach") | {DIM_ORDER_CLONE}
PERMUTES = with_copies("permute")
TRANSPOSES = with_copies("transpose.int", "t") | overloads("swapaxes", "swapdims", "mT", "numpy_T")
SQUEEZES = with_copies("squeeze", "squeeze.dim", "squeeze.dims")
SIZED_VIEWS = with_copies("view") | overloads("_unsafe_view", "reshape")
MAY_COPY_VIEWS = overloads("reshape", "flatten.using_ints")
RESHAPES = SIZED_VIEWS | MAY_COPY_VIEWS | SQUEEZES | with_copies("unsqueeze") | overloads("unflatten.int")
SLICES = with_copies("slice.Tensor")
EXPANDS = with_copies("expand")
MATMULS = overloads("matmul", "bmm")
DROPOUTS = overloads("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
# Each of these passes its input's values through whenever it keeps the shape and the dtype.
MAYBE_IDENTITIES = CASTS | CLONES | RESHAPES | SLICES | EXPANDS | DROPOUTS
METADATA_ASSERT = aten._assert_tensor_metadata.default
INDEX_DTYPES = (torch.int32, torch.int64)
SDPA = aten.scaled_dot_product_attention.default


def op_of(node: object) -> Any:
    """The ATen operator or Python function that `node` calls, or None when it is not a call."""
    return in_aten(node.target) if isinstance(node, Node) and node.op == "call_function" else None


@cache
def _defaults(op: OpOverload) -> dict[str, object]:
    return {argument.name: argument.default_value for argument in op._schema.arguments}


def by_name(op: OpOverload, args: Args, kwargs: Kwargs) -> dict[str, Any]:
    """Every argument of a call by its name in the schema, in order, with defaults filled in."""
    defaults = _defaults(op)
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def arguments(node: Node) -> dict[str, Any]:
    op = op_of(node)
    if not isinstance(op, OpOverload):  # A Python function has no schema, so its arguments are numbered.
        return {**{str(index): value for index, value in enumerate(node.args)}, **node.kwargs}
    return by_name(op, node.args, node.kwargs)


def operand(node: Node) -> Node:
    """The first argument of an operator call."""
    return node.args[0] if node.args else next(iter(arguments(node).values()))  # type: ignore[return-value]


def val(node: object) -> Any:
    """The fake value that export recorded for `node`, or None."""
    return node.meta.get("val") if isinstance(node, Node) else None


def is_tensor(node: object) -> bool:
    return isinstance(val(node), torch.Tensor)


def readers(node: Node) -> list[Node]:
    """The users of `node`, without export's checks of its metadata."""
    return [user for user in node.users if op_of(user) is not METADATA_ASSERT]


def is_reshape(node: Node) -> bool:
    """Whether `node` keeps the elements in order and gives its recorded shape for every input."""
    op = op_of(node)
    if op not in SQUEEZES:
        return op in RESHAPES
    # Squeezing a symbolic size drops the axis only for the inputs where that size is 1.
    shape, dims = val(operand(node)).shape, arguments(node).get("dim")
    if dims is None or not shape:
        return is_static(shape)
    return is_static([shape[dim] for dim in ([dims] if isinstance(dims, int) else dims)])


def is_identity(node: Node) -> bool:
    """Whether `node` has the values, dtype and shape of its first argument. The strides may differ."""
    op = op_of(node)
    if op not in MAYBE_IDENTITIES or not same_type(val(node), val(operand(node))):
        return False
    if op in DROPOUTS:
        given = arguments(node)
        return not given["train"] or given["p"] == 0
    return op not in SQUEEZES or is_reshape(node)


def permutation(node: Node) -> list[int]:
    """The axes of a permute or transpose, with none negative."""
    rank, op, given = val(node).ndim, op_of(node), list(arguments(node).values())[1:]
    order = list(range(rank))
    if op in PERMUTES:
        return [order[axis] for axis in given[0]]
    if rank < 2 or op is aten.numpy_T.default:
        return order[::-1]
    first, second = given or (-2, -1)
    order[first], order[second] = order[second], order[first]
    return order


def is_copy(op: OpOverload) -> bool:
    """Whether a view-like operator is the `_copy` variant, which never aliases its input."""
    return op._opname.endswith("_copy")


def keeps_order(node: Node) -> bool:
    """Whether `node` holds the elements of its first argument, in the same row-major order."""
    return is_reshape(node) or is_identity(node)


def on_last_axis(node: Node) -> bool:
    """Whether the `dim` of `node` names the last axis alone."""
    return is_last_axis(arguments(node)["dim"], val(node))


def base_of(node: Node) -> Node:
    """Where the chain of first operands starts: the buffer behind a write or a view, say."""
    while node.op == "call_function" and node.args and is_tensor(node.args[0]):
        node = operand(node)
    return node
