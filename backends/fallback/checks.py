"""Keeps a model's own checks alive outside a delegate, where ExecuTorch would drop them."""

import operator
from collections.abc import Mapping

import torch
from executorch.exir.passes.executorch_prim_ops_registry import is_sym_op
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from pomona.backends.fallback.kernels import CHECK
from pomona.backends.fx.nodes import aten, is_tensor, operand, val
from pomona.backends.fx.tags import do_not_delegate
from pomona.backends.passes import Rewriter, Rule

# ExecuTorch has these only for tensors.
_LOGIC: dict[object, object] = {operator.and_: aten.logical_and.default, operator.or_: aten.logical_or.default}


def is_check_of_data(node: Node) -> bool:
    """A check of the inputs' sizes is left out, as the method's signature has it. So is that a size is not negative."""
    if node.target is not aten._assert_scalar.default:
        return node.target is aten._assert_async.msg
    test = operand(node)
    if not isinstance(test, Node) or not has_free_unbacked_symbols(val(test)) or not _is_computable(test):
        return False
    return not (test.target is operator.ge and test.args[1] == 0 and operand(test).target is aten.sym_size.int)


def _is_computable(node: Node) -> bool:
    if is_tensor(node) or node.op == "placeholder":
        return True
    known = is_sym_op(node.target) or node.target in (operator.ne, aten.item.default, *_LOGIC)
    return known and all(map(_is_computable, node.all_input_nodes))


def run_checks(outside: Mapping[Node, str]) -> Rule:
    """Have our own kernel make these checks. Each comes with the reason why it is outside."""
    pending = dict(outside)

    def run(rewriter: Rewriter, node: Node) -> Node | None:
        if node not in pending:
            return None
        test, message = operand(node), node.args[1]
        rewriter.emit(CHECK, rewriter.cast(_as_tensor(rewriter, test), torch.bool), message)
        reason = pending.pop(node)
        for each in rewriter.fresh:
            do_not_delegate(each, reason)
        if is_tensor(test):  # Tracing needs the other kind, for what it says of a size.
            rewriter.graph.erase_node(node)
        return node

    return Rule({node.target for node in outside}, run, required=True)


def _as_tensor(rewriter: Rewriter, test: Node) -> Node:
    if is_tensor(test):
        return test
    if test.target in _LOGIC:
        return rewriter.emit(_LOGIC[test.target], *(_as_tensor(rewriter, each) for each in test.all_input_nodes))
    if test.target is operator.ne:
        return rewriter.emit(aten.logical_not.default, _as_tensor(rewriter, rewriter.emit(operator.eq, *test.args)))
    return rewriter.emit(aten.scalar_tensor.default, test, dtype=torch.bool)
