"""Gather, scatter and dynamic slices, all as reads and writes of numbered rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from pomona.frontends.hlo.builder import Builder
from pomona.frontends.hlo.ops.reductions import SUM, Reducer, familiar_reducers
from pomona.frontends.hlo.program import CARRIERS, Block, Op, Refusal
from pomona.frontends.hlo.translator import Translator, lowering
from pomona.frontends.hlo.values import Shape, Value, aten, others

MAX_SEQUENTIAL_UPDATES = 1024


@dataclass(frozen=True)
class Windows:
    """A batch of windows into an operand, which is seen as a table: a row is the axes that windows cover in full.

    The windows' contents have the batch's axes and then one for each of the operand's.
    """

    operand: Shape
    batch: Shape
    sizes: Shape
    indexed: list[int]  # the operand's axes that number the rows
    rows: Value  # the row of each element, with every start clamped so that its window fits
    fits: Value  # whether that window fitted as it was

    @staticmethod
    def at(g: Builder, operand: Shape, sizes: Sequence[int], starts: dict[int, Value], batch: Shape = ()) -> "Windows":
        indexed = [axis for axis in range(len(operand)) if sizes[axis] != operand[axis]]
        if math.prod(operand[axis] for axis in indexed) >= 2**31 - 1:
            raise Refusal("it indexes more rows than int32 can number")
        shape = (*batch, *(sizes[axis] for axis in indexed))
        rows, fits = g.scalar(0, torch.int32).expand(shape), g.scalar(True, torch.bool).expand(shape)
        for axis in range(len(operand)):
            start = starts.get(axis, g.scalar(0, torch.int32).expand(batch)).place(range(len(batch)), shape)
            clamped = g.minimum(g.maximum(start, 0), operand[axis] - sizes[axis])
            fits &= clamped.equals(start)
            if axis in indexed:
                rows = rows * operand[axis] + clamped.to(torch.int32) + g.iota(shape, len(batch) + indexed.index(axis))
        return Windows(operand, batch, tuple(sizes), indexed, rows, fits)

    @property
    def order(self) -> list[int]:
        return self.indexed + others(len(self.operand), self.indexed)

    def table(self, x: Value) -> Value:
        return x.merge(self.indexed, *([axis] for axis in self.order[len(self.indexed) :]))

    def untable(self, table: Value) -> Value:
        return table.reshape([self.operand[axis] for axis in self.order]).place(self.order, self.operand)

    def as_rows(self, contents: Value) -> Value:
        axes = self._content_axes()
        return contents.merge(axes[: self.rows.rank], *([axis] for axis in axes[self.rows.rank :]))

    def read(self, g: Builder, x: Value) -> Value:
        shape, axes = self.batch + self.sizes, self._content_axes()
        if not self.indexed:
            return x.expand(shape)
        rows = g(aten.index_select.default, self.table(x), 0, self.rows.reshape([self.rows.size]))
        return rows.reshape([shape[axis] for axis in axes]).place(axes, shape)

    def _content_axes(self) -> list[int]:
        return [*range(len(self.batch)), *(len(self.batch) + axis for axis in self.order)]


def _index(g: Builder, op: Op, operand: int, x: Value) -> Value:
    """An index as int32, or as int64 if it came so."""
    dtype = op.operand(operand).dtype
    if dtype == torch.uint16:
        return x.to(torch.int32) & 0xFFFF
    if dtype in CARRIERS:  # past the signed range is past the end
        return g.where(x < 0, torch.iinfo(x.dtype).max, x)
    return x.to(torch.promote_types(x.dtype, torch.int32))


def _starts(
    g: Builder, indices: Value, vector_axis: int, targets: Sequence[int], batching: tuple[Sequence[int], Sequence[int]]
) -> tuple[dict[int, Value], Shape]:
    """The start along each indexed axis of the operand, and the shape of the batch."""
    if vector_axis == indices.rank:
        indices = indices.pick([*range(indices.rank), None])
    kept = others(indices.rank, [vector_axis])
    batch = tuple(indices.shape[axis] for axis in kept)
    starts = {axis: indices.slice(vector_axis, i, i + 1).pick(kept) for i, axis in enumerate(targets)}
    return starts | {axis: g.iota(batch, kept.index(own)) for axis, own in zip(*batching, strict=True)}, batch


@lowering("dynamic_slice")
def dynamic_slice(g: Builder, op: Op, x: Value, *starts: Value) -> Value:
    unknown, sizes = {}, op["slice_sizes"]
    for axis, start in enumerate(_index(g, op, 1, start) for start in starts):
        if start.scalar is None:
            unknown[axis] = start
        else:
            first = min(max(int(start.scalar), 0), x.shape[axis] - sizes[axis])
            x = x.slice(axis, first, first + sizes[axis])
    return Windows.at(g, x.shape, sizes, unknown).read(g, x)


@lowering("dynamic_update_slice")
def dynamic_update_slice(g: Builder, op: Op, x: Value, update: Value, *starts: Value) -> Value:
    if update.shape == x.shape or not update.size:
        return update if update.size else x
    windows = Windows.at(g, x.shape, update.shape, {axis: _index(g, op, 2, s) for axis, s in enumerate(starts)})
    rows = windows.rows.reshape([windows.rows.size])
    return windows.untable(g(aten.index_put.default, windows.table(x), [rows], windows.as_rows(update)))


@lowering("gather")
def gather(g: Builder, op: Op, x: Value, indices: Value) -> Value:
    numbers = op["dimension_numbers"]
    if not x.size or 0 in op["slice_sizes"]:
        raise Refusal("it reads from an empty slice")
    batching = numbers["operand_batching_dims"], numbers["start_indices_batching_dims"]
    indices = _index(g, op, 1, indices)
    starts, batch = _starts(g, indices, numbers["index_vector_dim"], numbers["start_index_map"], batching)
    contents = Windows.at(g, x.shape, op["slice_sizes"], starts, batch).read(g, x)
    offsets, shown = numbers["offset_dims"], others(x.rank, numbers["collapsed_slice_dims"], batching[0])
    contents = contents.pick([*range(len(batch)), *(len(batch) + axis for axis in shown)])
    return contents.place([*others(contents.rank, offsets), *offsets], op.result.shape)


@lowering("scatter")
def scatter(g: Translator, op: Op, *operands: Value) -> list[Value]:
    count, numbers = len(op.results), op["scatter_dimension_numbers"]
    inputs, indices, updates = operands[:count], _index(g, op, count, operands[count]), operands[count + 1 :]
    if not updates[0].size:
        return list(inputs)
    batching = numbers["input_batching_dims"], numbers["scatter_indices_batching_dims"]
    starts, batch = _starts(
        g, indices, numbers["index_vector_dim"], numbers["scattered_dims_to_operand_dims"], batching
    )
    shape, window_axes = inputs[0].shape, numbers["update_window_dims"]
    behind = dict(zip(others(len(shape), numbers["inserted_window_dims"], batching[0]), window_axes, strict=True))
    contents = [x.pick([*others(x.rank, window_axes), *map(behind.get, range(len(shape)))]) for x in updates]
    windows = Windows.at(g, shape, contents[0].shape[len(batch) :], starts, batch)

    # A window that does not fit is dropped: its updates go to a spare row.
    tables = [windows.table(x) for x in inputs]
    height = tables[0].shape[0]
    rows = g.where(windows.fits, windows.rows, height).reshape([windows.rows.size])
    if windows.fits.scalar is not True:
        tables = [g.concatenate([x, g.scalar(0, x.dtype).expand((1, *x.shape[1:]))], 0) for x in tables]
    steps = 1 if op.get("unique_indices") else math.prod(batch)
    tables = _write(g, op.regions[0], tables, rows, [windows.as_rows(x) for x in contents], steps)
    return [windows.untable(table.slice(0, 0, height)) for table in tables]


def _write(
    g: Translator, block: Block, tables: list[Value], rows: Value, updates: list[Value], steps: int
) -> list[Value]:
    """Combine updates into rows. Cut into `steps` equal parts, no part names a row twice."""
    arguments = g.probe(block)
    results = g.apply(block, *arguments)
    if results == arguments[len(tables) :]:
        return [g(aten.index_put.default, x, [rows], y) for x, y in zip(tables, updates, strict=True)]
    if len(tables) == 1 and results[0].made_by(aten.sub.Tensor) == tuple(arguments):
        return [_accumulate(g, SUM, tables[0], rows, -updates[0])]
    if reducers := familiar_reducers(g, block):
        return [_accumulate(g, r, x, rows, y) for r, x, y in zip(reducers, tables, updates, strict=True)]
    if steps > MAX_SEQUENTIAL_UPDATES:
        raise Refusal(
            f"its {steps} updates may collide and have an unusual combiner, and at most {MAX_SEQUENTIAL_UPDATES} "
            "are applied in turn; if the indices are unique, say so with unique_indices"
        )
    length = rows.size // steps
    for start in range(0, rows.size, length):
        some, *new = (x.slice(0, start, start + length) for x in (rows, *updates))
        combined = g.apply(block, *(g(aten.index_select.default, x, 0, some) for x in tables), *new)
        tables = [g(aten.index_put.default, x, [some], y) for x, y in zip(tables, combined, strict=True)]
    return tables


def _accumulate(g: Builder, reducer: Reducer, table: Value, rows: Value, updates: Value) -> Value:
    if reducer is SUM:
        return g(aten.index_put.default, table, [rows], updates, True)
    dtype = torch.int32 if table.dtype == torch.bool else table.dtype
    index = rows.to(torch.int64).place([0], updates.shape)
    return g(aten.scatter_reduce.two, table.to(dtype), 0, index, updates.to(dtype), reducer.name).to(table.dtype)
