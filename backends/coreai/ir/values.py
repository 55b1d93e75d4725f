"""A tensor of a Core AI graph under construction, with Python's operators."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from pomona.backends.coreai.int64.intervals import Interval
from pomona.backends.coreai.ir.bindings import ops, tensor_type

if TYPE_CHECKING:
    from pomona.backends.coreai.ir.graph import Graph

Builder: TypeAlias = Callable[..., Any]  # A function of Apple's dialect, which adds one operation.


class Value:
    """`a + b` and the like broadcast, and convert `b` to the dtype of `a`. A number takes the Value's dtype.

    A tensor that is known to be empty has no `ir`, because Core AI's runtime cannot hold one.
    """

    def __init__(self, g: "Graph", ir: Any, dtype: torch.dtype, shape: list[int | None] | None = None) -> None:
        self.g, self.raw, self.dtype = g, ir, dtype
        self.shape: list[Any] = [n if n >= 0 else None for n in ir.type.shape] if shape is None else shape
        self.ndim = len(self.shape)
        self.is_number = False  # Whether it stands for a Python number, such as a size.
        self.is_literal = False  # Whether it is a number that is known at lowering.
        self.from_shapes = False  # Whether it is an integer or a bool of rank 0 that follows from shapes alone.
        self.sizes: list[Any] = self.shape  # With sympy expressions for the dynamic ones, where those are known.
        self.bounds: Interval | None = None  # What its elements are proven to lie in.
        self.source: int | str | None = None  # The input or state whose elements, all of them, it rearranges.
        self.stored: torch.Tensor | None = None  # Its contents, if it is a weight.

    @property
    def ir(self) -> Any:
        """The operand that an operation on tensors takes. One that takes sizes reads `raw`.

        Core AI derives a second program that infers shapes. It miscompiles that when one size is needed there by
        value and another only by type. Passing a size through a `range` of one element makes every one a value.
        """
        if not self.from_shapes:
            return self.raw
        number = self.to(torch.int32)
        one = self.g.operand(1, torch.int32).raw
        single = ops.RangeOp(number.raw, (number + 1).raw, one, results=[tensor_type([None], torch.int32)]).result
        return self.g.reshape(Value(self.g, single, torch.int32), []).to(self.dtype).raw

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    def to(self, dtype: torch.dtype) -> "Value":
        return self.g.cast(self, dtype)

    def _with(self, op: Builder, other: "Operand", swap: bool = False, dtype: torch.dtype | None = None) -> "Value":
        pair = [self, self.g.operand(other, self.dtype)]
        return self.g.elementwise(op, pair[::-1] if swap else pair, dtype or self.dtype)

    def __add__(self, other: "Operand") -> "Value":
        return self | other if self.dtype == torch.bool else self._with(ops.broadcasting_add, other)

    def __sub__(self, other: "Operand") -> "Value":
        return self._with(ops.broadcasting_sub, other)

    def __rsub__(self, other: "Operand") -> "Value":
        return self._with(ops.broadcasting_sub, other, swap=True)

    def __mul__(self, other: "Operand") -> "Value":
        return self & other if self.dtype == torch.bool else self._with(ops.broadcasting_mul, other)

    def __truediv__(self, other: "Operand") -> "Value":
        """On integers this rounds toward zero."""
        return self._with(ops.broadcasting_divide, other)

    def __rtruediv__(self, other: "Operand") -> "Value":
        return self._with(ops.broadcasting_divide, other, swap=True)

    def __floordiv__(self, other: "Operand") -> "Value":
        return self._with(ops.broadcasting_floor_divide, other)

    def __rfloordiv__(self, other: "Operand") -> "Value":
        return self._with(ops.broadcasting_floor_divide, other, swap=True)

    def __pow__(self, other: "Operand") -> "Value":
        return self._with(ops.broadcasting_pow, other)

    def __neg__(self) -> "Value":
        return self * -1

    def __and__(self, other: "Operand") -> "Value":
        return self._with(ops.broadcasting_and if self.dtype == torch.bool else ops.broadcasting_bitwise_and, other)

    def __or__(self, other: "Operand") -> "Value":
        return self._with(ops.broadcasting_or if self.dtype == torch.bool else ops.broadcasting_bitwise_or, other)

    def __xor__(self, other: "Operand") -> "Value":
        return self._with(ops.broadcasting_xor if self.dtype == torch.bool else ops.broadcasting_bitwise_xor, other)

    def __invert__(self) -> "Value":
        return self.g.elementwise(ops.not_, [self], torch.bool) if self.dtype == torch.bool else self ^ -1

    def __gt__(self, other: "Operand") -> "Value":
        return self._with(ops.broadcasting_greater, other, dtype=torch.bool)

    def __lt__(self, other: "Operand") -> "Value":
        return self._with(ops.broadcasting_greater, other, swap=True, dtype=torch.bool)

    def __ge__(self, other: "Operand") -> "Value":
        return (self > other) | self.eq(other) if self.dtype.is_floating_point else ~(self < other)

    def __le__(self, other: "Operand") -> "Value":
        return (self < other) | self.eq(other) if self.dtype.is_floating_point else ~(self > other)

    __radd__, __rmul__ = __add__, __mul__

    def eq(self, other: "Operand") -> "Value":
        # Core AI folds its plain equal(x, x) to true, even for NaN. It leaves the broadcasting form and not_equal.
        if self.dtype.is_floating_point:
            return ~self.ne(other)
        return self._with(ops.broadcasting_equal, other, dtype=torch.bool)

    def ne(self, other: "Operand") -> "Value":
        return self._with(ops.broadcasting_not_equal, other, dtype=torch.bool)

    def fmod(self, other: "Operand") -> "Value":
        return self._with(ops.broadcasting_modulo, other)

    def maximum(self, other: "Operand") -> "Value":
        return self | other if self.dtype == torch.bool else self._with(ops.broadcasting_maximum, other)

    def minimum(self, other: "Operand") -> "Value":
        return self & other if self.dtype == torch.bool else self._with(ops.broadcasting_minimum, other)

    def where(self, test: "Value", other: "Operand") -> "Value":
        return self.g.where(test, self, other)

    def isnan(self) -> "Value":
        return self.ne(self)

    def round(self) -> "Value":
        """Ties go to the even number. The GPU sends them away from zero, but half of a tie is none."""
        nearest = self.map(ops.round_)
        return self.g.where((nearest - self).map(ops.abs_).eq(0.5), (self * 0.5).map(ops.round_) * 2, nearest)

    def floor(self) -> "Value":
        # Not floor_divide(x, 1), which turns an infinity into NaN.
        nearest = self.map(ops.round_)
        return self.g.where(nearest > self, nearest - 1, nearest)

    def ceil(self) -> "Value":
        return -(-self).floor()

    def trunc(self) -> "Value":
        return self.g.where(self < 0, self.ceil(), self.floor())

    def map(self, op: Builder, *args: object, **kwargs: object) -> "Value":
        """The result of a Core AI operation that takes this tensor first, and keeps its dtype."""
        operands = [each.ir if isinstance(each, Value) else each for each in args]
        return Value(self.g, op(self.ir, *operands, **kwargs), self.dtype)


Size: TypeAlias = int | Value
Operand: TypeAlias = Value | float


def smaller(a: Size, b: Size) -> Size:
    return a.minimum(b) if isinstance(a, Value) else b.minimum(a) if isinstance(b, Value) else min(a, b)


def larger(a: Size, b: Size) -> Size:
    return a.maximum(b) if isinstance(a, Value) else b.maximum(a) if isinstance(b, Value) else max(a, b)
