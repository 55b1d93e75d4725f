"""Questions about sizes and strides, answered without adding a shape guard."""

from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves

from pomona.backends.private.of_torch import FakeTensor, FakeTensorMode

Size = int | torch.SymInt


def same_size(a: Size, b: Size) -> bool:
    """Whether two sizes are equal for every input."""
    if isinstance(a, torch.SymInt) and isinstance(b, torch.SymInt) and a.node.expr is b.node.expr:
        return True  # The common case, which needs no algebra.
    return statically_known_true(a == b)


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same_size, a, b))


def may_be_equal(a: Sequence[object], b: Sequence[object]) -> bool:
    """Whether two shapes, of any backend, agree in their rank and wherever both are static."""
    return len(a) == len(b) and all(x == y for x, y in zip(a, b, strict=True) if type(x) is type(y) is int)


def upper_bound(size: Any) -> float:
    return size if isinstance(size, int) else float(size.node.shape_env.bound_sympy(size.node.expr).upper)


def is_one(size: Size) -> bool:
    return isinstance(size, int) and size == 1


def is_static(shape: Sequence[Size]) -> bool:
    return all(isinstance(size, int) for size in shape)


def is_last_axis(dims: object, tensor: torch.Tensor) -> bool:
    """Whether an operator's `dim` argument, a number or a list, names the last axis alone."""
    dims = list(dims) if isinstance(dims, list | tuple) else [dims]
    return tensor.ndim > 0 and dims in ([-1], [tensor.ndim - 1])


def view_sizes(shape: Sequence[Size]) -> list[int] | None:
    """`shape` as a literal argument of `view`, where -1 stands for one symbolic size."""
    sizes = [size if isinstance(size, int) else -1 for size in shape]
    unknown = sizes.count(-1)
    return sizes if unknown == 0 or (unknown == 1 and 0 not in sizes) else None


def is_contiguous(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is row-major for every input."""
    step: Any = 1
    padded: Any = 1  # PyTorch writes max(1, size) into the strides for a size that may be zero.
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if is_one(size):
            continue
        if not same_size(stride, step) and not same_size(stride, padded):
            return False
        step, padded = step * size, padded * torch.sym_max(size, 1)
    return True


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The axes from the widest stride to the narrowest. For symbolic strides it is a guess, to be checked."""
    strides = [stride if isinstance(stride, int) else stride.node.hint or 2**62 for stride in tensor.stride()]
    return sorted(range(tensor.ndim), key=lambda axis: -strides[axis])


def _suggests_channels_last(tensor: torch.Tensor) -> bool:
    # With an axis of size 1, two layouts of the same bytes can still steer a convolution's output format.
    return tensor.ndim in (4, 5) and is_one(tensor.stride(1)) and not is_one(tensor.stride(-1))


def same_layout(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors of one shape step through memory alike."""
    if a is b:
        return True
    if a.layout != torch.strided or b.layout != torch.strided:
        return False
    if not all(is_one(size) or same_size(x, y) for size, x, y in zip(a.shape, a.stride(), b.stride(), strict=True)):
        return False
    if a.ndim in (4, 5) and is_one(a.shape[1]):
        return is_one(a.stride(1)) == is_one(b.stride(1))
    return _suggests_channels_last(a) == _suggests_channels_last(b)


def same_type(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors agree in dtype, device and shape."""
    return a is b or (a.dtype == b.dtype and a.device == b.device and same_shape(a.shape, b.shape))


def inverse(order: Sequence[int]) -> list[int]:
    """The permutation that undoes `order`."""
    return sorted(range(len(order)), key=order.__getitem__)


def tensors_in(values: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def layout_key(tensor: torch.Tensor) -> Hashable:
    """Equal for two fake tensors that no operator can tell apart, as long as it does not read their storage."""
    strides = tensor.stride() if tensor.layout == torch.strided else ()
    sizes = (size if isinstance(size, int) else size.node.expr for size in (*tensor.shape, *strides))
    return tensor.dtype, tensor.device, tensor.layout, tensor.requires_grad, *sizes


def value_key(value: object) -> object:
    """A hashable key for an operator's fake arguments. It tells 1 from 1.0 and True, and 0.0 from -0.0."""
    if isinstance(value, torch.Tensor):
        return layout_key(value)
    if isinstance(value, list | tuple):
        return list, *map(value_key, value)
    if isinstance(value, dict):
        return dict, *map(value_key, value.items())
    is_symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
    return type(value), value.node.expr if is_symbolic else repr(value)  # type: ignore[attr-defined]


def fake_like(
    tensor: torch.Tensor, mode: FakeTensorMode, shape: Sequence[Any], strides: Sequence[Any] | None = None
) -> FakeTensor:
    """A fake tensor with a storage of its own, row-major by default. It adds no guard."""
    with mode.shape_env.suppress_guards() if mode.shape_env else nullcontext():
        meta = (
            torch.empty(shape, dtype=tensor.dtype, device="meta")
            if strides is None
            else (torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta"))
        )
    return FakeTensor(mode, meta.requires_grad_(tensor.requires_grad), tensor.device)
