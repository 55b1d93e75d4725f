"""Sizes and other Python numbers. They become expressions that the interpreter computes on the host."""

import math
import operator
from collections.abc import Callable

import sympy
import torch

from pomona.backends.mlx.ir.graph import Graph, floor_div, numel
from pomona.backends.mlx.ir.values import Number, Value
from pomona.backends.mlx.table import aten, lowering
from pomona.backends.private.of_torch import size_functions as functions
from pomona.backends.table import Operator


def _truth(x: Number) -> sympy.Basic:
    return sympy.Ne(x, 0) if isinstance(x, sympy.Expr) else sympy.sympify(x)


def _is_whole(*numbers: Number) -> bool:
    return all(sympy.sympify(number).is_integer for number in numbers)


_FUNCTIONS: dict[Operator, Callable[..., Number]] = {
    **{op: op for op in (operator.add, operator.sub, operator.mul, operator.neg, operator.pos, operator.abs)},
    operator.truediv: lambda a, b: (functions.IntTrueDiv if _is_whole(a, b) else functions.FloatTrueDiv)(a, b),
    operator.floordiv: floor_div,
    operator.mod: functions.PythonMod,
    operator.pow: lambda a, b: sympy.Pow(a, b) if _is_whole(a, b) else functions.FloatPow(a, b),
    operator.eq: sympy.Eq,
    operator.ne: sympy.Ne,
    operator.lt: sympy.Lt,
    operator.le: sympy.Le,
    operator.gt: sympy.Gt,
    operator.ge: sympy.Ge,
    operator.and_: lambda a, b: _truth(a) & _truth(b),
    operator.or_: lambda a, b: _truth(a) | _truth(b),
    torch.sym_not: lambda a: ~_truth(a),
    torch.sym_ite: lambda test, a, b: sympy.Piecewise((a, _truth(test)), (b, True)),
    torch.sym_min: functions.Min,
    torch.sym_max: functions.Max,
    torch.sym_sum: sum,
    torch.sym_float: functions.ToFloat,
    torch.sym_int: functions.TruncToInt,
    torch.sym_sqrt: functions.OpaqueUnaryFn_sqrt,
    math.trunc: functions.TruncToInt,
    math.floor: functions.FloorToInt,
    math.ceil: functions.CeilToInt,
    round: functions.RoundToInt,
}

for _op, _function in _FUNCTIONS.items():
    lowering(_op)(lambda g, *numbers, function=_function: function(*numbers))


@lowering(aten.sym_size.int)
def size(g: Graph, x: Value, dim: int) -> Number:
    return x.shape[dim]


@lowering(aten.sym_numel.default)
def element_count(g: Graph, x: Value) -> Number:
    return numel(x.shape)


@lowering(aten._local_scalar_dense.default)
def item(g: Graph, x: Value) -> Number:
    return _truth(g.item(x)) if x.dtype == torch.bool else g.item(x)


@lowering(aten._assert_scalar.default)
def assert_scalar(g: Graph, holds: Number, message: str) -> None:
    g.require(_truth(holds), message)


@lowering(aten.sym_constrain_range.default, aten.sym_constrain_range_for_size.default)
def constrain_range(g: Graph, number: Number, *, min: int | None = None, max: int | None = None) -> None:
    for bound, holds in ((min, sympy.Ge), (max, sympy.Le)):
        if bound is not None:
            g.require(holds(number, bound), f"A size of {{}} is outside the exported range {min} to {max}.", number)


@lowering(aten._assert_async.msg)
def assert_tensor(g: Graph, holds: Value, message: str) -> None:
    if holds.host_computable:  # The host can tell, with no wait for the GPU.
        g.require(_truth(g.item(g.cast(holds, torch.bool))), message)
    else:
        g.check(~g.cast(holds, torch.bool), message)
