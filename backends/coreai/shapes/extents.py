"""Find the masks that hide all of a KV cache beyond the largest position in an input.

Core AI derives shapes from shapes, so the engine passes that length as the size of one more argument.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from pomona.backends.coreai.int64.bounds import SELECTING, name_of, named_arguments
from pomona.backends.fx.programs import constants, tensor_named, user_inputs
from pomona.compile_specs.coreai_manifest import Extent

_VIEWS = {"view", "unsqueeze", "squeeze", "expand", "clone", "alias"}
_WRITES = {"index_copy", "index_put", "scatter", "slice_scatter", "select_scatter", "copy"}
# For `slots OP positions`: which operand is the slots, and how far past a position the shown ones reach.
_COMPARISONS = {"le": (0, 1), "lt": (0, 0), "ge": (1, 1), "gt": (1, 0)}

Reach = tuple[Node, int]  # An input, and a number to add to its largest element.


def find_extents(program: ExportedProgram, state: Collection[Node]) -> dict[Node, Extent]:
    """For each mask of an attention over state, where all that it shows ends."""
    finder, found = _Finder(program, state), {}
    for node in program.graph.nodes:
        if name_of(node) == "scaled_dot_product_attention" and (mask := named_arguments(node)["attn_mask"]):
            keys = node.args[1]
            length = keys.meta["val"].shape[-2]
            cache = _origin(keys)
            fits = cache in state and isinstance(length, int) and 1 < length <= cache.meta["val"].numel()
            if fits and mask not in found and _width(mask) == length and (reach := finder.shown(mask)):
                found[mask] = Extent(finder.inputs.index(reach[0]), reach[1], length)
    return found


class _Finder:
    """What it finds holds for an input that has no negative element."""

    def __init__(self, program: ExportedProgram, state: Collection[Node]) -> None:
        self._program, self.inputs = program, user_inputs(program)
        self._constants = {node: name for node, name in constants(program).items() if node not in state}

    def shown(self, mask: Node) -> Reach | None:
        """The bool `mask` is false from there on, along its last axis."""
        mask = _behind_views(mask)
        name, operands = name_of(mask), mask.args
        if mask.meta["val"].dtype != torch.bool:
            return None
        if name in ("bitwise_and", "logical_and"):
            return next(filter(None, (self.shown(x) for x in mask.all_input_nodes if _width(x) == _width(mask))), None)
        if name in _COMPARISONS:
            place, beyond = _COMPARISONS[name]
            if _width(slots := operands[place]) == _width(mask) and _counts_from_0(slots):
                return _further(self._largest(operands[1 - place]), beyond)
        return self._shown_by_table(mask) if name == "index" else None

    def _shown_by_table(self, mask: Any) -> Reach | None:
        """For the rows of a constant mask that the positions pick, as in `causal[None, None, positions]`."""
        source, (*skipped, rows) = _behind_views(mask.args[0]), mask.args[1]
        shape = mask.args[0].meta["val"].shape
        if source not in self._constants or any(skipped) or len(skipped) != len(shape) - 2:
            return None
        table = tensor_named(self._program, self._constants[source])
        if table.shape[-2:] != shape[-2:] or table.shape.numel() != shape[-2:].numel() or table.triu(1).any():
            return None
        return _further(self._largest(rows), 1)

    def _largest(self, node: Any) -> Reach | None:
        """No element of `node` is larger."""
        if not isinstance(node, Node) or getattr(node.meta["val"], "dtype", None) not in (torch.int32, torch.int64):
            return None
        if node in self.inputs:
            return node, 0
        return self._largest(node.args[0]) if name_of(node) in _VIEWS | {"select", "slice"} else None


def _further(reach: Reach | None, distance: int) -> Reach | None:
    return reach and (reach[0], reach[1] + distance)


def _width(node: Any) -> int | None:
    """The size of a tensor's last axis, if that is static."""
    shape = getattr(node.meta["val"], "shape", ()) if isinstance(node, Node) else ()
    return shape[-1] if shape and isinstance(shape[-1], int) else None


def _behind_views(node: Any) -> Node:
    """The tensor that has the same rows."""
    while name_of(node) in _VIEWS and _width(node.args[0]) == _width(node):
        node = node.args[0]
    return node


def _counts_from_0(node: Any) -> bool:
    node = _behind_views(node)
    if name_of(node) != "arange" or node.meta["val"].dtype not in (torch.int32, torch.int64):
        return False
    given = named_arguments(node)
    return (given.get("start", 0), given.get("step", 1)) == (0, 1)


def _origin(node: Any) -> Node:
    """The tensor that `node` is a view or a new value of."""
    while name_of(node) in SELECTING | _WRITES | {"_to_copy"}:
        node = node.args[0]
    return node
