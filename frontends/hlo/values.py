"""The translator's two kinds of tensor: a term, which is one ATen call, and a value, which is a free view of one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from pomona.frontends.hlo.builder import Builder

aten = torch.ops.aten
Scalar = bool | int | float
Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Origin:
    """What a term computes, for recognising idioms. The operands' leading axes are the term's own."""

    op: Any
    operands: tuple[Value, ...]
    axes: tuple[int, ...] = ()  # those that a reduction, a softmax or a norm works along


@dataclass(slots=True, eq=False, repr=False)
class Term:
    """A call, or with no target a constant or a parameter."""

    builder: Builder
    serial: int
    fake: Any
    target: Any = None
    args: tuple[Any, ...] = ()
    kwargs: tuple[tuple[str, Any], ...] = ()
    known: torch.Tensor | None = None
    trace: str = ""
    origin: Origin | None = None

    @property
    def is_constant(self) -> bool:
        return self.target is None and self.known is not None


def _operator(target: Any, for_bool: Any = None) -> Callable[[Value, Value | Scalar], Value]:
    def apply(x: Value, y: Value | Scalar) -> Value:
        return x.term.builder.map(for_bool if for_bool and x.dtype == torch.bool else target, x, y)

    return apply


@dataclass(frozen=True, slots=True)
class Value:
    """A term under any transposes, broadcasts and changes of unit axes, which cost nothing until it is needed whole.

    XLA spells each of these out, and differently in each form. With them folded into the view, equal values
    compare equal, and `==` asks exactly that.
    """

    term: Term
    shape: Shape
    axes: tuple[int | None, ...]  # the term's axis behind each axis, or None where the value does not vary

    @staticmethod
    def of(term: Term) -> Value:
        shape = tuple(term.fake.shape)
        return Value(term, shape, tuple(None if size == 1 else axis for axis, size in enumerate(shape)))

    @property
    def dtype(self) -> torch.dtype:
        return self.term.fake.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def varying(self) -> list[int]:
        return [axis for axis, behind in enumerate(self.axes) if behind is not None]

    @property
    def layout(self) -> list[int | None]:
        """The axis that shows each of the term's axes: the inverse of `axes`."""
        return positions(range(self.term.fake.dim()), self.axes)

    @property
    def scalar(self) -> Scalar | None:
        """The one number that fills this value, if that is known now."""
        known = self.term.known
        return known.item() if known is not None and known.numel() == 1 else None

    def pick(self, axes: Sequence[int | None], shape: Sequence[int] | None = None) -> Value:
        """Show these axes in this order, None being a new one. Axes that do not vary may be dropped or resized."""
        if shape is None:
            shape = [1 if axis is None else self.shape[axis] for axis in axes]
        return Value(self.term, tuple(shape), tuple(None if axis is None else self.axes[axis] for axis in axes))

    def place(self, axes: Sequence[int | None], shape: Sequence[int]) -> Value:
        """Put each axis at the given position of `shape`: the inverse of `pick`."""
        return self.pick(positions(range(len(shape)), axes), shape)

    def expand(self, shape: Sequence[int]) -> Value:
        return Value(self.term, tuple(shape), (None,) * (len(shape) - self.rank) + self.axes)

    def compact(self) -> Value:
        """Shrink each axis that does not vary to size 1."""
        return self.expand([1 if axis is None else size for axis, size in zip(self.axes, self.shape, strict=True)])

    def reshape(self, shape: Sequence[int]) -> Value:
        if not self.varying:
            return self.pick([]).expand(shape)
        old = [axis for axis, size in enumerate(self.shape) if size != 1]
        new = [axis for axis, size in enumerate(shape) if size != 1]
        if [self.shape[axis] for axis in old] == [shape[axis] for axis in new]:
            return self.pick(old).place(new, shape)
        return self.term.builder(aten.reshape.default, self, list(shape))

    def merge(self, *groups: Sequence[int]) -> Value:
        """One axis for each group of axes."""
        shape = [math.prod(self.shape[axis] for axis in group) for group in groups]
        return self.pick([axis for group in groups for axis in group]).reshape(shape)

    def slice(self, axis: int, start: int, stop: int, step: int = 1) -> Value:
        size, value = len(range(start, stop, step)), self
        if size == self.shape[axis]:
            return self
        if self.axes[axis] is not None:
            part = self.term.builder(aten.slice.Tensor, self.term, self.axes[axis], start, stop, step)
            value = part.pick(self.axes, self.shape)
        return value.expand((*self.shape[:axis], size, *self.shape[axis + 1 :]))

    def to(self, dtype: torch.dtype) -> Value:
        """PyTorch's cast, which is XLA's wherever the number fits."""
        return self if dtype == self.dtype else self.term.builder.map(aten._to_copy.default, self, dtype=dtype)

    def made_by(self, op: Any) -> tuple[Value, ...]:
        """The operands, seen along this value's axes, if `op` computed it. A contracted axis stays last."""
        origin, rank = self.term.origin, self.term.fake.dim()
        if origin is None or origin.op is not op:
            return ()
        return tuple(x.pick([*self.axes, *range(rank, x.rank)], self.shape + x.shape[rank:]) for x in origin.operands)

    def equals(self, other: Value | Scalar) -> Value:
        return self.term.builder.map(aten.eq.Tensor, self, other)

    def differs(self, other: Value | Scalar) -> Value:
        return self.term.builder.map(aten.ne.Tensor, self, other)

    def __invert__(self) -> Value:
        target = aten.logical_not if self.dtype == torch.bool else aten.bitwise_not
        return self.term.builder.map(target.default, self)

    def __neg__(self) -> Value:
        return self.term.builder.map(aten.neg.default, self)

    def __abs__(self) -> Value:
        return self.term.builder.map(aten.abs.default, self)

    __and__ = _operator(aten.bitwise_and.Tensor, aten.logical_and.default)
    __or__ = _operator(aten.bitwise_or.Tensor, aten.logical_or.default)
    __xor__ = _operator(aten.bitwise_xor.Tensor, aten.ne.Tensor)
    __add__ = _operator(aten.add.Tensor, aten.logical_or.default)
    __sub__ = _operator(aten.sub.Tensor)
    __mul__ = _operator(aten.mul.Tensor, aten.logical_and.default)
    __truediv__ = _operator(aten.div.Tensor)
    __lshift__ = _operator(aten.bitwise_left_shift.Tensor)
    __rshift__ = _operator(aten.bitwise_right_shift.Tensor)
    __lt__ = _operator(aten.lt.Tensor)
    __le__ = _operator(aten.le.Tensor)
    __gt__ = _operator(aten.gt.Tensor)
    __ge__ = _operator(aten.ge.Tensor)


def positions(wanted: Sequence[int], among: Sequence[int | None]) -> list[int | None]:
    return [among.index(item) if item in among else None for item in wanted]


def others(rank: int, *groups: Sequence[int]) -> list[int]:
    """The axes that are in none of the groups."""
    return [axis for axis in range(rank) if not any(axis in group for group in groups)]


def extreme(dtype: torch.dtype, *, highest: bool) -> Scalar:
    """The highest or the lowest value of a type."""
    if dtype == torch.bool:
        return highest
    if dtype.is_floating_point:
        return math.inf if highest else -math.inf
    return torch.iinfo(dtype).max if highest else torch.iinfo(dtype).min
