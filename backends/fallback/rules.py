"""Rules that carry a graph through torch's tracing and ExecuTorch's edge pipeline with its meaning intact."""

import operator
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.attention.flex_attention  # Defines its operator.
from torch.fx import Interpreter, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true
from torch.utils._pytree import tree_leaves

from pomona.backends.decompositions.layers.attention import flex_attention
from pomona.backends.decompositions.layers.recurrences import LOOPS, scan
from pomona.backends.decompositions.numerics.pairs import has_complex
from pomona.backends.fx.effects import written
from pomona.backends.fx.nodes import (
    MAYBE_IDENTITIES,
    METADATA_ASSERT,
    PERMUTES,
    SIZED_VIEWS,
    TRANSPOSES,
    arguments,
    aten,
    is_tensor,
    op_of,
    operand,
    overloads,
    val,
    with_copies,
)
from pomona.backends.fx.operators import bodies, example_arguments
from pomona.backends.fx.sizes import to_sympy
from pomona.backends.passes import Rewriter, Rule, rule
from pomona.backends.private.of_torch import OpOverload
from pomona.backends.table import Operator

_SCALAR_FORMS: dict[Operator, Operator] = {
    aten.add.Tensor: aten.add.Scalar,
    aten.sub.Tensor: aten.sub.Scalar,
    aten.mul.Tensor: aten.mul.Scalar,
    aten.div.Tensor: aten.div.Scalar,
    aten.div.Tensor_mode: aten.div.Scalar_mode,
}


@rule({METADATA_ASSERT}, required=True)
def drop_metadata_check(rewriter: Rewriter, node: Node) -> Node:
    """Tracing has already settled it, and as an extra user it would hide patterns from the fusions."""
    rewriter.graph.erase_node(node)
    return node


@rule({aten.std_mean.dim}, required=True)
def name_correction(rewriter: Rewriter, node: Node) -> Node:
    """With dynamic sizes, torch cannot trace the overload that takes `unbiased`."""
    given = arguments(node)
    node.target, node.args = aten.std_mean.correction, (operand(node), given["dim"])
    node.kwargs = {"correction": int(given["unbiased"]), "keepdim": given["keepdim"]}
    return node


@rule({aten.pdist.default}, required=True)
def keep_pdist_whole(rewriter: Rewriter, node: Node) -> Node:
    """torch's own decomposition fixes a dynamic number of rows."""
    rows = rewriter.emit(aten.contiguous.default, operand(node))
    node.target, node.args, node.kwargs = aten._pdist_forward.default, (rows, arguments(node)["p"]), {}
    return node


@rule({aten.sym_stride.int}, required=True)
def multiply_sizes(rewriter: Rewriter, node: Node) -> Node | None:
    """Tracing reads a size such as `4 * n` from a stride that happens to equal it, and no runtime has strides."""
    x, factor, axes = operand(node), to_sympy(val(node)), list[int]()
    for axis, size in enumerate(map(to_sympy, val(x).shape)):
        if not isinstance(size, int) and (factor / size).as_numer_denom()[1] == 1:
            factor, axes = factor / size, [*axes, axis]
    if not axes or not factor.is_Integer:
        return None
    product: Any = int(factor)
    for axis in axes:
        product = rewriter.emit(operator.mul, rewriter.emit(aten.sym_size.int, x, axis), product)
    rewriter.replace(node, product)
    return node


@rule(overloads("copy_"), required=True)
def separate_written_value(rewriter: Rewriter, node: Node) -> Node | None:
    """torch cannot functionalize a program that copies one value into two buffers, so give each its own."""
    source = node.args[1]
    if not isinstance(source, Node):
        return None
    may_be_state = written(source) or (source.op == "placeholder" and len(source.users) > 1)
    if not may_be_state and sum(op_of(user) is aten.copy_.default for user in source.users) < 2:
        return None
    node.update_arg(1, rewriter.emit(aten.clone.default, source, like=source))
    return node


@rule(TRANSPOSES | PERMUTES, required=True)
def copy_transposed_result(rewriter: Rewriter, node: Node) -> Node | None:
    """torch compares a returned view's sizes with its base's, and so ties two sizes that are equal in the example."""
    output = rewriter.graph.output_node()
    if output not in node.users or sum(not isinstance(size, int) for size in val(node).shape) < 2:
        return None
    output.prepend(copy := rewriter.emit(aten.clone.default, node, like=node))
    output.replace_input_with(node, copy)
    return node


@rule({*LOOPS, torch.ops.higher_order.scan}, required=True)
def make_loop(rewriter: Rewriter, node: Node) -> Node | None:
    """Have the node call a Python function, which the next tracing goes through."""
    if node.target not in LOOPS and not has_complex(example_arguments(node)):
        return None
    expand, steps = LOOPS.get(node.target, scan), [Interpreter(body).run for body in bodies(node)]

    def loop(*args: object) -> object:
        return expand(*steps, *args)

    node.target, node.args = loop, node.args[len(steps) :]  # torch would take a body here for a weight.
    return node


@rule({torch.ops.higher_order.flex_attention}, required=True)
def write_out_flex_attention(rewriter: Rewriter, node: Node) -> Node:
    """As for a loop. Like eager's unfused form, it reads a block mask only through its function."""
    score_mod, mask_mod = (Interpreter(body).run for body in bodies(node))
    query, key, value, _, _, scale, _, *captured = node.args

    def attention(*args: Any) -> object:
        return flex_attention(score_mod, mask_mod, *args)

    node.target, node.args = attention, (query, key, value, scale, *captured)
    return node


@rule(None, required=True)
def separate_data_readers(rewriter: Rewriter, node: Node) -> Node | None:
    """torch remembers what it read from a tensor. So two calls that each name a size or a number need two tensors."""
    if not node.meta.get("unbacked_bindings") or not isinstance(node.target, OpOverload):
        return None
    sources = filter(is_tensor, node.all_input_nodes)
    shared = [x for x in sources if any(user < node and user.meta.get("unbacked_bindings") for user in x.users)]
    for source in shared:
        node.replace_input_with(source, rewriter.emit(aten.clone.default, source))
    return node if shared else None


@rule(None, required=True)
def let_few_boxes_survive(rewriter: Rewriter, node: Node) -> Node | None:
    """torchvision tells export that `nms` keeps at least 2 boxes. Its decomposition finds the count anew."""
    if str(node.target) != "torchvision.nms.default" or not node.meta.pop("unbacked_bindings", None):
        return None
    count = to_sympy(val(node).shape[0])
    for check in rewriter.graph.find_nodes(op="call_function", target=aten._assert_scalar.default):
        test = check.args[0]
        if op_of(test) is operator.ge and test.args[1] == 2 and to_sympy(val(test.args[0])) == count:
            rewriter.graph.erase_node(check)
    return node


@rule(overloads("_to_copy"), required=True)
def drop_copy_hint(rewriter: Rewriter, node: Node) -> Node | None:
    """`non_blocking` means nothing on one device, and the portable kernel rejects it."""
    if "non_blocking" not in node.kwargs:
        return None
    node.kwargs = {key: value for key, value in node.kwargs.items() if key != "non_blocking"}
    return node


@rule(with_copies("as_strided"), required=True)
def root_strided_view(rewriter: Rewriter, node: Node) -> Node | None:
    """`as_strided` reads the storage behind a view, which is gone once ExecuTorch has made views into copies."""
    source, size, stride, offset = arguments(node).values()
    base = source
    while (base.target is operator.getitem and _is_view(operand(base))) or _is_view(base):
        base = operand(base)
    if base is source and offset is not None:
        return None
    node.args, node.kwargs = (base, size, stride, val(source).storage_offset() if offset is None else offset), {}
    return node


def _is_view(node: Node) -> bool:
    """Some views, such as `reshape` and `contiguous`, copy when they have to."""
    if not isinstance(node.target, OpOverload) or not node.target.is_view:
        return False
    return tree_leaves(val(node))[0].untyped_storage() is val(operand(node)).untyped_storage()


@rule(overloads("select.int", "select_scatter"), required=True)
def index_by_tensor(rewriter: Rewriter, node: Node) -> Node | None:
    """Export reads a rank-0 index out as a number. That waits for the GPU, and ExecuTorch cannot retrace it."""
    x, *source, dim, index = arguments(node).values()
    if not isinstance(index, Node) or not has_free_unbacked_symbols(val(index)):
        return None
    is_read = op_of(index) in overloads("item", "_local_scalar_dense") and not val(operand(index)).dim()
    tensor = operand(index) if is_read else rewriter.emit(aten.scalar_tensor.default, index, dtype=torch.int64)
    indices = [*[None] * (dim % val(x).dim()), tensor]
    node.target, node.args = aten.index_put.default if source else aten.index.Tensor, (x, indices, *source)
    node.meta.pop("unbacked_bindings", None)
    if not index.users:
        rewriter.graph.erase_node(index)
    return node


@rule({*_SCALAR_FORMS, *_SCALAR_FORMS.values()}, required=True)
def keep_scalar_exact(rewriter: Rewriter, node: Node) -> Node | None:
    """ExecuTorch turns a number that stands for a tensor into float32, and then into the other operand's type.

    That rounds `float64 + 0.1` and makes `half * 1e5` infinite. It leaves the Scalar overloads alone.
    """
    before, dtype = (node.target, node.args[0]), val(node).dtype
    if not is_tensor(operand(node)):  # As in `1 - x`, which has no Scalar overload.
        node.update_arg(0, rewriter.emit(aten.scalar_tensor.default, operand(node), dtype=dtype))
    if not is_tensor(node.args[1]):  # The Scalar kernels do not promote, as `int + 0.5` needs.
        node.target = _SCALAR_FORMS.get(node.target, node.target)
        node.update_arg(0, rewriter.cast(operand(node), dtype))
    return None if (node.target, node.args[0]) == before else node


@rule(SIZED_VIEWS, required=True)
def copy_viewed_operand(rewriter: Rewriter, node: Node) -> Node | None:
    """In the body of a `scan` or a `map`, ExecuTorch points a view of an operand at memory that nothing fills."""
    source = operand(node)
    while op_of(source) in MAYBE_IDENTITIES and op_of(source) is not aten.clone.default:  # It may drop these.
        source = operand(source)
    if not rewriter.is_nested or source.op != "placeholder":
        return None
    node.update_arg(0, rewriter.contiguous_copy(operand(node)))
    return node


def guard_floor_divisions(outside: Collection[Node]) -> Rule:
    """The portable kernel ends the process for the lowest integer over -1, where eager wraps around.

    Negating both operands there gives eager's result. As a repair this would expand its own division forever.
    """
    pending = set(outside)

    def guard(rewriter: Rewriter, node: Node) -> Node | None:
        if node not in pending:
            return None
        pending.remove(node)
        (x, given), dtype = node.args, val(node).dtype
        divisor = rewriter.emit(
            aten._to_copy.default if is_tensor(given) else aten.scalar_tensor.default, given, dtype=dtype
        )
        one = rewriter.emit(aten.scalar_tensor.default, 1, dtype=dtype)
        sign = rewriter.emit(aten.where.self, rewriter.emit(aten.eq.Scalar, divisor, -1), divisor, one)
        node.target = aten.div.Tensor_mode
        node.args = tuple(rewriter.emit(aten.mul.Tensor, each, sign) for each in (x, divisor))
        return node

    return Rule({node.target for node in outside}, guard, required=True)


def may_divide_by_minus_one(node: Node) -> bool:
    if node.kwargs.get("rounding_mode") != "floor" or val(node).dtype not in (torch.int32, torch.int64):
        return False
    (_, divisor), _ = example_arguments(node)
    return isinstance(divisor, torch.Tensor) or not statically_known_true(divisor != -1)
