"""What ExecuTorch's own kernels can run, with eager's result."""

import functools
from typing import Any

import torch
from executorch.exir.passes.replace_aten_with_edge_pass import aten_to_edge
from executorch.exir.verification.verifier import EXIRATenDialectVerifier
from torch._export.verifier import SpecViolationError
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true
from torch.utils._pytree import tree_leaves

from pomona.backends.fallback.faults import FAULTS
from pomona.backends.fx.nodes import by_name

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
def _has_kernel(op: Any) -> bool:
    if op in _BUILT_IN:
        return True
    if not isinstance(op, OpOverload):
        return not isinstance(op, torch._ops.HigherOrderOperator)
    if op.is_view:
        op = getattr(getattr(aten, op._opname + "_copy", None), op._overloadname, op)
    try:
        EXIRATenDialectVerifier().check_valid_op(op)
    except SpecViolationError:  # Outside Core ATen, even an operator with a kernel gets no further.
        return False
    variants = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    outs = [out._schema for out in variants if out._schema.is_mutable and _operands(out) == _operands(op)]
    # Users link the kernels of their own operators into their own runtime.
    return any(op.namespace != "aten" or f"{out.name}.{out.overload_name}" in _kernel_names() for out in outs)


def can_run(op: Any, args: Any, kwargs: Any, result: Any = None) -> bool:
    """Whether this call of a functional operator, on fake values, gives eager's result outside a delegate."""
    if not _has_kernel(op) or (op in FAULTS and FAULTS[op].applies(*args, **kwargs)):
        return False
    return result is None or not isinstance(op, OpOverload) or _has_edge_dtypes(op, args, kwargs, result)


def why_not_held(values: Any) -> str | None:
    """Why ExecuTorch cannot plan one of these tensors, whose sizes may depend on the data."""
    shapes = (each.shape for each in tree_leaves(values) if isinstance(each, torch.Tensor))
    for axis, size in (pair for shape in shapes for pair in enumerate(shape) if has_free_unbacked_symbols(pair[1])):
        start = f"the data decides dimension {axis} of its result, and ExecuTorch"
        if not statically_known_true(size < 2**62):
            return f"{start} plans memory ahead. Give it a maximum with torch._check(size <= ...)"
        if axis and not statically_known_true(size >= 1):  # It could not sort the strides.
            return f"{start} lets only the first be 0. Move it there, or say torch._check(size >= 1)"
    return None


def _has_edge_dtypes(op: OpOverload, args: Any, kwargs: Any, result: Any) -> bool:
    """The edge dialect allows each operator some combinations of dtypes. Few have a complex or a wide unsigned one."""
    schema, allowed = op._schema, aten_to_edge(op)._schema.dtype_constraint
    names = [each.name or f"__ret_{place}" for place, each in enumerate(schema.returns)]
    values = by_name(op, args, kwargs)
    values |= zip(names, result if len(names) > 1 else [result], strict=False)
    firsts = {name: next(iter(tree_leaves(value)), None) for name, value in values.items() if name in allowed}
    return allowed.validate({name: getattr(first, "dtype", None) for name, first in firsts.items()})


def _operands(op: OpOverload) -> list[str]:
    """The types of the positional arguments, which an operator has in common with its `out=` variant."""
    return [str(argument.type) for argument in op._schema.arguments if not argument.kwarg_only]
