"""What ExecuTorch's own kernels can run, and rewrites for what they would get wrong."""

import functools
from collections.abc import Callable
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


REPAIRS: dict[Any, Callable[..., Any]] = {aten.remainder.Tensor: _remainder, aten.remainder.Scalar: _remainder}
