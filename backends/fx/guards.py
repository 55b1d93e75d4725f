"""The conditions on sizes that export took for granted, as sympy expressions."""

import ast
import operator
import re
from collections.abc import Callable
from typing import Any, TypeAlias

import sympy
import torch
from torch.export import ExportedProgram

from pomona.backends.fx.programs import user_inputs
from pomona.backends.fx.sizes import SYMBOLIC, to_sympy
from pomona.backends.private.of_torch import bound_sympy
from pomona.backends.private.of_torch import size_functions as functions
from pomona.errors import PomonaError

Term: TypeAlias = Any  # What a part of a guard stands for: a nest of inputs, a fake tensor, a shape or a number.

_LAYOUT = re.compile(r"\.(stride|storage_offset)\(")  # A call's inputs are made dense.
_OPERATORS: dict[type | str, Callable[..., sympy.Basic]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Pow: operator.pow},
    **{ast.Div: operator.truediv, ast.FloorDiv: functions.FloorDiv, ast.Mod: functions.PythonMod},
    **{ast.Eq: sympy.Eq, ast.NotEq: sympy.Ne, ast.Lt: sympy.Lt, ast.LtE: sympy.Le, ast.Gt: sympy.Gt, ast.GtE: sympy.Ge},
    **{ast.And: sympy.And, ast.Or: sympy.Or, ast.Not: sympy.Not, ast.USub: operator.neg},
    **{"max": functions.Max, "min": functions.Min, "abs": sympy.Abs, "float": functions.ToFloat, "sqrt": sympy.sqrt},
    **{"floor": sympy.floor, "ceil": sympy.ceiling, "trunc": functions.TruncToInt, "round": functions.RoundToInt},
}


def conditions(exported: ExportedProgram, program: ExportedProgram) -> list[sympy.Basic]:
    """What `exported.module()` would check beyond each size's range, in the symbols of `program`, its lowered form."""
    inputs = [node.meta.get("val") for node in user_inputs(program)]
    # The text is what export itself assumed. The ShapeEnv loses that on saving, and gains more with each tracing.
    texts = [text for text in exported._guards_code if not _LAYOUT.search(text)]
    scope = {"L": _arguments(exported, inputs)} if texts else {}
    found = [_parse(text, scope) for text in texts]
    asserts = exported.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default)
    found += [node.args[0].meta["val"].node.expr for node in asserts if isinstance(node.args[0], torch.fx.Node)]
    return [each for each in dict.fromkeys(found) if not _always_holds(each, program)]


def _always_holds(condition: sympy.Basic, program: ExportedProgram) -> bool:
    try:
        return bound_sympy(condition, program.range_constraints).lower is sympy.true
    except (KeyError, AssertionError, NotImplementedError):  # It has no rule for this.
        return False


def _arguments(exported: ExportedProgram, inputs: list[Term]) -> dict[str, Term]:
    """The inputs under each name that a guard may have for them."""
    args, kwargs = exported.call_spec.in_spec.unflatten(inputs)
    call = exported.module_call_graph[0].signature
    named = dict(zip((call and call.forward_arg_names) or (), args, strict=False))
    starred: dict[str, list[Term]] = {}  # Export calls the items of *rest "rest_0" and so on.
    for name, value in named.items():
        starred.setdefault(name.rpartition("_")[0], []).append(value)
    return _Arguments({"flat_args": inputs, **starred, **named, **kwargs})


class _Arguments(dict[str, Term]):
    def __missing__(self, name: str) -> "_Arguments":
        return self  # The name of **kwargs.


def _parse(text: str, scope: dict[str, Term]) -> sympy.Basic:
    def read(node: ast.expr) -> Term:
        match node:
            case ast.Name(name):
                return scope[name]
            case ast.Constant(value):
                return value
            case ast.Subscript(base, key):
                return read(base)[read(key)]
            case ast.Attribute(base, name):
                return getattr(read(base), name)
            case ast.Call(ast.Attribute(base, "size")):
                return read(base).shape
            case ast.Call(ast.Name(name) | ast.Attribute(_, name), operands):
                return _OPERATORS[name.lstrip("_").removeprefix("sym_")](*map(number, operands))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return _OPERATORS[type(op)](number(left), number(right))
            case ast.BoolOp(op, operands):
                return _OPERATORS[type(op)](*map(number, operands))
            case ast.UnaryOp(op, operand):
                return _OPERATORS[type(op)](number(operand))
            case ast.IfExp(test, then, otherwise):
                return sympy.Piecewise((number(then), number(test)), (number(otherwise), True))
        raise KeyError(node)

    def number(node: ast.expr) -> sympy.Basic:
        value = read(node)
        return sympy.sympify(to_sympy(value) if isinstance(value, SYMBOLIC) else value, strict=True)

    try:
        return number(ast.parse(text, mode="eval").body)
    except (LookupError, AttributeError, sympy.SympifyError) as error:
        raise PomonaError(
            f"Export assumed that {text}, which a call cannot be checked against. Export those sizes as static."
        ) from error
