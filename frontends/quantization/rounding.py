"""Round a matrix to a few bits in groups: to the nearest step, or so that its matmuls with given inputs move least.

The second is GPTQ (Frantar et al., 2022), in the form that needs no inverse (LDLQ, Chee et al., 2023).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torchao.quantization.quant_primitives  # noqa: F401  Defines torch.ops.torchao.
from torch import Tensor

_SEARCHED_AT_ONCE = 2**16  # Elements, so that the search stays in the processor's cache.
ROUNDED_AT_ONCE = 2**23  # Elements, which bounds the memory.
_UNPACKED_AT_ONCE = 2**20
_BLOCK = 64  # Columns whose errors are passed on in one matmul.
_CLIPPED_STEPS = (0, 0.5, 1, 1.5, 2.5)  # How much of a group's range may lie beyond the ends of its grid.
_LOOKUP_SHARE = 0.3  # What an error costs in a tied embedding's lookups, against its cost in the head.


@dataclass(frozen=True)
class Packed:
    """Matrices as (codes - zero) * scale, with one scale and one zero for each group along a row."""

    codes: Tensor
    scale: Tensor
    zero: Tensor
    bits: int

    @classmethod
    def empty(cls, like: Tensor, bits: int, group_size: int) -> "Packed":
        groups = (*like.shape[:-1], like.shape[-1] // group_size)
        codes, zero = (torch.empty(shape, dtype=torch.int8) for shape in (like.shape, groups))
        return cls(codes, like.new_empty(groups), zero, bits)

    def __getitem__(self, rows: Any) -> "Packed":
        return Packed(self.codes[rows], self.scale[rows], self.zero[rows], self.bits)

    @property
    def group_size(self) -> int:
        return self.codes.shape[-1] // self.scale.shape[-1]

    @property
    def limits(self) -> tuple[int, int]:
        return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1

    def arguments(self, codes: Any, scale: Any, zero: Any) -> tuple[Any, ...]:
        """Those of `torchao.dequantize_affine`."""
        block = [*[1] * (self.codes.ndim - 1), self.group_size]
        return codes, block, scale, zero, torch.int8, *self.limits, self.scale.dtype

    def pack(self, matrix: Tensor, sensitivity: "Sensitivity | None" = None) -> None:
        height = max(ROUNDED_AT_ONCE // matrix.shape[1], 1)
        for start in range(0, len(matrix), height):
            rows, part = matrix[start : start + height], self[start : start + height]
            step = max(_SEARCHED_AT_ONCE // matrix.shape[1], 1)
            for first in range(0, len(rows), step):
                _round_to_nearest(rows[first : first + step], part[first : first + step], sensitivity)
            if sensitivity:
                _round_with_feedback(rows, part, sensitivity)

    def unpack(self) -> Tensor:
        """In parts, because torchao's steps take several times the result's memory."""
        result = self.scale.new_empty(self.codes.shape)
        height = max(_UNPACKED_AT_ONCE // result[0].numel(), 1)
        for start in range(0, len(result), height):
            part = self[start : start + height]
            values = torch.ops.torchao.dequantize_affine(*part.arguments(part.codes, part.scale, part.zero))
            result[start : start + height] = values
        return result


@dataclass(frozen=True)
class Sensitivity:
    """How errors in a matrix's columns add up in its matmuls with some inputs."""

    order: Tensor  # The columns, with those that matter most last. They are rounded from the last to the first.
    feedback: Tensor  # [j, k] in that order: how much of column j's error column k < j can make up for.
    cost: Tensor  # Of a squared error in each column, once the others have made up for what they can.

    @classmethod
    def of(cls, inputs: Tensor, is_looked_up: bool = False) -> "Sensitivity | None":
        """For inputs of [tokens, columns]. None if they tell nothing."""
        count, width = inputs.shape
        parts = inputs.split(max(ROUNDED_AT_ONCE // width, 1))
        squares = torch.stack([part.float().square().sum(0) for part in parts]).sum(0)
        if not (squares.isfinite().all() and squares.any()):
            return None
        # The fewer the tokens, the more of a correlation is chance. The median, because a few inputs can be huge.
        doubt, usual = 0.01 + 0.25 * width / count, squares[squares > 0].median()
        squares += doubt * (squares + usual) / 2
        if is_looked_up:  # Then each number also counts by itself.
            squares += _LOOKUP_SHARE * usual
        # This matrix can be larger than any weight. So it is made in its order, and column by column, which is how
        # LAPACK factors it in place.
        order, factor = squares.argsort(stable=True), torch.zeros(width, width).T
        for part in parts:
            factor.addmm_((wide := part[:, order].float()).T, wide)
        factor.diagonal().copy_(squares[order])
        _, failed = torch.linalg.cholesky_ex(factor, out=(factor, torch.zeros((), dtype=torch.int32)))
        if failed:
            return None
        roots = factor.diagonal().clone()
        return cls(order, factor.div_(roots), (roots / roots.max()).square()[order.argsort()])


def _round_to_nearest(rows: Tensor, into: Packed, sensitivity: Sensitivity | None) -> None:
    """Of a few grids for each group, the one with the least error wins. Zero is on each of them."""
    low, high = into.limits
    groups = rows.float().reshape(len(rows), -1, into.group_size)
    cost = sensitivity.cost.view(groups.shape[1:]) if sensitivity else None
    scales, zeros = map(torch.stack, zip(*_grids(groups, low, high, may_clip=cost is not None), strict=True))
    scales = scales.clamp(min=torch.finfo(rows.dtype).tiny).to(rows.dtype).float()
    errors = []
    for scale, zero in zip(scales, zeros, strict=True):
        exact = torch.addcdiv(zero, groups, scale)
        squares = exact.round().clamp_(low, high).sub_(exact).square_()
        errors.append((squares if cost is None else squares.mul_(cost)).sum(-1, keepdim=True).sqrt_() * scale)
    best = torch.stack(errors).min(0, keepdim=True).indices
    scale, zero = scales.gather(0, best)[0], zeros.gather(0, best)[0]
    into.codes.copy_(torch.addcdiv(zero, groups, scale).round_().clamp_(low, high).flatten(1))
    into.scale.copy_(scale[..., 0])
    into.zero.copy_(zero[..., 0])


def _grids(groups: Tensor, low: int, high: int, may_clip: bool) -> Iterator[tuple[Tensor, Tensor]]:
    """Scales and zeros. With no inputs to go by, a group's largest weight matters most, so it stays exact."""
    below, above = (-groups.amin(-1, keepdim=True)).clamp(min=0), groups.amax(-1, keepdim=True).clamp(min=0)
    largest, span = torch.maximum(below, above), (below + above).clamp(min=torch.finfo(torch.float32).tiny)
    even = ((high - low) * (largest / span)).round()
    for shift in (0, -1, 1):
        steps = (even + shift).clamp(1, high - low)
        yield largest / steps, torch.where(above > below, high - steps, low + steps)
    for clipped in _CLIPPED_STEPS if may_clip else ():
        scale = span / (high - low + clipped)
        centered = (low + high + (below - above) / span * (high - low + clipped)) / 2
        for zero in (centered.floor(), centered.ceil()):
            yield scale, zero.clamp(low, high)


def _round_with_feedback(rows: Tensor, into: Packed, sensitivity: Sensitivity) -> None:
    """Choose the codes anew on the same grids."""
    scales, zeros = (each.T.float().contiguous() for each in (into.scale, into.zero))
    codes, (low, high), size = torch.empty(rows.shape[::-1], dtype=torch.int8), into.limits, into.group_size

    def nearest(column: int, wanted: Tensor) -> Tensor:
        scale, zero = scales[column // size], zeros[column // size]
        codes[column] = wanted.div_(scale).add_(zero).round_().clamp_(low, high)
        return wanted.sub_(zero).mul_(scale)

    with_feedback(rows, sensitivity, nearest)
    into.codes.copy_(codes.T)


def with_feedback(rows: Tensor, sensitivity: Sensitivity, nearest: Callable[[int, Tensor], Tensor]) -> None:
    """Round a column at a time, each moved to make up for the errors so far.

    `nearest` takes a column's number and its wanted values. It keeps what it rounds them to, and returns that.
    """
    order, feedback = sensitivity.order.tolist(), sensitivity.feedback
    errors = (
        rows.T[sensitivity.order].float().contiguous()
    )  # Each row is a column's weights, until it has been rounded.
    for end in range(len(order), 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        block = errors[start:end]
        wanted, within = torch.addmm(block, feedback[end:, start:end].T, errors[end:]), feedback[start:end, start:end].T
        for k in reversed(range(end - start)):
            block[k] -= nearest(order[start + k], wanted[k].addmv_(block[k + 1 :].T, within[k, k + 1 :]))
