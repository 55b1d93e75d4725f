"""What ExecuTorch's own kernels can run, and rewrites for what they or its verifier would get wrong."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

aten = torch.ops.aten

# ExecuTorch runs these itself, or drops them, without a kernel of the usual kind.
_BUILT_IN = {
    torch.ops.higher_order.cond,
    torch.ops.higher_order.map_impl,
    torch.ops.higher_order.scan,
    aten._local_scalar_dense.default,
    aten._assert_async.msg,
    aten._assert_tensor_metadata.default,
    aten._unsafe_view.default,
    aten.empty_like.default,
    aten.lift_fresh_copy.default,
}


@functools.cache
def _kernel_names() -> set[str]:
    from executorch.runtime import Runtime

    return Runtime.get().operator_registry.operator_names


@functools.cache
def has_kernel(op: Any) -> bool:
    """Whether a node with this functional operator can stay outside a delegate."""
    if op in _BUILT_IN:
        return True
    if not isinstance(op, OpOverload):
        return not isinstance(op, torch._ops.HigherOrderOperator)
    if op.is_view:
        op = getattr(getattr(aten, op._opname + "_copy", None), op._overloadname, op)
    variants = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    outs = [out._schema for out in variants if out._schema.is_mutable and _operands(out) == _operands(op)]
    # Users link the kernels of their own operators into their own runtime.
    return any(op.namespace != "aten" or f"{out.name}.{out.overload_name}" in _kernel_names() for out in outs)


def _operands(op: OpOverload) -> list[str]:
    """The types of the positional arguments, which an operator has in common with its `out=` variant."""
    return [str(argument.type) for argument in op._schema.arguments if not argument.kwarg_only]


def _remainder(x: torch.Tensor, divisor: Any) -> Any:
    """On integers the portable kernel gives the dividend's sign."""
    if torch.result_type(x, divisor).is_floating_point:
        return NotImplemented
    rest = torch.fmod(x, divisor)
    if not isinstance(divisor, torch.Tensor):
        divisor = torch.full_like(rest, divisor)
    return torch.where((rest != 0) & ((rest < 0) != (divisor < 0)), rest + divisor, rest)


def _split(x: torch.Tensor, sizes: Sequence[Any], dim: int = 0) -> Any:
    """ExecuTorch's verifier takes the len() of a split's first part, which would freeze a dynamic size."""
    if all(isinstance(size, int) for size in (x.shape[0], *sizes)):
        return NotImplemented
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [aten.slice(x, dim, start, stop) for start, stop in ends]


def _where(test: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> Any:
    """The verifier rejects some pairs of dtypes that eager promotes."""
    dtype = torch.result_type(x, y)
    return NotImplemented if x.dtype == y.dtype else torch.where(test, x.to(dtype), y.to(dtype))


def _nonzero(x: torch.Tensor) -> Any:
    """Its result is traced as transposed, which the portable kernels can neither write nor read."""
    if x.dim() < 2:
        return NotImplemented
    places = [torch.arange(size)[(..., *[None] * (x.dim() - 1 - axis))] for axis, size in enumerate(x.shape)]
    return torch.stack([each.expand(x.shape) for each in places], -1)[x != 0]


# For a node that stays outside.
REPAIRS: dict[Any, Callable[..., Any]] = {aten.remainder.Tensor: _remainder, aten.remainder.Scalar: _remainder}
# For any node.
ALWAYS: dict[Any, Callable[..., Any]] = {
    aten.split_with_sizes.default: _split,
    aten.where.self: _where,
    aten.nonzero.default: _nonzero,
}
