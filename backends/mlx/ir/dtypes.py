"""PyTorch's rules for the dtype that an operator computes in."""

import functools

import sympy
import torch

from pomona.backends.decompositions.registry import wide
from pomona.backends.mlx.ir.graph import Graph
from pomona.backends.mlx.ir.values import Number, Operand, Value


def _kind(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _number_type(number: Number) -> torch.dtype:
    if isinstance(number, bool | sympy.logic.boolalg.Boolean) and not isinstance(number, sympy.Expr):
        return torch.bool
    return torch.int64 if isinstance(number, int) or getattr(number, "is_integer", None) is True else torch.float32


def common_type(*operands: Operand | None) -> torch.dtype:
    """Tensors of rank 0, and then numbers, count only if they are of a higher kind: bool, integer, float."""
    arrays = [x for x in operands if isinstance(x, Value)]
    ranks = (
        [x.dtype for x in arrays if x.ndim],
        [x.dtype for x in arrays if not x.ndim],
        [_number_type(x) for x in operands if x is not None and not isinstance(x, Value)],
    )
    return max((functools.reduce(torch.promote_types, dtypes) for dtypes in ranks if dtypes), key=_kind)


def widened(g: Graph, x: Value) -> Value:
    return g.cast(x, wide(x.dtype))


def floating(g: Graph, x: Value) -> Value:
    """`x` as a function of real numbers takes it."""
    return g.cast(x, torch.float64 if x.dtype == torch.float64 else torch.float32)


def promoted(g: Graph, *operands: Operand) -> list[Value]:
    dtype = common_type(*operands)
    return [g.cast(x, dtype) for x in operands]


def operands_of(g: Graph, *operands: Operand, real: bool = False) -> list[Value]:
    """Promoted operands for one arithmetic step. A number is not rounded to half precision first."""
    dtype = common_type(*operands)
    if real and not dtype.is_floating_point:
        dtype = torch.float32
    if not all(isinstance(x, Value) and x.dtype == dtype for x in operands):
        return [g.cast(g.cast(x, dtype) if isinstance(x, Value) and x.ndim else x, wide(dtype)) for x in operands]
    return promoted(g, *operands)
