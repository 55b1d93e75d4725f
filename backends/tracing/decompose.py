"""Decompose, node by node, whatever a backend does not take whole."""

import functools
from collections.abc import Iterator
from typing import Any

from torch.export import ExportedProgram
from torch.fx import traceback

from pomona.backends import fallback
from pomona.backends.decompositions import OPTIONAL, PAIRS
from pomona.backends.decompositions.numerics.pairs import has_complex
from pomona.backends.fx.operators import graphs
from pomona.backends.fx.tags import reason_in
from pomona.backends.private.of_executorch import default_decompositions
from pomona.backends.private.of_torch import OpOverload, untraced
from pomona.backends.table import Args, Expansion, Kwargs, Operator, OperatorTable
from pomona.backends.tracing.distinct import run_decompositions


@functools.cache
def standard_decompositions() -> dict[Any, Expansion]:
    """What ExecuTorch would decompose, and into what."""
    return dict(default_decompositions().items())


def decompose(program: ExportedProgram, table: OperatorTable) -> ExportedProgram:
    """A program in which each node is accepted by `table`, or cannot be decomposed any further."""
    standard = standard_decompositions()
    special = {op for each in (fallback.EDGE, table, fallback.TABLE) for op in each.decompositions}
    special |= table.lowerings.keys() & standard.keys()
    nodes = [node for part in graphs(program.graph_module) for node in part.graph.nodes]
    special |= {node.target for node in nodes if str(node.target) in OPTIONAL.decompositions}
    if has_complex([node.meta.get("val") for node in nodes]):
        special |= PAIRS.decompositions.keys()
    routes = {op: functools.partial(_expand, table, op) for op in special if isinstance(op, OpOverload)}
    return run_decompositions(program, {**standard, **routes})


def _expand(table: OperatorTable, op: OpOverload, /, *args: object, **kwargs: object) -> object:
    """Expand one call while the graph is traced. NotImplemented keeps it whole."""
    for known in _sources(table, op, args, kwargs):
        if op in known and (result := known[op](*args, **kwargs)) is not NotImplemented:
            return result
    return NotImplemented


def _sources(table: OperatorTable, op: OpOverload, args: Args, kwargs: Kwargs) -> Iterator[dict[Operator, Expansion]]:
    """The decompositions that may expand this call, in the order in which they get their turn."""
    if op in PAIRS.decompositions and has_complex((args, kwargs)):
        yield PAIRS.decompositions
    yield fallback.EDGE.decompositions
    stays_outside = reason_in(traceback.get_current_meta()) or table.dtype_refusal((args, kwargs))
    if not stays_outside and op in table.lowerings and _is_accepted(table, op, args, kwargs):
        return
    cannot_run = fallback.TABLE.refusal(op, args, kwargs)
    if cannot_run or not stays_outside:
        yield table.decompositions
        yield {op: named} if (named := OPTIONAL.decompositions.get(str(op))) else {}
    yield standard_decompositions()
    if cannot_run:
        yield fallback.TABLE.decompositions


def _is_accepted(table: OperatorTable, op: OpOverload, args: Args, kwargs: Kwargs) -> bool:
    with untraced(args, kwargs) as (args, kwargs):
        return table.refusal(op, args, kwargs) is None
