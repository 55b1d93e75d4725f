"""What ExecuTorch's own kernels can run, with eager's result."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from executorch.exir.passes.replace_aten_with_edge_pass import aten_to_edge
from executorch.exir.verification.verifier import EXIRATenDialectVerifier
from torch._export.verifier import SpecViolationError
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true
from torch.utils._pytree import tree_leaves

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
    if not _has_kernel(op) or (op in FAULTS and FAULTS[op](*args, **kwargs)):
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
    values = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
    values |= zip(names, result if len(names) > 1 else [result], strict=False)
    firsts = {name: next(iter(tree_leaves(value)), None) for name, value in values.items() if name in allowed}
    return allowed.validate({name: getattr(first, "dtype", None) for name, first in firsts.items()})


def _operands(op: OpOverload) -> list[str]:
    """The types of the positional arguments, which an operator has in common with its `out=` variant."""
    return [str(argument.type) for argument in op._schema.arguments if not argument.kwarg_only]


def by_operator(*rows: tuple[Any, ...]) -> dict[Any, Callable[..., Any]]:
    """Each row has some operators, and then their function."""
    return {op: function for *operators, function in rows for op in operators}


def _of(*dtypes: torch.dtype) -> Callable[..., bool]:
    return lambda x, *args, **kwargs: x.dtype in dtypes


def _always(*args: Any, **kwargs: Any) -> bool:
    return True


def _on_integers(x: Any, y: Any) -> bool:
    dtype = torch.result_type(x, y)
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def _sums_nothing(*operands: Any, **factors: Any) -> bool:
    return statically_known_true(operands[-2].shape[-1] == 0)


def _misuses_fast_sum(x: torch.Tensor, dim: Any = None, *args: Any, **kwargs: Any) -> bool:
    """The path for one axis adds in float32, and ends the process for rank 0."""
    return len(dim or ()) == 1 and (x.dtype == torch.float64 or not x.dtype.is_floating_point or not x.dim())


def _truncates_in_float64(x: torch.Tensor, y: Any, *, rounding_mode: str | None) -> bool:
    return rounding_mode == "trunc" and torch.result_type(x, y) == torch.int64


def _counts_in_floats(*bounds: Any, dtype: torch.dtype | None = None, **options: Any) -> bool:
    return not (dtype or torch.float32).is_floating_point and any(isinstance(each, float) for each in bounds)


ROUNDINGS = (aten.ceil.default, aten.floor.default, aten.trunc.default, aten.round.default)
ALONG_AN_AXIS = (aten.gather.default, aten.scatter.src, aten.scatter.value, aten.scatter_add.default)
_RESIZES = (aten.upsample_bilinear2d.vec, aten._upsample_bilinear2d_aa.default, aten._upsample_bicubic2d_aa.default)

# The calls that a kernel gets wrong or rejects. tests/sweeps/test_opinfo.py finds them.
FAULTS = by_operator(
    # These compute in a float that is too narrow.
    (*ROUNDINGS, _of(torch.int32, torch.int64)),
    (aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar, _on_integers),
    (aten.fmod.Tensor, aten.fmod.Scalar, lambda x, y: torch.result_type(x, y) == torch.int64),
    (aten.div.Tensor_mode, aten.div.Scalar_mode, _truncates_in_float64),
    (*_RESIZES, _of(torch.float64, torch.uint8)),
    (aten._adaptive_avg_pool2d.default, _of(torch.float64)),
    (aten.sum.dim_IntList, _misuses_fast_sum),
    (aten.remainder.Tensor, aten.remainder.Scalar, _always),  # On integers it also has the dividend's sign.
    (aten.native_group_norm.default, _always),  # Its variance cancels out where the mean is large.
    # These give other values.
    (aten.max_pool2d_with_indices.default, aten.sign.default, lambda x, *args: x.dtype.is_floating_point),  # For NaN.
    (aten.mm.default, aten.bmm.default, aten.addmm.default, _sums_nothing),  # It writes no zeros.
    (aten.arange.start_step, _counts_in_floats),
    # These raise.
    (aten.hardtanh.default, lambda x, low=-1, high=1: x.dtype == torch.uint8 and low < 0),
    (*ALONG_AN_AXIS, lambda x, dim, index, *args, **kwargs: index.dtype != torch.int64),
    (aten.nonzero.default, lambda x: x.dim() > 0),  # Not itself, but what reads its result.
    (aten.cumsum.default, lambda x, *args, **kwargs: not x.dim()),
    (aten.abs.default, _of(torch.complex64, torch.complex128)),
)
