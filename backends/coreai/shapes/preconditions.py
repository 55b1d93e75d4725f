"""Turn a model's assertions on positions into checks that the host makes before a call.

A check inside the graph has to guard every write to the state, which adds a gather and a select to each layer.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from pomona.backends.coreai.int64.bounds import REARRANGING, name_of
from pomona.backends.fx.nodes import INDEX_DTYPES, arguments, is_tensor, keeps_order, operand, val
from pomona.backends.fx.shapes import is_one, same_size
from pomona.compile_specs.coreai_manifest import HostValue, SizeCheck
from pomona.compile_specs.expressions import Expression

_AND, _OR, _NOT = ("bitwise_and", "logical_and"), ("bitwise_or", "logical_or"), ("bitwise_not", "logical_not")
_BINARY: dict[str, Callable[[Expression, Expression], Expression]] = {
    "add": lambda a, b: ["add", a, b],
    "sub": lambda a, b: ["add", a, ["mul", -1, b]],
    "minimum": lambda a, b: ["min", a, b],
    "maximum": lambda a, b: ["max", a, b],
    "eq": lambda a, b: ["eq", a, b],
    "ne": lambda a, b: ["not", ["eq", a, b]],
    "lt": lambda a, b: ["lt", a, b],
    "gt": lambda a, b: ["lt", b, a],
    "le": lambda a, b: ["not", ["lt", b, a]],
    "ge": lambda a, b: ["not", ["lt", a, b]],
}
_MOST_TERMS = 64  # An expression repeats what the graph shares, so it could grow exponentially.


def failure_message(assertion: str) -> str:
    return f"An assertion of the model failed: {assertion}"


@dataclass
class Preconditions:
    checks: dict[Node, SizeCheck] = field(default_factory=dict)  # By the assertion that each replaces.
    values: dict[str, HostValue] = field(default_factory=dict)  # What they read, by its symbol.

    def asserts_consecutive(self, source: int | str | None) -> bool:
        return any(each.source == source and each.kind == "is_consecutive" for each in self.values.values())


def find_preconditions(graph: Graph, sources: Mapping[Node, int | str]) -> Preconditions:
    """`sources` has the place of each input, and the name of each state."""
    found = Preconditions()
    for node in graph.nodes:
        if name_of(node) == "_assert_async":
            translator = _Translator(sources)
            try:
                holds = translator.every(operand(node), True)
            except _NeedsDeviceError:
                continue
            found.checks[node] = SizeCheck(holds, failure_message(node.args[1]))
            found.values |= translator.values
    return found


class _NeedsDeviceError(Exception):
    """The host cannot compute this from a few integers."""


class _Translator:
    """From integer and boolean tensors to expressions. A boolean is 0 or 1."""

    def __init__(self, sources: Mapping[Node, int | str]) -> None:
        self.values: dict[str, HostValue] = {}
        self._sources, self._terms = sources, 0

    def every(self, node: Node, truth: bool) -> Expression:
        """Whether all elements of `node` have this truth value."""
        name, given = self._read(node)
        if val(node).dtype == torch.bool and all(val(x).dtype == torch.bool for x in _tensor_operands(node)):
            if name in REARRANGING or name == ("all" if truth else "any"):
                return self.every(operand(node), truth)
            if name in _NOT:
                return self.every(operand(node), not truth)
            if name in (_AND if truth else _OR) and is_tensor(given["other"]):
                return ["min", self.every(given["self"], truth), self.every(given["other"], truth)]
        if is_one(val(node).numel()):
            is_zero: Expression = ["eq", self._element(node), 0]
            return ["not", is_zero] if truth else is_zero
        if name == ("eq" if truth else "ne"):
            return self._counts_up(given["self"], given["other"])
        raise _NeedsDeviceError

    def _counts_up(self, positions: object, ramp: object) -> Expression:
        """For `positions == arange(n) + start`, in any order."""
        positions, ramp = sorted((_uncast(positions), _uncast(ramp)), key=lambda each: each not in self._sources)
        if name_of(ramp) != "add" or arguments(ramp)["alpha"] != 1:
            raise _NeedsDeviceError
        steps, start = sorted(ramp.args[:2], key=lambda each: not _is_arange(each))
        is_whole = _is_arange(steps) and same_size(val(steps).numel(), val(positions).numel())
        if not is_whole or any(val(each).ndim != 1 for each in (positions, ramp)):
            raise _NeedsDeviceError
        starts_there = ["eq", self._value(positions, "first"), self._element(start)]
        return ["min", self._value(positions, "is_consecutive"), starts_there]

    def _element(self, node: object) -> Expression:
        """The one element of `node`."""
        if isinstance(node, int):
            return int(node)
        if not isinstance(node, Node) or not is_tensor(node) or not is_one(val(node).numel()):
            raise _NeedsDeviceError
        name, given = self._read(node)
        is_bool = val(node).dtype == torch.bool
        if node.op == "placeholder":
            return self._value(node, "first")
        if name in REARRANGING or (name == "_to_copy" and not is_bool):
            return self._element(operand(node))
        if name in ("slice", "select"):
            return self._end_of(_uncast(given["self"]), given["start" if name == "slice" else "index"] or 0)
        if name in _NOT and is_bool:
            return ["not", self._element(operand(node))]
        operands = [given.get("self"), given.get("other")]
        if name in (*_AND, *_OR) and all(is_tensor(each) and val(each).dtype == torch.bool for each in operands):
            return ["min" if name in _AND else "max", *map(self._element, operands)]
        if name in _BINARY and given.get("alpha", 1) == 1 and not (is_bool and name in ("add", "sub")):
            return _BINARY[name](*map(self._element, operands))
        raise _NeedsDeviceError

    def _end_of(self, vector: Node, place: object) -> Expression:
        place = val(place) if isinstance(place, Node) else place
        if val(vector).ndim == 1 and statically_known_true(place == 0):
            return self._value(vector, "first")
        if val(vector).ndim == 1 and any(statically_known_true(place == end) for end in (-1, val(vector).shape[0] - 1)):
            return self._value(vector, "last")
        raise _NeedsDeviceError

    def _value(self, node: Node, kind: str) -> str:
        if node not in self._sources or val(node).dtype not in INDEX_DTYPES:
            raise _NeedsDeviceError
        source = self._sources[node]
        name = f"{kind}({source})"
        self.values[name] = HostValue(name, source, kind)
        return name

    def _read(self, node: Node) -> tuple[str, dict[str, Node]]:
        self._terms += 1
        if self._terms > _MOST_TERMS or val(node).dtype not in (torch.bool, *INDEX_DTYPES):
            raise _NeedsDeviceError
        name = name_of(node)
        return name, arguments(node) if name else {}


def _tensor_operands(node: Node) -> list[Node]:
    return [each for each in node.all_input_nodes if is_tensor(each)]


def _uncast(node: object) -> Node:
    """The tensor that `node` holds the elements of, in the same shape and perhaps in another integer type."""
    if not isinstance(node, Node) or not is_tensor(node) or val(node).dtype not in INDEX_DTYPES:
        raise _NeedsDeviceError
    is_copy = name_of(node) and (name_of(node) == "_to_copy" or keeps_order(node))
    return _uncast(operand(node)) if is_copy and val(operand(node)).ndim == val(node).ndim == 1 else node


def _is_arange(node: object) -> bool:
    """For `arange(n)`."""
    if not isinstance(node, Node) or name_of(steps := _uncast(node)) != "arange":
        return False
    given = arguments(steps)
    return given.get("start", 0) == 0 and given.get("step", 1) == 1
