"""What ExecuTorch's own kernels can run, with eager's result."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from executorch.exir.passes.replace_aten_with_edge_pass import aten_to_edge
from executorch.exir.verification.verifier import EXIRATenDialectVerifier
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true
from torch.utils._pytree import tree_leaves

from pomona.backends.fx.nodes import aten, by_name, with_copies
from pomona.backends.fx.operators import as_copy
from pomona.backends.fx.shapes import tensors_in
from pomona.backends.private.of_torch import HigherOrderOperator, OpOverload, SpecViolationError
from pomona.backends.reasons import Kind, Reason
from pomona.backends.table import Args, Function, Kwargs, Operator, OperatorTable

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
_AS_REAL = with_copies("view_as_real")


@functools.cache
def _kernel_names() -> set[str]:
    from executorch.runtime import Runtime

    return Runtime.get().operator_registry.operator_names


@functools.cache
def _has_kernel(op: Operator) -> bool:
    if op in _BUILT_IN:
        return True
    if not isinstance(op, OpOverload):
        return not isinstance(op, HigherOrderOperator)
    op = as_copy(op)
    try:
        EXIRATenDialectVerifier().check_valid_op(op)
    except SpecViolationError:  # Outside Core ATen, even an operator with a kernel gets no further.
        return False
    variants = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    outs = [out._schema for out in variants if out._schema.is_mutable and _operands(out) == _operands(op)]
    # Users link the kernels of their own operators into their own runtime.
    return any(op.namespace != "aten" or f"{out.name}.{out.overload_name}" in _kernel_names() for out in outs)


class PortableTable(OperatorTable):
    """It takes what has a kernel, but for the calls that a fault applies to. Its decompositions are the repairs."""

    def __init__(self) -> None:
        super().__init__("ExecuTorch")
        self.faults: dict[Operator, Callable[..., bool]] = {}

    def refusal(self, op: Operator, args: Args, kwargs: Kwargs, result: object = None) -> str | None:
        if not _has_kernel(op):
            return "ExecuTorch has no kernel for it"
        if op in self.faults and self.faults[op](*args, **kwargs):
            return "ExecuTorch's kernel gets these arguments wrong"
        if _reads_complex(op, args, kwargs):
            return "ExecuTorch's kernel takes no complex numbers"
        if result is not None and isinstance(op, OpOverload) and not _has_edge_dtypes(op, args, kwargs, result):
            return "ExecuTorch's kernel does not take these dtypes"
        return None

    def fault(self, *operators: Operator, when: Callable[..., bool] = lambda *args, **kwargs: True) -> None:
        """Declare the calls that a kernel gets wrong or rejects. They need a decomposition, or cannot run."""
        self._declare(self.faults, operators, when, replaces=False)

    def repair(self, *operators: Operator, **condition: Callable[..., bool]) -> Callable[[Function], Function]:
        """Decorator that declares a fault, and what to compute in its place."""
        self.fault(*operators, **condition)
        return self.decomposition(*operators)


TABLE = PortableTable()
fault, repair = TABLE.fault, TABLE.repair


def why_not_held(values: object) -> str | None:
    """Why ExecuTorch cannot plan one of these tensors, whose sizes may depend on the data."""
    shapes = (each.shape for each in tensors_in(values))
    for axis, size in (pair for shape in shapes for pair in enumerate(shape) if has_free_unbacked_symbols(pair[1])):
        if not statically_known_true(size < 2**62):
            end = "plans memory ahead. Give it a maximum with torch._check(size <= ...)"
        elif axis and not statically_known_true(size >= 1):  # It could not sort the strides.
            end = "lets only the first be 0. Move it there, or say torch._check(size >= 1)"
        else:
            continue
        return Reason(Kind.DATA_DEPENDENT, f"the data decides dimension {axis} of its result, and ExecuTorch {end}")
    return None


def _reads_complex(op: Operator, args: Args, kwargs: Kwargs) -> bool:
    """The edge dialect allows far more of that than the kernels do. Whatever works in pairs needs only this view."""
    is_aten = isinstance(op, OpOverload) and op.namespace == "aten" and op not in _BUILT_IN
    return is_aten and op not in _AS_REAL and any(x.is_complex() for x in tensors_in((args, kwargs)))


def _has_edge_dtypes(op: OpOverload, args: Args, kwargs: Kwargs, result: Any) -> bool:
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
