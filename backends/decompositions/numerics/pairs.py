"""Operators on complex tensors, as operators on their real and imaginary parts.

Each reads its operands through `view_as_real` and ends in `pomona::as_complex`. Those cancel from one operator to the
next, so a complex tensor is left only where it enters or leaves the model.
"""

import functools
import math
import operator
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from pomona.backends.decompositions.arithmetic import hypot
from pomona.backends.decompositions.registry import aten
from pomona.backends.fx.nodes import by_name
from pomona.backends.table import Expansion, OperatorTable, overloads

Operand: TypeAlias = Tensor | complex

PAIRS = OperatorTable("The table of complex operators")  # Asked only about a call with something complex in it.
in_pairs = PAIRS.decomposition


def has_complex(values: object) -> bool:
    kinds = (getattr(leaf, "dtype", leaf) for leaf in tree_leaves(values))
    return any(isinstance(kind, complex) or (isinstance(kind, torch.dtype) and kind.is_complex) for kind in kinds)


def parts(z: Operand, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    """Of a tensor or a number, complex or not. `dtype` is the complex type to convert it to."""
    real = dtype and dtype.to_real()
    if not isinstance(z, Tensor):
        a, b = (z.real, z.imag) if isinstance(z, complex) else (z, 0)
        return torch.scalar_tensor(a, dtype=real), torch.scalar_tensor(b, dtype=real)
    re, im = (torch.view_as_real(z)[..., place] for place in (0, 1)) if z.is_complex() else (z, torch.zeros_like(z))
    return (re.to(real), im.to(real)) if real else (re, im)


def joined(re: Tensor, im: Tensor) -> Tensor:
    return torch.view_as_complex(torch.cat([part[..., None] for part in torch.broadcast_tensors(re, im)], -1))


def _both(x: Operand, y: Operand) -> tuple[Tensor, ...]:
    dtype = torch.result_type(x, y)
    return *parts(x, dtype), *parts(y, dtype)


def _each_part(op: Any, *args: object, **kwargs: object) -> object:
    """An operator that only moves or adds elements treats the two parts alike."""
    numbers = {each.name for each in op._schema.arguments if str(each.type) == "number"}

    def part(name: str, place: int, value: Any) -> object:
        if isinstance(value, torch.dtype):
            return value.to_real()
        if isinstance(value, Tensor) and name not in ("index", "indices", "condition", "mask"):
            return parts(value)[place]
        if name in numbers:
            return (value.real, value.imag)[place] if isinstance(value, complex) else (value, 0)[place]
        return value

    given = by_name(op, args, kwargs)
    if getattr(given.get("dtype"), "is_complex", True) is False or given.get("alpha", 1) != 1:
        return NotImplemented
    given.pop("alpha", None)
    names = list(given)[: len(args)] + [name for name in kwargs if name in given]
    results = []
    for place in (0, 1):
        values = [tree_map(functools.partial(part, name, place), given[name]) for name in names]
        results.append(op(*values[: len(args)], **dict(zip(names[len(args) :], values[len(args) :], strict=True))))
    return tree_map(joined, *results)


_LINEAR = """
    alias clone detach lift_fresh_copy view.default _unsafe_view permute expand squeeze.dims unsqueeze slice.Tensor
    select.int split_with_sizes flip cat constant_pad_nd slice_scatter select_scatter index_select gather
    index_put index_add index_copy scatter.src scatter.value scatter_add where.self neg sum.dim_IntList mean cumsum full
    full_like scalar_tensor empty.memory_format empty_strided embedding unfold unfold_copy diagonal.default
    diagonal_copy diagonal_scatter repeat take masked_scatter reflection_pad1d replication_pad1d
"""
for _name in _LINEAR.split():
    for _op in overloads(operator.attrgetter(_name)(aten)):
        in_pairs(_op)(functools.partial(_each_part, _op))


@in_pairs(aten.index.Tensor)
def index(z: Tensor, indices: list[Tensor | None]) -> Tensor:
    """Both parts at once, so that a mask gives them one length."""
    return joined(*aten.index(torch.view_as_real(z), indices).unbind(-1))


def _product(op: Expansion, x: Operand, y: Operand) -> Tensor:
    a, b, c, d = _both(x, y)
    if not has_complex(y):
        return joined(op(a, c), op(b, c))
    if not has_complex(x):
        return joined(op(a, c), op(a, d))
    return joined(op(a, c) - op(b, d), op(a, d) + op(b, c))


for _op, _function in ((aten.mul, torch.mul), (aten.mm.default, torch.mm), (aten.bmm.default, torch.bmm)):
    in_pairs(_op)(functools.partial(_product, _function))


@in_pairs(aten.add)
def add(x: Operand, y: Operand, alpha: complex = 1) -> Tensor:
    a, b, c, d = _both(x, y if alpha in (1, -1) else y * alpha)
    return joined(a - c, b - d) if alpha == -1 else joined(a + c, b + d)


@in_pairs(aten.eq)
def equal(x: Operand, y: Operand) -> Tensor:
    a, b, c, d = _both(x, y)
    return (a == c) & (b == d)


@in_pairs(aten.div.Tensor, aten.div.Scalar)
def divide(x: Operand, y: Operand) -> Tensor:
    a, b, c, d = _both(x, y)
    if not has_complex(y):
        return joined(a / c, b / c)
    largest = c.abs().maximum(d.abs())  # Dividing by it keeps the squares in range.
    c, d = (c / largest).where(largest != 0, 1), (d / largest).where(largest != 0, 0)
    size = (c * c + d * d) * largest
    return joined((a * c + b * d) / size, (b * c - a * d) / size)


@in_pairs(aten.exp)
def exp(z: Tensor) -> Tensor:
    a, b = parts(z)
    return joined(a.exp() * b.cos(), (a.exp() * b.sin()).where(b != 0, b))


@in_pairs(aten.expm1)
def expm1(z: Tensor) -> Tensor:
    a, b = parts(z)
    return joined(a.expm1() * b.cos() - 2 * (b / 2).sin() ** 2, parts(exp(z))[1])


@in_pairs(aten.log1p)
def log1p(z: Tensor) -> Tensor:
    a, b = parts(z)
    return joined(torch.where(z.abs() < 0.5, (a * (2 + a) + b * b).log1p() / 2, (z + 1).abs().log()), b.atan2(a + 1))


@in_pairs(aten.tanh)
def tanh(z: Tensor) -> Tensor:
    """By the sum formula, which cannot overflow."""
    a, b = parts(z)
    return divide(joined(a.tanh(), b.tan()), joined(torch.ones_like(a), a.tanh() * b.tan()))


@in_pairs(aten.sqrt)
def sqrt(z: Tensor) -> Tensor:
    """The larger part comes from a sum, and the other from that, so that nothing cancels."""
    a, b = parts(z)
    large = (z.abs() / 2 + a.abs() / 2).sqrt()
    small = (b.abs() / (2 * large)).where(large != 0, 0)
    im = small.where(a >= 0, large)
    return joined(large.where(a >= 0, small), torch.where(1 / b < 0, -im, im))


@in_pairs(aten.pow)
def power(z: Operand, exponent: Operand) -> Tensor:
    if isinstance(exponent, int | float) and exponent in (1, 2, 3):
        return functools.reduce(torch.mul, [joined(*parts(z))] * int(exponent))
    a, b, c, d = _both(z, exponent)
    z, exponent = joined(a, b), joined(c, d)
    return torch.where(exponent == 0, 1, torch.where((z == 0) & (c > 0), 0, (z.log() * exponent).exp()))


@in_pairs(aten._to_copy.default)
def convert(x: Tensor, *, dtype: torch.dtype | None = None, **placement: object) -> Tensor:
    dtype = dtype or x.dtype
    if dtype.is_complex:
        return joined(*parts(x, dtype))
    return x != 0 if dtype == torch.bool else parts(x)[0].to(dtype, copy=True)


@in_pairs(aten.addmm.default)
def addmm(bias: Tensor, x: Tensor, y: Tensor, *, beta: complex = 1, alpha: complex = 1) -> Tensor:
    product = x @ y if alpha == 1 else x @ y * alpha
    return product if beta == 0 else add(product, bias, beta)


@in_pairs(aten.convolution.default)
def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: object) -> Tensor:
    y = _product(lambda a, b: aten.convolution(a, b, None, *settings), x, weight)
    return y if bias is None else y + bias.view(-1, *[1] * (weight.ndim - 2))


def _by_truth(op: Any, *args: object, **kwargs: object) -> object:
    return op(*(x != 0 if isinstance(x, Tensor) and x.is_complex() else x for x in args), **kwargs)


for _name in ("any", "logical_not", "logical_and", "logical_or", "logical_xor", "nonzero"):
    for _op in overloads(getattr(aten, _name)):
        in_pairs(_op)(functools.partial(_by_truth, _op))

in_pairs(aten.var.correction)(
    lambda z, *args, **kwargs: operator.add(*(aten.var.correction(x, *args, **kwargs) for x in parts(z)))
)
in_pairs(aten.tan)(lambda z: tanh(z * 1j) * -1j)
in_pairs(aten._conj, aten._conj_physical)(lambda z: joined(parts(z)[0], -parts(z)[1]))
in_pairs(aten.sub)(lambda x, y, alpha=1: add(x, y, -alpha))
in_pairs(aten.reciprocal)(lambda z: divide(1, z))
in_pairs(aten.rsqrt)(lambda z: divide(1, sqrt(z)))
in_pairs(aten.abs)(lambda z: hypot(*parts(z)))
in_pairs(aten.angle)(lambda z: torch.atan2(*parts(z)[::-1]))
in_pairs(aten.log)(lambda z: joined(z.abs().log(), z.angle()))
in_pairs(aten.log2)(lambda z: z.log() / math.log(2))
in_pairs(aten.log10)(lambda z: z.log() / math.log(10))
in_pairs(aten.sgn)(lambda z: torch.where(z == 0, 0, z / z.abs()))
in_pairs(aten.sigmoid)(lambda z: 1 / (1 + (-z).exp()))
in_pairs(aten.sinh)(lambda z: (z.exp() - (-z).exp()) / 2)
in_pairs(aten.cosh)(lambda z: (z.exp() + (-z).exp()) / 2)
in_pairs(aten.sin)(lambda z: (z * 1j).sinh() * -1j)
in_pairs(aten.cos)(lambda z: (z * 1j).cosh())
in_pairs(aten.isnan)(lambda z: torch.view_as_real(z).isnan().any(-1))
in_pairs(aten.isinf)(lambda z: torch.view_as_real(z).isinf().any(-1))
in_pairs(aten.ne)(lambda x, y: ~equal(x, y))
in_pairs(aten.copy.default)(lambda x, source, non_blocking=False: source.to(x.dtype).expand(x.shape).clone())
