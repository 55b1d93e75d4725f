"""Bound the elements of a node's result, given the bounds of its operands."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from pomona.backends.coreai.int64.intervals import ANY, Interval, hull, symmetric
from pomona.backends.fx.nodes import arguments
from pomona.backends.fx.operators import functional
from pomona.backends.fx.sizes import SYMBOLIC, to_expression, to_sympy
from pomona.backends.private.of_torch import OpOverload
from pomona.backends.table import Unsupported
from pomona.compile_specs.expressions import Expression

# By name, without the overload. These return all elements of their first operand, and no others.
REARRANGING = {
    *("alias", "clone", "contiguous", "detach", "lift_fresh", "lift_fresh_copy", "view", "_unsafe_view", "reshape"),
    *("permute", "transpose", "t", "squeeze", "unsqueeze", "expand", "flip", "repeat", "pixel_shuffle"),
}
# These return some elements of their first operand.
SELECTING = REARRANGING | {
    *("slice", "select", "split", "split_with_sizes", "unbind", "diagonal", "as_strided", "unfold", "masked_select"),
    *("index", "index_select", "gather", "embedding", "amax", "amin", "max", "min", "sort", "topk", "cummax", "cummin"),
    *(f"{mode}_pad{rank}d" for mode in ("reflection", "replication") for rank in (1, 2, 3)),
}
WITH_PLACES = {"max", "min", "sort", "topk", "cummax", "cummin"}  # Their second result is where the elements were.
# These return elements of the operands that are named.
MIXING = {
    "cat": ["tensors"],
    "where": ["self", "other"],
    "copy": ["src"],
    "constant_pad_nd": ["self", "value"],
    "slice_scatter": ["self", "src"],
    "select_scatter": ["self", "src"],
    "index_copy": ["self", "source"],
    "masked_scatter": ["self", "source"],
    "full": ["fill_value"],
    "full_like": ["fill_value"],
    "scalar_tensor": ["s"],
}


def name_of(node: Node) -> str:
    op = functional(node.target)
    return op._opname if isinstance(op, OpOverload) and op.namespace in ("aten", "pomona") else ""


def sources_read(node: Node) -> list[Node]:
    """The operands whose elements matter, and not only their shapes."""
    shape_only = name_of(node) in ("copy", "full_like", "sym_size", "sym_numel") and node.args[0] not in node.args[1:]
    return [source for source in node.all_input_nodes if not (shape_only and source is node.args[0])]


def of_tensor(tensor: torch.Tensor) -> Interval:
    return Interval.around([tensor.min().item(), tensor.max().item()]) if tensor.numel() else Interval(0, 0)


def of_scalar(value: Any, items: Mapping[str, Interval]) -> Interval:
    """`items` bounds the symbols that stand for a tensor's element. Export has bounded those of sizes."""
    expression = to_sympy(value)
    if isinstance(expression, int | float):
        return Interval.around([expression])
    ranges = value.node.shape_env.var_to_range
    symbols = {str(s): Interval(float(ranges[s].lower), float(ranges[s].upper)) for s in expression.free_symbols}
    # Export reasons as if a size were at least 2, but a call may bring 0 or 1.
    symbols = {name: items.get(name) or Interval(min(span.low, 0), span.high) for name, span in symbols.items()}
    try:
        return _of_expression(to_expression(value), symbols)
    except Unsupported:
        return ANY


def _of_expression(expression: Expression, symbols: Mapping[str, Interval]) -> Interval:
    if not isinstance(expression, list):
        return symbols[expression] if isinstance(expression, str) else Interval(expression, expression)
    operands = [_of_expression(operand, symbols) for operand in expression[1:]]
    if expression[0] == "div" and operands[1].low == 0:  # A size that divides is at least 1, or eager raises.
        whole = isinstance(expression[2], str) or (isinstance(expression[2], list) and expression[2][0] == "float")
        operands[1] = Interval(int(whole), operands[1].high)
    return _ON_SCALARS[expression[0]](*operands)


def _quotient(a: Interval, b: Interval) -> Interval:
    """Of integers, where a divisor of 0 is an error."""
    if b.low >= 0:
        return a.over(Interval(max(b.low, 1), max(b.high, 1))).whole()
    return symmetric(a.magnitude)


def _power(a: Interval, b: Interval) -> Interval:
    if b.low < 0 or b.high > 64 or a.magnitude > 2**15:
        return ANY
    top = max(a.magnitude, 1) ** b.high
    return Interval(0 if a.low >= 0 else -top, top)


def _bitwise(*operands: Interval) -> Interval:
    reach = hull(*operands)
    top = 2 ** int(min(reach.magnitude, 2**64)).bit_length()
    return Interval(0 if reach.low >= 0 else -top, top - 1)


def _masked(a: Interval, b: Interval) -> Interval:
    tops = [each.high for each in (a, b) if each.low >= 0]
    return Interval(0, min(tops)) if tops else _bitwise(a, b)


_ON_SCALARS: dict[str, Callable[..., Interval]] = {
    **dict.fromkeys(["floor", "ceil", "trunc", "round"], Interval.whole),
    **dict.fromkeys(["eq", "lt", "not"], lambda *_: Interval(0, 1)),
    **{"add": Interval.plus, "mul": Interval.times, "div": Interval.over, "floordiv": _quotient},
    **{"mod": lambda _, b: hull(b, Interval(0, 0)), "pow": _power, "min": Interval.minimum, "max": Interval.maximum},
    "float": lambda a: a,
}
# These take the bounds of the leading arguments, as many as the function has.
_ON_TENSORS: dict[str, tuple[int, Callable[..., Interval]]] = {
    **dict.fromkeys(["floor", "ceil", "trunc", "round"], (1, Interval.whole)),
    **dict.fromkeys(["sign", "sin", "cos", "tanh", "erf"], (0, lambda: symmetric(1))),
    **dict.fromkeys(["sigmoid", "_softmax"], (0, lambda: Interval(0, 1))),
    **dict.fromkeys(["empty", "empty_strided", "empty_permuted"], (0, lambda: Interval(0, 0))),
    **dict.fromkeys(["bitwise_or", "bitwise_xor"], (2, _bitwise)),
    **dict.fromkeys(["bitwise_left_shift", "__lshift__"], (2, lambda a, b: a.times(_power(Interval(2, 2), b)))),
    **dict.fromkeys(["bitwise_right_shift", "__rshift__"], (1, lambda a: hull(a, Interval(0, 0)))),
    "_to_copy": (1, lambda a: a),
    "_local_scalar_dense": (1, lambda a: a),
    "neg": (1, Interval.negated),
    "abs": (1, lambda a: Interval(0, a.magnitude)),
    "relu": (1, lambda a: a.maximum(Interval(0, 0))),
    "bitwise_not": (1, lambda a: a.negated().plus(Interval(-1, -1))),
    "bitwise_and": (2, _masked),
    "mul": (2, Interval.times),
    "pow": (2, _power),
    "minimum": (2, Interval.minimum),
    "maximum": (2, Interval.maximum),
    "fmod": (2, lambda a, b: hull(a, Interval(0, 0)).meet(symmetric(b.magnitude))),
}


def of_node(node: Node, known: Mapping[Node, Any], items: Mapping[str, Interval]) -> Any:
    """An Interval, or a list of them for a node with several results."""
    fake = node.meta.get("val")
    if node.target is operator.getitem:
        parts = known.get(node.args[0])  # type: ignore[arg-type]
        return parts[node.args[1]] if isinstance(parts, list) else of_type(fake)  # type: ignore[index]
    if isinstance(fake, (*SYMBOLIC, int, float)) and name_of(node) != "_local_scalar_dense":
        return of_scalar(fake, items)
    if not name_of(node) or fake is None:
        return of_type(fake)
    found = _Operands(node, known, items).result()
    if not isinstance(fake, list | tuple):
        return _as_stored(found, fake)
    if name_of(node) in WITH_PLACES:
        return [_as_stored(found, fake[0]), _Operands(node, known, items).positions()]
    return [_as_stored(found, each) for each in fake]


def of_type(fake: object) -> Any:
    if isinstance(fake, list | tuple):
        return [of_type(each) for each in fake]
    return Interval.of_dtype(fake.dtype) if isinstance(fake, torch.Tensor) else ANY


def _as_stored(found: Interval, fake: object) -> Interval:
    """Allow for the rounding of a float, and for an integer that wraps around."""
    if not isinstance(fake, torch.Tensor):
        return found
    if fake.dtype.is_floating_point:
        slack = 4 * torch.finfo(fake.dtype).eps
        wider = Interval(found.low - abs(found.low) * slack, found.high + abs(found.high) * slack)
        return wider if wider.magnitude <= torch.finfo(fake.dtype).max else ANY
    whole = Interval.of_dtype(fake.dtype)
    return found.whole() if found.within(whole) and fake.dtype != torch.bool else whole


class _Operands:
    def __init__(self, node: Node, known: Mapping[Node, Any], items: Mapping[str, Interval]) -> None:
        self.node, self.known, self.items = node, known, items
        self.given = arguments(node)
        self.values = list(self.given.values())

    def of(self, argument: object) -> Interval:
        parts = [self.known[x] if isinstance(x, Node) else Interval.around([x]) for x in tree_leaves(argument)]
        return hull(*parts)

    def count(self, source: Node, dims: Any = None) -> float:
        """The most elements that lie along `dims` of `source`, or in all of it."""
        shape = list(source.meta["val"].shape)
        dims = [dims] if isinstance(dims, int) else dims
        return math.prod(of_scalar(size, {}).high for size in ([shape[d] for d in dims] if dims and shape else shape))

    def positions(self) -> Interval:
        return Interval(0, max(self.count(self.values[0], self.given.get("dim")) - 1, 0))

    def result(self) -> Interval:
        name, given, values = name_of(self.node), self.given, self.values
        fake = self.node.meta["val"]
        integral = isinstance(fake, torch.Tensor) and not fake.dtype.is_floating_point
        if name in SELECTING and "other" not in given:
            return self.of(values[0])
        if name in MIXING:
            return self.of([given[key] for key in MIXING[name]])
        if name in _ON_TENSORS and "decimals" not in given:
            count, function = _ON_TENSORS[name]
            return function(*map(self.of, values[:count]))
        if name in ("add", "sub"):
            term = self.of(values[1]).times(self.of(given["alpha"]))
            return self.of(values[0]).plus(term if name == "add" else term.negated())
        if name in ("div", "floor_divide"):
            a, b = map(self.of, values[:2])
            exact = name == "div" and given.get("rounding_mode") is None
            return _quotient(a, b) if integral else a.over(b) if exact else a.over(b).whole()
        if name == "remainder":
            low, high = self.of(values[1])
            return hull(Interval(low + 1, high - 1) if integral else Interval(low, high), Interval(0, 0))
        if name in ("clamp", "hardtanh"):
            x, low, high = values[:3]
            floored = self.of(x) if low is None else self.of(x).maximum(self.of(low))
            return floored if high is None else floored.minimum(self.of(high))
        if name in ("sum", "cumsum"):
            return self.of(values[0]).times(Interval(0, self.count(values[0], given.get("dim"))))
        if name in ("prod", "cumprod") and self.of(values[0]).magnitude <= 1:
            return symmetric(1)
        if name in ("argmax", "argmin", "nonzero"):
            return self.positions()
        if name == "arange":
            start, end = self.of(given.get("start") or 0), self.of(given["end"])
            rises = integral and isinstance(step := given.get("step", 1), int) and step > 0
            return hull(start, end.plus(Interval(-1, -1)) if rises else end)
        if name in ("index_put", "scatter", "scatter_add", "scatter_reduce", "index_add"):
            return self._scattered(name)
        return ANY

    def _scattered(self, name: str) -> Interval:
        given = self.given
        updates = next(given[key] for key in ("values", "src", "source", "value") if key in given)
        base, new = self.of(self.values[0]), self.of(updates).times(self.of(given.get("alpha", 1)))
        how = "sum" if given.get("accumulate") or name.endswith("_add") else given.get("reduce")
        if how in (None, "amax", "amin"):
            return hull(base, new)
        if how not in ("sum", "add"):
            return ANY
        places = [index for index in given.get("indices") or [given["index"]] if index is not None]
        return hull(base, Interval(0, 0)).plus(new.times(Interval(0, math.prod(map(self.count, places)))))
