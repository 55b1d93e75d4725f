"""Decompose, node by node, whatever a backend does not take whole."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from executorch.exir.tracer import _default_decomposition_table
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.export import ExportedProgram
from torch.fx import traceback
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from pomona.backends import portable
from pomona.backends.table import OperatorTable
from pomona.backends.tags import reason_in


@functools.cache
def standard_decompositions() -> dict[Any, Callable[..., Any]]:
    """What ExecuTorch would decompose, and into what."""
    return dict(_default_decomposition_table().items())


def decompose(program: ExportedProgram, table: OperatorTable) -> ExportedProgram:
    """A program in which each node is accepted by `table`, or cannot be decomposed any further."""
    standard = standard_decompositions()
    special = (table.lowerings.keys() & standard.keys()) | table.decompositions.keys() | portable.REPAIRS.keys()
    routes = {op: functools.partial(_route, table, op) for op in special if isinstance(op, OpOverload)}
    return program.run_decompositions({**standard, **routes, torch.ops.aten.split_with_sizes.default: _split})


def _split(x: torch.Tensor, sizes: Sequence[Any], dim: int = 0) -> Any:
    """ExecuTorch's verifier takes the len() of a split's first part, which would freeze a dynamic size."""
    if all(isinstance(size, int) for size in (x.shape[0], *sizes)):
        return NotImplemented
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [torch.ops.aten.slice(x, dim, start, stop) for start, stop in ends]


def _route(table: OperatorTable, op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Expand one call while the graph is traced. NotImplemented keeps it whole."""
    stays_outside = reason_in(traceback.get_current_meta()) or table.dtype_refusal((args, kwargs))
    if not stays_outside and op in table.lowerings and _is_accepted(table, op, args, kwargs):
        return NotImplemented
    own = None if stays_outside and portable.has_kernel(op) else table.decompositions.get(op)
    for expand in (own, standard_decompositions().get(op), portable.REPAIRS.get(op)):
        if expand is not None and (result := expand(*args, **kwargs)) is not NotImplemented:
            return result
    return NotImplemented


def _is_accepted(table: OperatorTable, op: OpOverload, args: Any, kwargs: Any) -> bool:
    with disable_proxy_modes_tracing(), _disable_current_modes():
        args, kwargs = tree_map_only(FunctionalTensor, lambda t: torch._from_functional_tensor(t.elem), (args, kwargs))
        return table.refusal(op, args, kwargs, None) is None
