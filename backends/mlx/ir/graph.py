"""The Graph that lowerings build on: MLX's primitives, with their shapes worked out."""

import functools
import math
from collections.abc import Callable, Sequence

import torch

from pomona.backends.fx.shapes import inverse
from pomona.backends.fx.sizes import to_sympy
from pomona.backends.mlx.ir.builder import Builder
from pomona.backends.mlx.ir.values import Leaf, Operand, Shape, Size, Value
from pomona.backends.private.of_torch import size_functions

_PREDICATES = {
    *("isnan", "isinf", "logical_not", "logical_and", "logical_or"),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
}
ELEMENTWISE = _PREDICATES | {
    *("abs", "negative", "sign", "square", "sqrt", "rsqrt", "reciprocal", "floor", "ceil", "round", "exp", "expm1"),
    *("log", "log2", "log10", "log1p", "sigmoid", "erf", "erfinv", "sin", "cos", "tan", "sinh", "cosh", "tanh"),
    *("arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh", "arctan2", "bitwise_invert", "bitwise_and"),
    *("bitwise_or", "bitwise_xor", "left_shift", "right_shift", "add", "subtract", "multiply", "divide"),
    *("floor_divide", "remainder", "power", "maximum", "minimum", "where", "astype", "one_plus_erf"),
}


def smaller(a: Size, b: Size) -> Size:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else to_sympy(size_functions.Min(a, b))


def larger(a: Size, b: Size) -> Size:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else to_sympy(size_functions.Max(a, b))


def floor_div(a: Size, b: Size) -> Size:
    return a // b if isinstance(a, int) and isinstance(b, int) else to_sympy(size_functions.FloorDiv(a, b))


def broadcast_shapes(*shapes: Sequence[Size]) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


def replaced(items: Sequence[Leaf], axis: int, item: Leaf) -> tuple[Leaf, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


class Graph(Builder):
    """Each elementwise primitive is a method too: `g.exp(x)`, `g.maximum(x, 0)`.

    Elementwise steps, slices, pads and joins work beneath a transpose and leave it on top, where the next
    one may cancel it. That keeps activations channels-last from one convolution to the next.
    """

    def __getattr__(self, name: str) -> Callable[..., Value]:
        if name not in ELEMENTWISE:
            raise AttributeError(f"MLX graphs have no primitive {name!r}")
        return functools.partial(self.map, name)

    def map(self, primitive: str, *operands: Operand) -> Value:
        """An elementwise primitive. All operands take the dtype of the first array among them."""
        dtype = next(operand.dtype for operand in operands if isinstance(operand, Value))
        arrays = [self.cast(operand, dtype) for operand in operands]
        return self._pointwise(primitive, arrays, (), torch.bool if primitive in _PREDICATES else dtype)

    def where(self, test: Value, x: Operand, y: Operand) -> Value:
        dtype = next(each.dtype for each in (x, y) if isinstance(each, Value))
        return self._pointwise("where", [test, self.cast(x, dtype), self.cast(y, dtype)], (), dtype)

    def cast(self, x: Operand, dtype: torch.dtype) -> Value:
        """An array or a number, as an array of `dtype`."""
        if not isinstance(x, Value):
            return self.scalar(x, dtype)
        if x.dtype == dtype:
            return x
        widened = x.unshaped.made_by("astype")
        if widened and x.dtype == torch.int64 and widened[0].dtype == dtype and dtype in (torch.int32, torch.uint32):
            return self.reshape(widened[0], x.shape)  # Eager's indices have 64 bits, and those of most kernels 32.
        return self._pointwise("astype", [x], (dtype,), dtype)

    def _pointwise(self, primitive: str, arrays: list[Value], more: tuple[object, ...], dtype: torch.dtype) -> Value:
        shape = broadcast_shapes(*(x.shape for x in arrays))
        layouts = [made for x in arrays if x.shape == shape and (made := x.made_by("transpose"))]
        if not layouts:
            return self.emit(primitive, *arrays, *more, dtype=dtype, shape=shape)
        axes = layouts[0][1]
        stored = [self.transpose(self.with_rank(x, len(shape)), inverse(axes)) if x.ndim else x for x in arrays]
        shape = tuple(shape[axis] for axis in inverse(axes))
        return self.transpose(self.emit(primitive, *stored, *more, dtype=dtype, shape=shape), axes)

    def transpose(self, x: Value, axes: Sequence[int]) -> Value:
        if earlier := x.made_by("transpose"):
            x, axes = earlier[0], [earlier[1][axis] for axis in axes]
        if list(axes) == sorted(axes):
            return x
        return self.emit("transpose", x, list(axes), dtype=x.dtype, shape=tuple(x.shape[axis] for axis in axes))

    def move_axis(self, x: Value, source: int, target: int) -> Value:
        axes = [axis for axis in range(x.ndim) if axis != source % x.ndim]
        axes.insert(target % x.ndim, source % x.ndim)
        return self.transpose(x, axes)

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        x = x.unshaped
        return x if x.shape == tuple(shape) else self.emit("reshape", x, list(shape), dtype=x.dtype, shape=tuple(shape))

    def underlying(self, x: Value) -> Value:
        """The array that `x` is a reshape or a transpose of."""
        while (view := x.made_by("reshape") or x.made_by("transpose")) is not None:
            x = view[0]
        return x

    def with_rank(self, x: Value, rank: int) -> Value:
        """`x` with leading axes of size 1 added."""
        return x if x.ndim >= rank else self.reshape(x, (1,) * (rank - x.ndim) + x.shape)

    def broadcast(self, x: Value, shape: Sequence[Size]) -> Value:
        if x.shape == tuple(shape):
            return x
        return self.emit("broadcast_to", x, list(shape), dtype=x.dtype, shape=tuple(shape))

    def full(self, shape: Sequence[Size], fill: Operand, dtype: torch.dtype) -> Value:
        return self.broadcast(self.cast(fill, dtype), shape)

    def arange(self, count: Size, dtype: torch.dtype = torch.int32) -> Value:
        # MLX counts by repeated addition, which only integers survive.
        return self.cast(self.emit("arange", count, torch.int32, dtype=torch.int32, shape=(count,)), dtype)

    def positions(self, shape: Sequence[Size], axis: int) -> Value:
        """Each element's index along `axis`, ready to broadcast against `shape`."""
        return self.reshape(self.arange(shape[axis]), replaced((1,) * len(shape), axis, shape[axis]))

    def slice(self, x: Value, axis: int, start: Size, stop: Size, step: Size = 1) -> Value:
        """Needs 0 <= start <= stop <= the size."""
        if (start, stop, step) == (0, x.shape[axis], 1):
            return x
        if stored := x.made_by("transpose"):
            return self.transpose(self.slice(stored[0], stored[1][axis], start, stop, step), stored[1])
        shape = replaced(x.shape, axis, floor_div(stop - start + step - 1, step))
        return self.emit("slice", x, *_window(x.shape, axis, start, stop, step), dtype=x.dtype, shape=shape)

    def slice_update(self, x: Value, new: Value, axis: int, start: Size, stop: Size, step: Size = 1) -> Value:
        window = _window(x.shape, axis, start, stop, step)
        return self.emit("slice_update", x, self.cast(new, x.dtype), *window, dtype=x.dtype, shape=x.shape)

    def flip(self, x: Value, axis: int) -> Value:
        """A gather, because several of MLX's kernels misread negative strides."""
        return self.take(x, self.map("subtract", x.shape[axis] - 1, self.arange(x.shape[axis])), axis)

    def pad(self, x: Value, low: Sequence[Size], high: Sequence[Size], fill: Operand) -> Value:
        """`low` and `high` give an amount, not negative, for every axis."""
        if all(amount == 0 for amount in (*low, *high)):
            return x
        if stored := x.made_by("transpose"):
            low, high = ([amounts[axis] for axis in inverse(stored[1])] for amounts in (low, high))
            return self.transpose(self.pad(stored[0], low, high, fill), stored[1])
        shape = tuple(map(sum, zip(low, x.shape, high, strict=True)))
        axes, fill = list(range(x.ndim)), self.cast(fill, x.dtype)
        return self.emit("pad", x, axes, list(low), list(high), fill, dtype=x.dtype, shape=shape)

    def concatenate(self, parts: Sequence[Value], axis: int) -> Value:
        if len(parts) == 1:
            return parts[0]
        stored = parts[0].made_by("transpose")
        axes = stored[1] if stored else range(parts[0].ndim)
        parts = [self.transpose(part, inverse(axes)) for part in parts]
        shape = replaced(parts[0].shape, axes[axis], sum(part.shape[axes[axis]] for part in parts))
        return self.transpose(self.emit("concatenate", parts, axes[axis], dtype=parts[0].dtype, shape=shape), axes)

    def take(self, x: Value, indices: Value, axis: int) -> Value:
        """The indices must be in range. Negative ones count from the end."""
        if indices.ndim == 1 and (stored := x.made_by("transpose")):
            return self.transpose(self.take(stored[0], indices, stored[1][axis]), stored[1])
        shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        if 0 in shape:
            return self.full(shape, 0, x.dtype)
        return self.emit("take", x, indices, axis, dtype=x.dtype, shape=shape)

    def take_along(self, x: Value, indices: Value, axis: int) -> Value:
        if 0 in indices.shape:
            return self.full(indices.shape, 0, x.dtype)
        return self.emit("take_along_axis", x, indices, axis, dtype=x.dtype, shape=indices.shape)

    def reduce(self, primitive: str, x: Value, axes: Sequence[int], keep: bool = True) -> Value:
        """MLX widens a sum or product of bools and of integers under 32 bits, so cast those first."""
        if not axes:
            return x
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape) if keep or axis not in axes)
        return self.emit(primitive, x, sorted(axes), keep, dtype=x.dtype, shape=shape)

    def matmul(self, x: Value, y: Value, bias: Value | None = None) -> Value:
        """Both have rank 2 or more."""
        shape = (*broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1])
        if not x.dtype.is_floating_point:  # MLX multiplies only floats, which would not be exact.
            rows, columns = self.reshape(x, (*x.shape, 1)), self.reshape(y, (*y.shape[:-2], 1, *y.shape[-2:]))
            terms = self.cast(rows, torch.int64) * columns
            product = self.cast(self.reduce("sum", terms, [terms.ndim - 2], keep=False), x.dtype)
        elif 0 in x.shape or 0 in y.shape:
            product = self.full(shape, 0, x.dtype)
        elif bias is not None:
            return self.emit("addmm", bias, x, y, dtype=x.dtype, shape=shape)
        else:
            product = self.emit("matmul", x, y, dtype=x.dtype, shape=shape)
        return product if bias is None else product + bias

    def stored(self, x: Value, axes: Sequence[int]) -> Value:
        """A transpose that, for a weight, is done once at lowering."""
        if x.constant is None:
            return self.transpose(x, axes)
        weight = x.constant
        return self.once(("stored", x, axes), lambda: self.constant(weight.permute(*axes)))


def numel(shape: Sequence[Size]) -> Size:
    return to_sympy(math.prod(shape))


def _window(shape: Shape, axis: int, start: Size, stop: Size, step: Size) -> tuple[Shape, Shape, Shape]:
    return (
        replaced((0,) * len(shape), axis, start),
        replaced(shape, axis, stop),
        replaced((1,) * len(shape), axis, step),
    )
