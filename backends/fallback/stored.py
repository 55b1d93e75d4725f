"""Deals at lowering with what a backend cannot hold or compute, where that depends on stored tensors alone."""

from collections.abc import Collection
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node, map_arg

from pomona.backends.fx.nodes import COPYING_CASTS, aten, is_tensor, op_of, operand, overloads, val
from pomona.backends.passes import Rewriter, rule
from pomona.backends.passes.engine import ProgramPass
from pomona.backends.table import OperatorTable

MOST_GROWTH = 2**24  # Bytes that folding may add to a method, and that a sparse tensor may take once it is dense.

# With a dense operand in place of the sparse one, these give the same result.
_DENSE_FORMS = {
    **{op: op for op in overloads("mm", "bmm", "mv", "matmul", "addmm", "linear", "add.Tensor", "sub.Tensor")},
    aten._sparse_mm.default: aten.mm.default,
    aten._sparse_addmm.default: aten.addmm.default,
}


def _is_sparse(node: Node) -> bool:
    return is_tensor(node) and val(node).layout != torch.strided


def _dense_bytes(node: Node) -> int:
    return val(node).numel() * val(node).element_size()


def _folded(rewriter: Rewriter, node: Node) -> Node:
    if (name := rewriter.constants.name_for("folded", node)) not in rewriter.memo:
        rewriter.memo[name] = rewriter.store(name, rewriter.constants.value(node).to_dense().clone())
    return rewriter.memo[name]


@rule(None, exact=False)
def densify(rewriter: Rewriter, node: Node) -> Node | None:
    """A call that makes a dense result of sparse buffers of a modest size."""
    constants, sparse = rewriter.constants, [source for source in node.all_input_nodes if _is_sparse(source)]
    if not sparse or not is_tensor(node) or _is_sparse(node):
        return None

    def is_foldable(each: Node) -> bool:  # Another method may yet turn out to write a dense buffer.
        stored = (step for step in constants.recipe(each) or () if step.op == "placeholder")
        return constants.is_known(each) and _dense_bytes(each) <= MOST_GROWTH and all(map(_is_sparse, stored))

    if is_foldable(node):
        return rewriter.emit(aten.clone.default, _folded(rewriter, node))
    if op_of(node) not in _DENSE_FORMS or not all(map(is_foldable, sparse)):
        return None
    given: Any = node.args, node.kwargs
    args, kwargs = map_arg(given, lambda each: _folded(rewriter, each) if each in sparse else each)
    return rewriter.emit(_DENSE_FORMS[op_of(node)], *args, **kwargs)


class DensifyPass(ProgramPass):
    rules = (densify,)


@rule(COPYING_CASTS, exact=False)
def decode_float8(rewriter: Rewriter, node: Node) -> Node | None:
    """The weights stay one byte each, and look their values up in a table of all 256."""
    source, constants = operand(node), rewriter.constants
    if not (val(source).is_floating_point() and val(source).element_size() == 1 and constants.is_known(source)):
        return None
    if (name := constants.name_for("bytes", source)) not in rewriter.memo:
        rewriter.memo[name] = rewriter.store(name, constants.value(source).view(torch.uint8))
    if (kind := f"{val(source).dtype}_as_{val(node).dtype}") not in rewriter.memo:
        values = torch.arange(256, dtype=torch.uint8).view(val(source).dtype).to(val(node).dtype)
        rewriter.memo[kind] = rewriter.store(kind, values)
    return rewriter.emit(aten.index.Tensor, rewriter.memo[kind], [rewriter.cast(rewriter.memo[name], torch.int32)])


class DecodeFloat8Pass(ProgramPass):
    rules = (decode_float8,)


def fold_refused(program: ExportedProgram, refused: Collection[Node], table: OperatorTable) -> bool:
    """Compute now the refused calls that read only constants, while the file does not grow much. Says if any were."""
    if not refused:
        return False
    rewriter, room, folded = Rewriter(program.graph_module, program), MOST_GROWTH, False
    constants, results = (
        rewriter.constants,
        [item for node in refused for item in ([node] if is_tensor(node) else node.users)],
    )
    for node in sorted(filter(constants.is_known, results), reverse=True):  # The latest leaves the earlier ones unused.
        if not node.users or not is_tensor(node) or _is_sparse(node) or table.dtype_refusal(val(node)):
            continue
        sources = (step for step in constants.recipe(node) or () if step.op == "placeholder")
        growth = max(_dense_bytes(node) - sum(map(_dense_bytes, sources)), 0)
        if growth > room or not val(node).numel():
            continue
        rewriter.root = node
        try:
            constant = _folded(rewriter, node)
        except (IndexError, RuntimeError):  # The call raises, as it does in eager.
            continue
        is_result = program.graph.output_node() in node.users
        rewriter.replace(node, rewriter.emit(aten.clone.default, constant) if is_result else constant)
        room, folded = room - growth, True
    constants.drop_unused()
    return folded
