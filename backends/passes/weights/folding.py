"""Evaluates at lowering what depends only on constants."""

import torch
from torch.fx import Node

from pomona.backends.fx.nodes import EXPANDS, is_tensor, op_of, readers, val
from pomona.backends.passes.engine import ProgramPass, rule
from pomona.backends.passes.rewriter import Rewriter
from pomona.backends.private.of_torch import OpOverload

# A new constant is no larger than those that it frees, or else it is at most this many bytes.
SMALL_CONSTANT_BYTES = 1024
# A float vector may grow by this many bytes as it widens, as in Gemma's `1 + weight.float()`.
WIDENED_VECTOR_BYTES = 16 * 1024
# Folding goes in order, so a recipe grows only through nodes that did not pay. The limit keeps the time linear.
_MAX_RECIPE_NODES = 32


def _is_generated(node: Node) -> bool:
    """Whether `node` is a fill, a range or an expand, which a backend makes for nothing."""
    op = op_of(node)
    fills = isinstance(op, OpOverload) and (op._opname.startswith("new_") or op._opname.endswith("_like"))
    return fills or op in EXPANDS or not node.all_input_nodes


def _bytes(node: Node) -> int:
    return val(node).numel() * val(node).element_size()


def _pays(rewriter: Rewriter, node: Node, recipe: list[Node]) -> bool:
    dying = {node}
    for step in reversed(recipe[:-1]):
        if step.op != "placeholder" and dying.issuperset(readers(step)):
            dying.add(step)
    stored = [step for step in recipe if step.op == "placeholder"]
    freed = [step for step in stored if rewriter.constants.is_private(step, dying)]
    widens = val(node).ndim == 1 and any(
        val(step).is_floating_point() and val(step).shape == val(node).shape for step in freed
    )
    if _bytes(node) - sum(map(_bytes, freed)) <= (WIDENED_VECTOR_BYTES if widens else 0):
        return True
    # However small a weight is, it is neither unpacked nor kept twice.
    weights = [step for step in stored if rewriter.constants.holds_weights(step)]
    return _bytes(node) <= SMALL_CONSTANT_BYTES and all(val(node).numel() < val(step).numel() for step in weights)


@rule(None, exact=False)
def fold_constant(rewriter: Rewriter, node: Node) -> Node | None:
    constants = rewriter.constants
    if not constants.is_known(node) or not is_tensor(node) or _is_generated(node) or not val(node).numel():
        return None
    if constants.program is None or not readers(node) or rewriter.graph.output_node() in node.users:
        return None
    recipe = constants.recipe(node, _MAX_RECIPE_NODES)
    if recipe is None or not _pays(rewriter, node, recipe):
        return None
    # A program stores its constants row-major.
    with rewriter.mode:
        stored = torch.empty_like(val(node), memory_format=torch.contiguous_format)
    if not rewriter.tolerates(node, stored):
        return None
    folded = rewriter.store(constants.name_for("folded", node), constants.value(node))
    constants.note_derived(folded, recipe)
    return folded


class FoldConstantsPass(ProgramPass):
    """Replaces nodes that depend only on constants by their values, where the program does not grow for it."""

    rules = (fold_constant,)
