"""Rewrites that carry a graph through ExecuTorch's edge pipeline with its meaning intact."""

import operator
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, TensorArgument
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from pomona.backends.fx.operators import functional, graphs, shielded
from pomona.backends.fx.programs import constants, placeholders
from pomona.backends.fx.tags import do_not_delegate
from pomona.backends.partition.decompose import standard_decompositions
from pomona.backends.partition.plan import calls, is_scalar, with_bodies
from pomona.backends.passes import AtenToDialectPass, DialectNodeSpec

aten = torch.ops.aten

_SCALAR_FORMS = {
    aten.add.Tensor: aten.add.Scalar,
    aten.sub.Tensor: aten.sub.Scalar,
    aten.mul.Tensor: aten.mul.Scalar,
    aten.div.Tensor: aten.div.Scalar,
    aten.div.Tensor_mode: aten.div.Scalar_mode,
}


def every_call(program: ExportedProgram) -> list[Node]:
    return [node for part in graphs(program.graph_module) for node in calls(part.graph)]


def drop_metadata_checks(program: ExportedProgram) -> None:
    """Tracing has already settled these, and as extra users they would hide patterns from the fusions."""
    for node in every_call(program):
        if node.target is aten._assert_tensor_metadata.default:
            node.graph.erase_node(node)


def drop_copy_hints(program: ExportedProgram) -> None:
    """`non_blocking` means nothing on one device, and the portable kernel rejects it."""
    for node in every_call(program):
        if node.target is aten._to_copy.default:
            node.kwargs = {key: value for key, value in node.kwargs.items() if key != "non_blocking"}


def root_strided_views(program: ExportedProgram) -> None:
    """`as_strided` reads the storage behind a view, which is gone once ExecuTorch has made views into copies."""
    for node in every_call(program):
        if functional(node.target) is aten.as_strided.default:
            source, size, stride, *offset = node.args
            base: Any = source
            while (base.target is operator.getitem and _is_view(base.args[0])) or _is_view(base):
                base = base.args[0]
            given = offset[0] if offset else node.kwargs.get("storage_offset")
            if given is None:
                given = source.meta["val"].storage_offset()  # type: ignore[union-attr]
            node.args, node.kwargs = (base, size, stride, given), {}


def _is_view(node: Any) -> bool:
    return isinstance(node.target, OpOverload) and node.target.is_view and _shares_storage(node, node.args[0])


def _shares_storage(node: Node, source: Any) -> bool:
    """Some views, such as `reshape` and `contiguous`, copy when they have to."""
    return tree_leaves(node.meta["val"])[0].untyped_storage() is source.meta["val"].untyped_storage()


def index_by_tensor(program: ExportedProgram) -> None:
    """Export reads a rank-0 index out as a number. That waits for the GPU, and ExecuTorch cannot retrace it."""
    for node in every_call(program):
        if node.target not in (aten.select.int, aten.select_scatter.default):
            continue
        arguments: Any = node.args
        x, *source, dim, index = arguments
        if isinstance(index, Node) and has_free_unbacked_symbols(index.meta["val"]):
            read: Any = index.args[0] if index.target in (aten.item.default, aten._local_scalar_dense.default) else None
            tensor = read if read and not read.meta["val"].dim() else _scalar_tensor(node, index, torch.int64)
            indices = [*[None] * (dim % x.meta["val"].dim()), tensor]
            node.target, node.args = aten.index_put.default if source else aten.index.Tensor, (x, indices, *source)
            node.meta.pop("unbacked_bindings", None)
            if not index.users:
                node.graph.erase_node(index)


def keep_scalars_exact(program: ExportedProgram) -> None:
    """ExecuTorch turns a number that stands for a tensor into float32, and then into the other operand's type.

    That rounds `float64 + 0.1` and makes `half * 1e5` infinite. It leaves the Scalar overloads alone.
    """
    for node in every_call(program):
        if node.target in _SCALAR_FORMS:
            if not _is_tensor(node.args[0]):  # As in `1 - x`, which has no Scalar overload.
                node.update_arg(0, _scalar_tensor(node, node.args[0], node.meta["val"].dtype))
            if not _is_tensor(node.args[1]):
                node.target = _SCALAR_FORMS[node.target]
        if node.target in _SCALAR_FORMS.values():  # Their portable kernels do not promote, as `int + 0.5` needs.
            _cast_operand(node)


def _cast_operand(node: Node) -> None:
    operand: Any = node.args[0]
    dtype = node.meta["val"].dtype
    if operand.meta["val"].dtype != dtype:
        node.update_arg(0, _insert(node, aten._to_copy.default, operand, dtype=dtype))


def _scalar_tensor(user: Node, number: Any, dtype: torch.dtype) -> Node:
    return _insert(user, aten.scalar_tensor.default, number, dtype=dtype)


def _insert(user: Node, op: OpOverload, *args: Any, **kwargs: Any) -> Node:
    """A new call just before `user`, with its source line and its tags."""
    with user.graph.inserting_before(user):
        node = user.graph.call_function(op, args, kwargs)
    with user.meta["val"].fake_mode, enable_python_dispatcher():
        value = op(*map_arg(args, lambda source: source.meta["val"]), **kwargs)
    node.meta = {**user.meta, "val": value, "unbacked_bindings": {}}
    return node


def guard_floor_divisions(outside: Iterable[tuple[Node, str]]) -> bool:
    """The portable kernel ends the process for the lowest integer over -1, where eager wraps around.

    Negating both operands there gives eager's result. `outside` has each node with its reason. True if any changed.
    """
    risky = [(node, reason) for node, reason in outside if _may_divide_by_minus_one(node)]
    for node, reason in risky:
        do_not_delegate(node, reason)
        dtype = node.meta["val"].dtype
        x, given = node.args
        convert = aten._to_copy.default if _is_tensor(given) else aten.scalar_tensor.default
        divisor = _insert(node, convert, given, dtype=dtype)
        negates = _insert(node, aten.eq.Scalar, divisor, -1)
        sign = _insert(node, aten.where.self, negates, divisor, _scalar_tensor(node, 1, dtype))
        node.target = aten.div.Tensor_mode
        node.args = tuple(_insert(node, aten.mul.Tensor, each, sign) for each in (x, divisor))
    return bool(risky)


def _may_divide_by_minus_one(node: Node) -> bool:
    if node.kwargs.get("rounding_mode") != "floor" or node.meta["val"].dtype not in (torch.int32, torch.int64):
        return False
    divisor: Any = node.args[1]
    return _is_tensor(divisor) or not statically_known_true(map_arg(divisor, lambda n: n.meta["val"]) != -1)


def _is_tensor(argument: Any) -> bool:
    return isinstance(argument, Node) and not is_scalar(argument)


def separate_written_values(program: ExportedProgram) -> None:
    """torch cannot functionalize a program that copies one value into two buffers, so give each its own."""
    writes = program.graph.find_nodes(op="call_function", target=aten.copy_.default)
    sources = Counter(write.args[1] for write in writes)
    for write in writes:
        source = write.args[1]
        if isinstance(source, Node) and sources[source] > 1:
            with program.graph.inserting_before(write):
                copy = program.graph.call_function(aten.clone.default, (source,))
            copy.meta = {**write.meta, "val": source.meta["val"]}
            write.update_arg(1, copy)


def give_buffers_own_writers(program: ExportedProgram) -> None:
    """A delegate can hold a buffer only if it reads it, and makes a new value that serves nothing else."""
    buffers = {name: node for node, name in placeholders(program, InputKind.BUFFER).items()}
    output = program.graph.output_node()
    values = list(output.args[0])
    for index, spec in enumerate(program.graph_signature.output_specs):
        if spec.kind == OutputKind.BUFFER_MUTATION:
            buffer, value = buffers[spec.target], values[index]
            if value.op == "placeholder" or values.count(value) > 1 or not buffer.users:
                with program.graph.inserting_before(output):
                    values[index] = program.graph.call_function(shielded(aten.copy.default), (buffer, value))
                values[index].meta = {"val": buffer.meta["val"], "nn_module_stack": {}}
                spec.arg = TensorArgument(values[index].name)
    output.args = (tuple(values),)


def drop_unused_tensors(program: ExportedProgram) -> None:
    """ExecuTorch would store a buffer that nothing reads, such as the second name of a tied one."""
    unused = {node: name for node, name in constants(program).items() if not node.users}
    names = {node.name for node in unused}
    specs = program.graph_signature.input_specs
    specs[:] = [spec for spec in specs if spec.arg.name not in names]
    for node, name in unused.items():
        program.graph.erase_node(node)
        program.state_dict.pop(name, None)
        program.constants.pop(name, None)
    program.graph_module.recompile()


def shield(program: ExportedProgram, claimed: Iterable[Node]) -> None:
    """Hide the claimed ATen operators that the edge dialect would reject for being outside Core ATen."""
    foreign = {inner for node in claimed for inner in with_bodies(node) if _is_foreign(inner)}

    class ShieldPass(AtenToDialectPass):
        pass

    def substitute(node: Node, _: AtenToDialectPass) -> DialectNodeSpec | None:
        return DialectNodeSpec(shielded(node.target), node.args, node.kwargs) if node in foreign else None

    for op in {node.target for node in foreign}:
        ShieldPass.register_dialect_substitution(op)(substitute)
    ShieldPass(program)(program.graph_module)


def _is_foreign(node: Node) -> bool:
    op = node.target
    if not isinstance(op, OpOverload) or op.namespace != "aten" or op.is_view or is_scalar(node):
        return False
    known = torch.Tag.core in op.tags or torch.Tag.view_copy in op.tags or op in standard_decompositions()
    return not known and bool(op._schema.returns)
