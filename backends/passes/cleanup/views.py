"""Rules for chains of views and reshapes."""

from torch.fx import Node

from pomona.backends.fx.nodes import (
    MAY_COPY_VIEWS,
    RESHAPES,
    SIZED_VIEWS,
    arguments,
    is_copy,
    is_identity,
    is_reshape,
    op_of,
    operand,
    val,
)
from pomona.backends.fx.operators import aten
from pomona.backends.fx.shapes import is_contiguous, view_sizes
from pomona.backends.passes.engine import RulePass, rule
from pomona.backends.passes.rewriter import Rewriter


@rule(RESHAPES)
def merge_views(rewriter: Rewriter, node: Node) -> Node | None:
    inner = rewriter.producer(operand(node), RESHAPES)
    if inner is None or not is_reshape(node):
        return None
    op, inner_op, source = op_of(node), op_of(inner), operand(inner)
    # The number of elements is the same all along a chain, so a -1 keeps its meaning.
    sizes = list(arguments(node).values())[1] if op in SIZED_VIEWS else view_sizes(val(node).shape)
    if sizes is None:
        return None
    if is_copy(op) or is_copy(inner_op):
        return rewriter.emit(aten.view_copy.default, source, sizes, like=node if is_contiguous(val(node)) else None)
    if op not in MAY_COPY_VIEWS and inner_op not in MAY_COPY_VIEWS:
        return rewriter.emit(aten.view.default, source, sizes, like=node)
    # Reshaping a strided tensor in one step may give a view where two steps gave a copy.
    return rewriter.emit(aten.reshape.default, source, sizes, like=node if is_contiguous(val(source)) else None)


@rule(RESHAPES)
def drop_identity_view(rewriter: Rewriter, node: Node) -> Node | None:
    return operand(node) if is_identity(node) else None


class CollapseViewCopyPass(RulePass):
    """Merges each chain of views, reshapes, squeezes and unsqueezes into one view."""

    rules = (merge_views,)


class FuseViewCopyTransform(RulePass):
    """Merges chains of views, then drops the views that change nothing."""

    rules = (merge_views, drop_identity_view)
