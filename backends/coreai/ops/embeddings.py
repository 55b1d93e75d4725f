"""Embedding lookups. A compressed table is gathered first, so that only the rows that are read get decompressed."""

import math
from typing import Any

import torch

from pomona.backends.coreai.ir.bindings import element_type, ops
from pomona.backends.coreai.ir.graph import Graph
from pomona.backends.coreai.ir.values import Value
from pomona.backends.coreai.ops.indexing import take
from pomona.backends.coreai.table import aten, lowering

_KEEPS_VALUES = ("coreai.reshape", "coreai.cast")
_GATHERED_BITS = (4, 8)  # Core AI gathers no integers of 3 or 6 bits.


@lowering(aten.embedding.default)
def embedding(g: Graph, weight: Value, indices: Value, *training_options: object) -> Value:
    safe, operation = g.checks.index(indices, weight, 0), _decompression(weight)
    if operation is None:
        return take(g, weight, 0, safe)
    rows = g.reshape(safe, [g.product(g.sizes(safe))])
    found = _GATHERED[operation.name](g, rows, *operation.operands)
    return g.reshape(_as_value(g, found, weight.dtype), [*g.sizes(safe), weight.shape[1]])


def _decompression(weight: Value) -> Any:
    """The operation that makes the rows of `weight` from a compressed table, if there is one."""
    operation, casts = weight.raw.owner, 0
    while getattr(operation, "name", None) in _KEEPS_VALUES:  # The owner of an argument is a block, with no name.
        casts += operation.name == "coreai.cast"
        operation = operation.operands[0].owner
    if getattr(operation, "name", None) not in _GATHERED or casts > 1:
        return None
    data, table = (each.type for each in [*operation.operands][:2])
    if operation.name == "coreai.lut_to_dense":
        has_palettes_by_row = math.prod(table.shape) == table.shape[0] * table.shape[-2]
        if not has_palettes_by_row or data.element_type.width not in _GATHERED_BITS:
            return None
    return operation if data.shape[:2] == weight.shape and math.prod(data.shape[2:]) == 1 else None


def _as_value(g: Graph, tensor: Any, dtype: torch.dtype) -> Value:
    return g.wrap(ops.cast(tensor, element_type(dtype)), dtype)


def _rows_of(g: Graph, tensor: Any, rows: Value, count: int) -> Any:
    """For a `tensor` that has one row for each block of the table's `count` rows."""
    block = count // tensor.type.shape[0]
    return ops.gather_nd(tensor, g.unsqueeze(rows if block == 1 else rows // block, -1).ir)


def _dequantized(g: Graph, rows: Value, codes: Any, *parameters: Any) -> Any:
    return ops.blockwise_shift_scale(*(_rows_of(g, each, rows, codes.type.shape[0]) for each in (codes, *parameters)))


def _from_palettes(g: Graph, rows: Value, codes: Any, palettes: Any, axis: Any) -> Any:
    (count, width, *_), (groups, *_, entries, _) = codes.type.shape, palettes.type.shape
    places = _as_value(g, _rows_of(g, codes, rows, count), torch.int32)
    starts = g.unsqueeze(rows // (count // groups) * entries, -1)
    flat = g.reshape(places, [g.size(rows, 0), width]) + starts
    return ops.gather_nd(ops.reshape(palettes, [groups * entries]), g.unsqueeze(flat, -1).ir)


_GATHERED = {"coreai.blockwise_shift_scale": _dequantized, "coreai.lut_to_dense": _from_palettes}
