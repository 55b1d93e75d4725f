"""A quantized weight that stands in for a float tensor, so that a model loads, runs and traces without unpacking it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils._pytree import tree_map_only

from pomona.compile_specs.packed import PackedMatrix, dequantize
from pomona.errors import PomonaError

aten = torch.ops.aten

# Each operator's form on packed weights. It returns None where it has none, and then gets their float values.
_RULES: dict[object, Callable[..., Any]] = {}


class PackedTensor(Tensor):
    """Selecting, joining and transposing rows keeps it packed. Any other operator gets its float values.

    `order` is for GPTQ's activation order: column j of `matrix` is column `order[j]` of the weight.
    """

    matrix: PackedMatrix
    is_transposed: bool
    order: Tensor | None

    def __new__(
        cls, matrix: PackedMatrix, dtype: torch.dtype, is_transposed: bool = False, order: Tensor | None = None
    ) -> "PackedTensor":
        *leading, rows, columns = matrix.shape
        shape = (*leading, columns, rows) if is_transposed else matrix.shape
        self: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        self.matrix, self.is_transposed, self.order = matrix, is_transposed, order
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedTensor({list(self.shape)}, bits={self.matrix.bits}, dtype={self.dtype})"

    def unpacked(self) -> Tensor:
        matrix = self.matrix
        values = dequantize(matrix.data, matrix.scales, matrix.offsets, matrix.bits, self.dtype)
        values = values if self.order is None else values[..., self.order.argsort()]
        return values.mT.contiguous() if self.is_transposed else values

    def holding(self, matrix: PackedMatrix) -> "PackedTensor":
        return PackedTensor(matrix, self.dtype, self.is_transposed, self.order)

    def stored_axis(self, dim: int) -> int | None:
        """The axis of `matrix` that `dim` is, or None for the one along which codes are packed."""
        dim, last = dim % self.ndim, self.ndim - 1
        axis = 2 * last - 1 - dim if self.is_transposed and dim >= last - 1 else dim
        return None if axis == last else axis

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
        # A linear reaches `__torch_dispatch__` in pieces, one of which may expand the weight over the batch.
        if func in (linear, aten.linear.default) and (result := _linear(*args, **kwargs or {})) is not None:
            return result
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in _RULES and (result := _RULES[func](*args, **kwargs or {})) is not None:
            return result
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise PomonaError(f"A quantized weight cannot be changed in place, as {func} would.")
        args, kwargs = tree_map_only(cls, cls.unpacked, (args, kwargs or {}))
        return func(*args, **kwargs)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if not isinstance(weight, PackedTensor) or weight.is_transposed or weight.ndim != 2:
        return None
    wide = (input if weight.order is None else input[..., weight.order]).float()
    result = wide.new_empty(*input.shape[:-1], len(weight))
    for rows, values in weight.matrix.blocks():
        result[..., rows] = linear(wide, values)
    return (result if bias is None else result + bias).to(input.dtype)


def _rule(*operators: object) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _RULES.update(dict.fromkeys(operators, function))
        return function

    return register


@_rule(aten.detach.default, aten.alias.default, aten.clone.default, aten._to_copy.default)
def _copy(x: PackedTensor, dtype: torch.dtype | None = None, **options: object) -> Tensor | None:
    """Nothing writes to the codes, so a copy shares them."""
    dtype, matrix = dtype or x.dtype, x.matrix
    if not dtype.is_floating_point or options.get("device") not in (None, x.device):
        return None
    if dtype != x.dtype and matrix.offsets is not None:
        offsets = matrix.offsets.to(dtype) if matrix.offsets.is_floating_point() else matrix.offsets
        matrix = replace(matrix, scales=matrix.scales.to(dtype), offsets=offsets)
    return PackedTensor(matrix, dtype, x.is_transposed, x.order)


@_rule(aten.t.default, aten.transpose.int)
def _transpose(x: PackedTensor, first: int = 0, second: int = 1) -> Tensor | None:
    is_last_two = {first % x.ndim, second % x.ndim} == {x.ndim - 2, x.ndim - 1}
    return PackedTensor(x.matrix, x.dtype, not x.is_transposed, x.order) if is_last_two else None


@_rule(aten.permute.default)
def _permute(x: PackedTensor, dims: Sequence[int]) -> Tensor | None:
    moved = [place for place, dim in enumerate(dims) if dim % x.ndim != place]
    return _transpose(x, *moved) if len(moved) == 2 else None


@_rule(aten.select.int)
def _select(x: PackedTensor, dim: int, index: int) -> Tensor | None:
    return x.holding(x.matrix.map(lambda part: part[index])) if dim == 0 and x.ndim > 2 else None


@_rule(aten.slice.Tensor)
def _slice(
    x: PackedTensor, dim: int = 0, start: int | None = None, stop: int | None = None, step: int = 1
) -> Tensor | None:
    if (axis := x.stored_axis(dim)) is not None:
        return x.holding(x.matrix.map(lambda part: aten.slice(part, axis, start, stop, step)))
    start, stop, _ = slice(start, stop).indices(x.shape[dim])
    if step != 1 or x.order is not None or start >= stop or any(end % x.matrix.group_size for end in (start, stop)):
        return None
    return x.holding(x.matrix.columns(start, stop))


@_rule(aten.split_with_sizes.default, aten.split.Tensor)
def _split(x: PackedTensor, sizes: int | Sequence[int], dim: int = 0) -> list[Tensor]:
    return [x.narrow(dim, int(places[0]), len(places)) for places in torch.arange(x.shape[dim]).split(sizes)]


@_rule(aten.index_select.default)
def _index_select(x: PackedTensor, dim: int, index: Tensor) -> Tensor | None:
    axis = x.stored_axis(dim)
    return None if axis is None else x.holding(x.matrix.map(lambda part: part.index_select(axis, index)))


@_rule(aten.embedding.default)
def _embedding(x: PackedTensor, indices: Tensor, *for_training: object) -> Tensor:
    rows = x.index_select(0, indices.flatten())
    return (rows.unpacked() if isinstance(rows, PackedTensor) else rows).view(*indices.shape, *x.shape[1:])


@_rule(aten.index.Tensor)
def _index(x: PackedTensor, indices: Sequence[Tensor | None]) -> Tensor | None:
    first, *rest = indices
    if rest or first is None or first.dtype != torch.int64:
        return None
    return _embedding(x, first % len(x))


def _joined(parts: Sequence[Any], join: Callable[[list[Tensor]], Tensor], is_side_by_side: bool = False) -> Any:
    def form(x: Any) -> object:
        if not isinstance(x, PackedTensor):
            return None
        offsets, order = x.matrix.offsets, None if x.order is None else tuple(x.order.tolist())
        return x.matrix.bits, x.matrix.group_size, None if offsets is None else offsets.dtype, x.is_transposed, order

    first = parts[0]
    if len(set(map(form, parts))) > 1 or (is_side_by_side and first.order is not None):
        return None
    data, scales = join([x.matrix.data for x in parts]), join([x.matrix.scales for x in parts])
    offsets = None if first.matrix.offsets is None else join([x.matrix.offsets for x in parts])
    return first.holding(PackedMatrix(data, scales, offsets, first.matrix.bits))


@_rule(aten.cat.default)
def _cat(parts: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    axis = next(x for x in parts if isinstance(x, PackedTensor)).stored_axis(dim)
    return _joined(parts, lambda each: torch.cat(each, -1 if axis is None else axis), axis is None)


@_rule(aten.stack.default)
def _stack(parts: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    return _joined(parts, torch.stack) if dim == 0 else None
