"""Linear systems, by one loop over the columns that treats a whole batch at once."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from pomona.backends.decompositions.layers.recurrences import scan
from pomona.backends.decompositions.registry import aten, decomposition, fail_unless
from pomona.backends.fx.shapes import same_shape


class Elimination(NamedTuple):
    solution: Tensor
    pivots: Tensor  # Negated where rows were swapped, so that their product is the determinant.
    info: Tensor  # As LAPACK has it: 0, or the place of the first pivot that is 0, from 1.


def _places(a: Tensor) -> Tensor:
    return torch.arange(a.shape[-1], dtype=torch.int32)


def _line(x: Tensor, axis: int, k: Tensor) -> Tensor:
    """A row or a column, which keeps its axis. The clamp shows that no check is needed."""
    return x.index_select(axis, k.clamp(0, x.shape[axis] - 1)[None])


def _first(is_bad: Tensor) -> Tensor:
    return torch.where(is_bad.any(-1), is_bad.int().argmax(-1).int() + 1, 0)


def _is_empty(*matrices: Tensor) -> bool:
    return any(guard_or_false(x.numel() == 0) for x in matrices)


def _substituted(a: Tensor, b: Tensor, upper: bool, unit: bool = False) -> Tensor:
    """x in a @ x = b. Only that triangle of `a` is read."""
    b = b.expand(*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *b.shape[-2:])
    if _is_empty(b):
        return b.clone()

    def step(x: Tensor, k: Tensor, a: Tensor) -> list[Tensor]:
        rows, column = _places(a)[:, None], _line(a, -1, k)
        row = _line(x, -2, k) if unit else _line(x, -2, k) / _line(column, -2, k)
        return [row.where(rows == k, (x - column * row).where(rows < k if upper else rows > k, x))]

    return scan(step, [b], [_places(a).flip(0) if upper else _places(a)], [a])[0]


def _eliminated(a: Tensor, b: Tensor | None = None) -> Elimination:
    """Gauss's, with the largest pivot of each column."""
    size = a.shape[-1]
    if _is_empty(a):
        return Elimination(a if b is None else b.clone(), a.new_ones(a.shape[:-1]), a.new_zeros(a.shape[:-2]).int())

    def step(x: Tensor, k: Tensor) -> list[Tensor]:
        rows = torch.arange(x.shape[-2], dtype=torch.int32)[:, None]
        best = _line(x, -1, k).abs().where(rows >= k, -1).argmax(-2, keepdim=True)
        row = x.gather(-2, best.expand(*x.shape[:-2], 1, x.shape[-1]))
        x, pivot = _line(x, -2, k).where(rows == best, x), _line(row, -1, k)
        below = x - _line(x, -1, k) / pivot.where(pivot != 0, 1) * row
        return [row.where(rows == k, below.where(rows > k, x)), pivot.where(best == k, -pivot)[..., 0, 0]]

    if b is not None:
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a = torch.cat([x.expand(*batch, *x.shape[-2:]) for x in (a, b)], -1)
    reduced, pivots = scan(step, [a], [torch.arange(size, dtype=torch.int32)])
    solution = reduced if b is None else _substituted(reduced[..., :size], reduced[..., size:], upper=True)
    return Elimination(solution, pivots.movedim(0, -1), _first(pivots.movedim(0, -1) == 0))


def _checked(results: tuple[Tensor, ...], wanted: bool, message: str) -> tuple[Tensor, ...]:
    if wanted and not _is_empty(results[-1]):
        fail_unless(results[-1] == 0, message)
    return results


def _identity(a: Tensor) -> Tensor:
    return (_places(a)[:, None] == _places(a)).to(a.dtype).expand(a.shape)


def _for_backward(a: Tensor) -> tuple[Tensor, Tensor]:
    """Stand-ins for the factors, which only a backward pass reads."""
    return torch.zeros_like(a), a.new_zeros(a.shape[:-1], dtype=torch.int32)


@decomposition(aten.linalg_inv_ex.default)
def inverse(a: Tensor, *, check_errors: bool = False) -> tuple[Tensor, ...]:
    found = _eliminated(a, _identity(a))
    return _checked((found.solution, found.info), check_errors, "linalg.inv: the matrix is singular")


@decomposition(aten.linalg_solve_ex.default)
def solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> tuple[Tensor, ...]:
    is_vector = b.dim() == 1 or same_shape(b.shape, a.shape[:-1])
    found = _eliminated(a, b[..., None] if is_vector else b) if left else _eliminated(a.mT, b.mT)
    x = found.solution[..., 0] if is_vector else found.solution if left else found.solution.mT
    info = found.info if same_shape(found.info.shape, a.shape[:-2]) else _eliminated(a).info
    return _checked((x.contiguous(), info), check_errors, "linalg.solve: the matrix is singular")


@decomposition(aten._linalg_det.default)
def determinant(a: Tensor) -> tuple[Tensor, ...]:
    return NotImplemented if a.is_complex() else (_eliminated(a).pivots.prod(-1), *_for_backward(a))


@decomposition(aten._linalg_slogdet.default)
def log_determinant(a: Tensor) -> tuple[Tensor, ...]:
    if a.is_complex():
        return NotImplemented
    pivots = _eliminated(a).pivots
    return pivots.sign().prod(-1), pivots.abs().log().sum(-1), *_for_backward(a)


@decomposition(aten.linalg_cholesky_ex.default)
def cholesky(a: Tensor, *, upper: bool = False, check_errors: bool = False) -> tuple[Tensor, ...]:
    if _is_empty(a):
        return a.clone(), a.new_zeros(a.shape[:-2], dtype=torch.int32)

    def step(rest: Tensor, k: Tensor) -> list[Tensor]:
        column = _line(rest, -1, k)
        pivot = _line(column, -2, k).real
        column = (column / pivot.sqrt()).where(_places(rest)[:, None] >= k, 0)
        return [rest - column * column.mH, column[..., 0], pivot[..., 0, 0]]

    _, columns, pivots = scan(step, [a.mH if upper else a], [_places(a)])
    lower = columns.movedim(0, -1)
    results = (lower.mH if upper else lower).contiguous(), _first(~(pivots.movedim(0, -1) > 0))
    return _checked(results, check_errors, "linalg.cholesky: the matrix is not positive-definite")


# torch's own forms of these check through an effect that ExecuTorch cannot run.
for _op, _form in ((aten.linalg_inv, inverse), (aten.linalg_solve, solve), (aten.linalg_cholesky, cholesky)):
    decomposition(_op.default)(functools.partial(lambda form, *a, **k: form(*a, **k, check_errors=True)[0], _form))


@decomposition(aten.linalg_tensorinv.default)
def tensor_inverse(a: Tensor, ind: int = 2) -> Tensor:
    matrix = a.reshape(math.prod(a.shape[:ind]), math.prod(a.shape[ind:]))
    return inverse(matrix, check_errors=True)[0].reshape(*a.shape[ind:], *a.shape[:ind])


@decomposition(aten.linalg_solve_triangular.default)
def solve_triangular(a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    if left:
        return _substituted(a, b, upper, unitriangular)
    return _substituted(a.mT, b.mT, not upper, unitriangular).mT.contiguous()


@decomposition(aten.triangular_solve.default)
def triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    x = _substituted(a.mT if transpose else a, b, upper != transpose, unitriangular)
    return x, a.expand(*x.shape[:-2], *a.shape[-2:]).clone(memory_format=torch.contiguous_format)


@decomposition(aten.cholesky_solve.default)
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mH if upper else factor
    return _substituted(lower.mH, _substituted(lower, b, upper=False), upper=True)


@decomposition(aten.cholesky_inverse.default)
def cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    if not _is_empty(factor):
        fail_unless(factor.diagonal(0, -2, -1) != 0, "cholesky_inverse: the matrix is singular")
    return cholesky_solve(_identity(factor), factor, upper)
