"""Tuples, calls, branches and loops."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from pomona.frontends.hlo.emit import Subgraph, needed, own_tensors
from pomona.frontends.hlo.program import Block, Op, Refusal
from pomona.frontends.hlo.translator import Translator, lowering
from pomona.frontends.hlo.values import Term, Value


@lowering("tuple", elementwise=True)
def make_tuple(g: Translator, op: Op, *parts: Any) -> tuple[Any, ...]:
    return parts


@lowering("get_tuple_element", elementwise=True)
def get_tuple_element(g: Translator, op: Op, parts: tuple[Any, ...]) -> Any:
    return parts[op["index"]]


@lowering("optimization_barrier", "mhlo.copy", "sdy.sharding_constraint", "sdy.reshard", elementwise=True)
def identity(g: Translator, op: Op, *operands: Any) -> list[Any]:
    return list(operands)


@lowering("call", "composite", elementwise=True)
def call(g: Translator, op: Op, *operands: Any) -> list[Any]:
    if op.callee not in g.module.functions:
        raise Refusal(f"the function {op.callee!r} has no body in this file")
    return g.run(g.module.functions[op.callee], operands)


@lowering("mhlo.fusion", elementwise=True)
def fusion(g: Translator, op: Op, *operands: Any) -> list[Any]:
    return g.run(op.regions[0], operands)


@lowering("if")
def if_else(g: Translator, op: Op, condition: Value) -> list[Any]:
    return _cond(g, condition, lambda: g.run(op.regions[0], []), lambda: g.run(op.regions[1], []))


@lowering("case")
def case(g: Translator, op: Op, index: Value) -> list[Any]:
    last = len(op.regions) - 1
    index = g.where(index < 0, last, index)  # out of range on either side means the last branch

    def among(low: int, high: int) -> list[Any]:
        if low == high:
            return g.run(op.regions[low], [])
        middle = (low + high) // 2
        return _cond(g, index <= middle, lambda: among(low, middle), lambda: among(middle + 1, high))

    return among(0, last)


def _cond(g: Translator, condition: Value, *branches: Callable[[], list[Any]]) -> list[Any]:
    if condition.scalar is not None:
        return branches[not condition.scalar]()
    results = []
    captured: dict[Term, None] = {}
    for branch in branches:
        with g.subgraph() as start:
            values, structure = pytree.tree_flatten(branch())
            results.append(own_tensors(g, values))
        captured |= _captured(results[-1], start)
    if not values:
        return pytree.tree_unflatten([], structure)
    operands = tuple(captured)
    arguments = (g.whole(condition), *(Subgraph(operands, result) for result in results), operands)
    return pytree.tree_unflatten(g.record(torch.ops.higher_order.cond, arguments, _fakes(g, values)), structure)


@lowering("while")
def while_loop(g: Translator, op: Op, *operands: Any) -> list[Any]:
    test, body = op.regions
    # What the body hands on untouched, such as the weights of a scan, need not be carried.
    changing = [i for i, (old, new) in enumerate(zip(body.parameters, body.returns, strict=True)) if old is not new]
    values, structure = pytree.tree_flatten([operands[i] for i in changing])
    if not values:
        raise Refusal("its body changes nothing, so it runs never or forever")

    def state(carried: Sequence[Value]) -> list[Any]:
        changed = dict(zip(changing, pytree.tree_unflatten(carried, structure), strict=True))
        return [changed.get(i, operand) for i, operand in enumerate(operands)]

    def part(block: Block, kept: Sequence[int]) -> tuple[list[Term], tuple[Term, ...], dict[Term, None]]:
        with g.subgraph() as start:
            parameters = [g.parameter(x.shape, x.dtype) for x in values]
            results = g.run(block, state(parameters))
            terms = own_tensors(g, pytree.tree_leaves([results[i] for i in kept]))
        return [x.term for x in parameters], terms, _captured(terms, start)

    test_parameters, (goes_on,), test_captured = part(test, [0])
    body_parameters, results, body_captured = part(body, changing)
    captured = tuple(test_captured | body_captured)
    graphs = Subgraph([*test_parameters, *captured], goes_on), Subgraph([*body_parameters, *captured], results)
    arguments = (*graphs, own_tensors(g, values), captured)
    return state(g.record(torch.ops.higher_order.while_loop, arguments, _fakes(g, values)))


def _captured(results: Sequence[Term], start: int) -> dict[Term, None]:
    """What a subgraph takes from around it. Constants belong to the whole program, whenever they were made."""
    return dict.fromkeys(term for term in needed(results, start) if term.serial < start or term.is_constant)


def _fakes(g: Translator, values: Sequence[Value]) -> tuple[torch.Tensor, ...]:
    return tuple(g.empty(x.shape, x.dtype) for x in values)
