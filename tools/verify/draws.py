"""Checking a model that draws random numbers, which no two calls agree on."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from pomona.backends.decompositions import SHARED, draws
from pomona.backends.fx.effects import is_draw
from pomona.backends.fx.operators import graphs
from pomona.backends.partition.plan import with_bodies
from pomona.backends.table import is_seeded
from pomona.backends.tracing.decompose import standard_decompositions

_PRIME = 32749  # Its square fits in 32 bits.


def with_fixed_draws(program: ExportedProgram) -> ExportedProgram:
    """The program with a fixed scatter of numbers in place of each draw, so that its values can be compared."""
    used = {node.target for part in graphs(program.graph_module) for node in part.graph.nodes if is_draw(node)}
    if not used:
        return program
    serials = itertools.count(1)

    def fixed(size: Sequence[int], **options: Any) -> Tensor:
        if draws.in_float32(size, **options):
            return draws.rand(size, **options)
        places = (torch.arange(math.prod(size), dtype=torch.int32) + 1013 * next(serials)) % _PRIME
        return ((places * places % _PRIME * 7919 % _PRIME).float() / 2**15).view(size)

    table = {op: form for op, form in standard_decompositions().items() if op in used}
    table |= {op: form for op, form in SHARED.decompositions.items() if is_seeded(op)}
    return program.run_decompositions(table | {torch.ops.aten.rand.default: fixed})


def drawn_outputs(program: ExportedProgram) -> list[bool]:
    """Which results may depend on a draw. If the state does, all of them may."""
    program, drawn = program.run_decompositions({}), set[Node]()
    for node in program.graph.nodes:
        if any(map(is_draw, with_bodies(node))) or not drawn.isdisjoint(node.all_input_nodes):
            drawn.add(node)
    results = zip(program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True)
    flags = [(spec.kind == OutputKind.USER_OUTPUT, result in drawn) for spec, result in results]
    is_in_state = any(is_drawn for is_output, is_drawn in flags if not is_output)
    return [is_drawn or is_in_state for is_output, is_drawn in flags if is_output]


def as_drawn(actual: object, expected: object) -> object:
    """`expected`, if `actual` could be another draw of it. Otherwise `actual`, which then fails to compare."""
    if not isinstance(actual, Tensor) or not isinstance(expected, Tensor):
        return expected
    is_alike = (actual.dtype, actual.ndim) == (expected.dtype, expected.ndim)
    return expected if is_alike and (actual.isfinite().all() or not expected.isfinite().all()) else actual
