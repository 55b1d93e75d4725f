"""Decompose, node by node, whatever a backend does not take whole."""

import functools
from collections.abc import Callable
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

from pomona.backends.fallback import faults, portable, repairs
from pomona.backends.fx.tags import reason_in
from pomona.backends.table import OperatorTable


@functools.cache
def standard_decompositions() -> dict[Any, Callable[..., Any]]:
    """What ExecuTorch would decompose, and into what."""
    return dict(_default_decomposition_table().items())


def decompose(program: ExportedProgram, table: OperatorTable) -> ExportedProgram:
    """A program in which each node is accepted by `table`, or cannot be decomposed any further."""
    standard = standard_decompositions()
    special = {*(table.lowerings.keys() & standard.keys()), *table.decompositions, *faults.REPAIRS, *repairs.ALWAYS}
    routes = {op: functools.partial(_route, table, op) for op in special if isinstance(op, OpOverload)}
    return program.run_decompositions({**standard, **routes})


def _route(table: OperatorTable, op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Expand one call while the graph is traced. NotImplemented keeps it whole."""
    if op in repairs.ALWAYS and (result := repairs.ALWAYS[op](*args, **kwargs)) is not NotImplemented:
        return result
    stays_outside = reason_in(traceback.get_current_meta()) or table.dtype_refusal((args, kwargs))
    if not stays_outside and op in table.lowerings and _is_accepted(table, op, args, kwargs):
        return NotImplemented
    can_run = portable.can_run(op, args, kwargs)
    own = None if stays_outside and can_run else table.decompositions.get(op)
    for expand in (own, standard_decompositions().get(op), None if can_run else faults.REPAIRS.get(op)):
        if expand is not None and (result := expand(*args, **kwargs)) is not NotImplemented:
            return result
    return NotImplemented


def _is_accepted(table: OperatorTable, op: OpOverload, args: Any, kwargs: Any) -> bool:
    with disable_proxy_modes_tracing(), _disable_current_modes():
        args, kwargs = tree_map_only(FunctionalTensor, lambda t: torch._from_functional_tensor(t.elem), (args, kwargs))
        return table.refusal(op, args, kwargs, None) is None
