"""The builder that lowerings write Core AI operations with."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch.fx import Node

from pomona.backends.coreai.ir.bindings import (
    INT32_MAX,
    element_type,
    generate_composite_decl,
    ir,
    narrowed,
    ops,
    tensor_type,
    unsigned,
)
from pomona.backends.coreai.ir.checks import Checks
from pomona.backends.coreai.ir.hiding import hidden
from pomona.backends.coreai.ir.scalars import Scalars
from pomona.backends.coreai.ir.values import Builder, Operand, Size, Value
from pomona.backends.coreai.ir.weights import Weights
from pomona.compile_specs.options import Compute


@dataclass
class Shared:
    """What the functions of one asset have in common."""

    module: Any
    compute: Compute
    weights: Weights = field(default_factory=Weights)
    composites: dict[str, Any] = field(default_factory=dict)


class Graph:
    """One function of an asset. `g.ops` is Apple's dialect, for what has no method here."""

    ops = ops

    def __init__(self, shared: Shared, fixed: dict[sympy.Symbol, int], on_host: Callable[[Any], Any]) -> None:
        self._module, self._composites, self.weights = shared.module, shared.composites, shared.weights
        self.scalars = Scalars(self, fixed)
        self.checks = Checks(self, on_host)
        self.arguments: list[Value] = []  # Those of the function.
        self.compute = shared.compute
        self.slices: frozenset[Node] = frozenset()  # The writes to state whose positions follow one another.
        self.filled: dict[Node, Size] = {}  # How many slots of its cache each attention reads.
        self.serials = itertools.count(1)
        self.node: Any = None  # The one that is being lowered.
        self.result: Any = None  # Its fake value.
        self.memo: dict[Any, Any] = {}  # For values that later nodes of the same region can use again.

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the node's first result."""
        return narrowed((self.result[0] if isinstance(self.result, list | tuple) else self.result).dtype)

    @property
    def result_shape(self) -> list[Any]:
        """The shape of the node's result, with a sympy expression for each dynamic size."""
        return self.scalars.shape(self.result)

    def product(self, sizes: Sequence[Size]) -> Size:
        static = math.prod(size for size in sizes if isinstance(size, int))
        dynamic: list[Any] = [size for size in sizes if isinstance(size, Value)]
        return functools.reduce(operator.mul, dynamic if dynamic and static == 1 else [*dynamic, static])

    def wrap(self, value: Any, dtype: torch.dtype) -> Value:
        return Value(self, value, narrowed(dtype))

    def constant(self, tensor: torch.Tensor) -> Value:
        shape: list[Any] = list(tensor.shape)
        made = ops.ConstantOp(value=self.weights.attribute(tensor)).result if tensor.numel() else None
        value = Value(self, made, narrowed(tensor.dtype), shape)
        value.stored = tensor
        return value

    def operand(self, value: Operand, dtype: torch.dtype) -> Value:
        """A Value or a Python number, as a Value of `dtype`."""
        if isinstance(value, Value):
            return self.cast(value, dtype)
        literal = Value(self, ops.ConstantOp(value=self.weights.number(value, dtype)).result, narrowed(dtype), [])
        literal.is_literal = True
        return literal

    def elementwise(self, op: Builder, operands: Sequence[Value], dtype: torch.dtype) -> Value:
        """Apply `op`, and keep track of whether this is still arithmetic on sizes."""
        whole = not any(each.is_floating_point for each in (dtype, *(operand.dtype for operand in operands)))
        on_sizes = whole and all(each.from_shapes or each.is_literal for each in operands)
        raws = [each.raw if on_sizes else each.ir for each in operands]
        if sum(each.ndim > 0 for each in operands) > 1 and any(None in each.shape for each in operands):
            raws = [hidden(raw) for raw in raws]
        result = Value(self, op(*raws), dtype)
        result.is_literal = all(each.is_literal for each in operands)
        result.from_shapes = on_sizes and not result.is_literal
        return result

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        """Convert as PyTorch does. Core AI's own cast saturates, and its compiler drops a cast there and back."""
        dtype = narrowed(dtype)
        if x.dtype == dtype:
            return x
        if x.is_empty:
            return Value(self, None, dtype, x.shape)
        if dtype == torch.bool:
            return x.ne(0)
        if x.dtype.is_floating_point and not dtype.is_floating_point:
            x = self._convert(x.trunc(), torch.int32)
        if not dtype.is_floating_point and x.dtype != torch.bool:
            source, target = torch.iinfo(x.dtype), torch.iinfo(dtype)
            if source.min < target.min or source.max > target.max:
                x = ((self._convert(x, torch.int32) - target.min) & (target.max - target.min)) + target.min
        result = self._convert(x, dtype)
        rounds = dtype.is_floating_point and x.dtype.itemsize == dtype.itemsize
        return result.maximum(result) if rounds and not x.is_number else result

    def _convert(self, x: Value, dtype: torch.dtype) -> Value:
        if x.dtype == dtype:
            return x
        return self.elementwise(lambda raw: ops.CastOp(tensor_type(x.shape, dtype), raw).result, [x], dtype)

    def where(self, condition: Value, a: Operand, b: Operand) -> Value:
        dtype = next(each.dtype for each in (a, b) if isinstance(each, Value))
        return self.elementwise(ops.broadcasting_where, [condition, *(self.operand(v, dtype) for v in (a, b))], dtype)

    def size(self, x: Value, dim: int) -> Size:
        if x.shape[dim] is not None:
            return x.shape[dim]
        if x.ir is None:
            return self.scalars.value(x.sizes[dim])
        dim %= x.ndim
        shape = ops.CastOp(tensor_type([x.ndim], torch.int32), ops.get_shape(x.ir)).result
        size = Value(self, ops.shrink_dims(ops.slice_(shape, [dim], [dim + 1], [1]), [0]), torch.int32)
        size.is_number = size.from_shapes = True
        return size

    def sizes(self, x: Value) -> list[Size]:
        return [self.size(x, dim) for dim in range(x.ndim)]

    def vector(self, sizes: Sequence[Size], dtype: torch.dtype = torch.int32) -> Any:
        """Sizes as the one tensor that Core AI's operations take them in."""
        parts: list[Any] = []
        for static, group in itertools.groupby(sizes, lambda size: isinstance(size, int)):
            run: list[Any] = list(group)
            parts += [ops.constant(run)] if static else [ops.expand_dims(size.raw, [0]) for size in run]
        joined = parts[0] if len(parts) == 1 else ops.concat(0, parts)
        return joined if dtype == torch.int32 else ops.cast(joined, element_type(dtype))

    def reshape(self, x: Value, sizes: Sequence[Size]) -> Value:
        if x.shape == list(sizes):
            return x
        shape = self.vector(sizes) if sizes else unsigned([])
        return Value(self, ops.ReshapeOp(x.ir, shape, results=[tensor_type(sizes, x.dtype)]).result, x.dtype)

    def retype(self, x: Value, shape: Sequence[object]) -> Value:
        """`x`, with a static size wherever `shape` has one. Core AI's inference often loses them."""
        if all(have is not None or not isinstance(want, int) for have, want in zip(x.shape, shape, strict=True)):
            return x
        return self.reshape(x, [want if isinstance(want, int) else self.size(x, d) for d, want in enumerate(shape)])

    def unsqueeze(self, x: Value, *dims: int) -> Value:
        return x.map(ops.expand_dims, sorted(dim % (x.ndim + len(dims)) for dim in dims)) if dims else x

    def squeeze(self, x: Value, *dims: int) -> Value:
        axes = sorted(dim % x.ndim for dim in dims)
        ones = [1 if dim in axes else None for dim in range(x.ndim)]
        return self.retype(x, ones).map(ops.shrink_dims, axes) if axes else x

    def with_rank(self, x: Value, rank: int) -> Value:
        return self.unsqueeze(x, *range(rank - x.ndim))

    def permute(self, x: Value, order: Sequence[int]) -> Value:
        order = [dim % x.ndim for dim in order]
        return x if order == sorted(order) else x.map(ops.transpose, unsigned(order))

    def transpose(self, x: Value, a: int = -2, b: int = -1) -> Value:
        order = list(range(x.ndim))
        order[a], order[b] = order[b], order[a]
        return self.permute(x, order)

    def broadcast(self, x: Value, sizes: Sequence[Size]) -> Value:
        x = self.with_rank(x, len(sizes))
        if x.shape == list(sizes):
            return x
        shape = self.vector(sizes, torch.uint32)
        static = [have if have not in (None, 1) else size for have, size in zip(x.shape, sizes, strict=True)]
        return Value(self, ops.BroadcastToOp(x.ir, shape, results=[tensor_type(static, x.dtype)]).result, x.dtype)

    def window(self, x: Value, dim: int, start: Size, stop: Size, step: Size) -> list[Any]:
        """The operands that select start:stop:step along `dim`."""
        dim %= x.ndim
        bounds = [(start, 0), (stop, INT32_MAX), (step, 1)]
        return [self.vector([here if d == dim else rest for d in range(x.ndim)]) for here, rest in bounds]

    def slice(self, x: Value, dim: int, start: Size, length: Size, step: Size = 1) -> Value:
        """`length` elements from `start`, all of which exist."""
        if isinstance(length, int) and length == x.shape[dim]:
            return x
        shape = list(x.shape)
        shape[dim] = length
        window = self.window(x, dim, start, start + (length - 1) * step + 1, step)
        return Value(self, ops.SliceOp(x.ir, *window, results=[tensor_type(shape, x.dtype)]).result, x.dtype)

    def concat(self, parts: Sequence[Value], dim: int) -> Value:
        dim %= parts[0].ndim
        columns = zip(*(part.shape for part in parts), strict=True)
        known = [None if d == dim else next(filter(None, sizes), None) for d, sizes in enumerate(columns)]
        joined = [self.retype(part, known) for part in parts]
        return Value(self, ops.concat(dim, [part.ir for part in joined]), parts[0].dtype) if parts[1:] else parts[0]

    def pad(self, x: Value, widths: Sequence[tuple[Size, Size]], fill: float = 0) -> Value:
        """Add (before, after) elements to each of the last dimensions."""
        widths = [(0, 0)] * (x.ndim - len(widths)) + list(widths)
        flat = [width for pair in widths for width in pair]
        if all(isinstance(width, int) and width == 0 for width in flat):
            return x
        shape = [size and size + before + after for size, (before, after) in zip(x.shape, widths, strict=True)]
        operands = x.ir, self.vector(flat, torch.uint32), self.operand(fill, x.dtype).ir
        kind = ir.Attribute.parse("#coreai.padding_mode<constant>")
        return Value(self, ops.PadOp(*operands, kind, results=[tensor_type(shape, x.dtype)]).result, x.dtype)

    def arange(self, count: Size) -> Value:
        ends = [self.operand(each, torch.int32).raw for each in (0, count, 1)]
        return Value(self, ops.RangeOp(*ends, results=[tensor_type([count], torch.int32)]).result, torch.int32)

    def composite(
        self, name: str, inputs: dict[str, Value], attributes: Mapping[str, object], body: Callable[..., Value]
    ) -> Value:
        """Call one of the operations that Core AI has a fused kernel for. `body` says what it computes."""
        return self.composites(name, inputs, attributes, ["output"], lambda *values: [body(*values)])[0]

    def composites(
        self,
        name: str,
        inputs: dict[str, Value],
        attributes: Mapping[str, object],
        outputs: list[str],
        body: Callable[..., Sequence[Value]],
    ) -> list[Value]:
        """The same, for one with several results."""
        types = [value.ir.type for value in inputs.values()]
        reach = [[self.scalars.most(size) for size in value.sizes] for value in inputs.values()]  # A body may use it.
        key = repr((name, list(inputs), attributes, [str(each) for each in types], reach))
        if key not in self._composites:
            declaration = generate_composite_decl(ir.Context.current, name, list(inputs), outputs, dict(attributes))
            function = ops.GraphOp(
                *(f"{name}_{len(self._composites)}", types, [], list(inputs)),
                private=True,
                no_inline=True,
                template_op=name,
                composite_decl=declaration,
                ip=ir.InsertionPoint.at_block_begin(self._module.body),
            )
            with function.block:
                arguments = zip(function.arguments, inputs.values(), strict=True)
                outer, self.arguments = self.arguments, [Value(self, raw, value.dtype) for raw, value in arguments]
                results = body(*self.arguments)
                self.arguments = outer
                function.outputs_spec = [("", result.ir) for result in results]
            self._composites[key] = function, [result.dtype for result in results]
        function, dtypes = self._composites[key]
        called = function(*(value.ir for value in inputs.values()))
        return [Value(self, raw, dtype) for raw, dtype in zip(called, dtypes, strict=True)]
