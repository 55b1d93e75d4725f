"""Where eager's arithmetic differs from a kernel's, written once over primitives that every table offers.

A lowering passes its own Values and a repair passes tensors, so sharing these adds no node and no kernel.
"""

from collections.abc import Callable
from typing import Any, Protocol, Self, TypeVar

import torch


class Primitives(Protocol):
    """The methods of a tensor that each backend's Value has too. The other operand may be a number."""

    dtype: torch.dtype

    def __add__(self, other: Self, /) -> Self: ...
    def __sub__(self, other: Self, /) -> Self: ...
    def __truediv__(self, other: Self, /) -> Self: ...
    def __neg__(self) -> Self: ...
    def __and__(self, other: Self, /) -> Self: ...
    def __xor__(self, other: Self, /) -> Self: ...
    def __lt__(self, other: int, /) -> Self: ...
    def __ge__(self, other: int, /) -> Self: ...
    def ne(self, other: int, /) -> Self: ...
    def isnan(self) -> Self: ...
    def round(self) -> Self: ...
    def to(self, dtype: torch.dtype, /) -> Self: ...
    def where(self, test: Self, other: Self | int, /) -> Self: ...
    def maximum(self, other: Any, /) -> Self: ...
    def minimum(self, other: Any, /) -> Self: ...


Array = TypeVar("Array", bound=Primitives)
Unary = Callable[[Array], Array]
Binary = Callable[[Array, Array], Array]


def has_wrong_sign(rest: Array, divisor: Array) -> Array:
    """Where C, which leaves `rest`, has rounded a quotient up. Eager rounds down, as Python does."""
    return rest.ne(0) & ((rest < 0) ^ (divisor < 0))


def remainder(rest: Array, divisor: Array) -> Array:
    """From C's remainder."""
    return (rest + divisor).where(has_wrong_sign(rest, divisor), rest)


def floor_quotient(x: Array, divisor: Array, rest: Array) -> Array:
    """Of floats, from C's remainder. 1 // 0.1 is 9, where the floor of the rounded quotient is 10."""
    quotient = (x - rest) / divisor - has_wrong_sign(rest, divisor).to(x.dtype)
    return quotient.round().where(divisor.ne(0), x / divisor)


def wrapping_quotient(x: Array, divisor: Array, divide: Binary[Array]) -> Array:
    """The lowest integer over -1 wraps around in eager, and ends the process in a kernel."""
    is_safe = divisor.ne(-1)
    return divide(x, divisor.where(is_safe, 1)).where(is_safe, -x)


def shift(x: Array, count: Array, bits: int, move: Binary[Array], *, left: bool) -> Array:
    """Eager shifts everything out for a count that C leaves undefined. `move` never gets such a count."""
    is_defined = (count >= 0) & (count < bits)
    return move(x, count.where(is_defined, 0)).where(is_defined, 0 if left else -(x < 0).to(x.dtype))


def clamp(x: Array, low: object, high: object) -> Array:
    """A bound past an integer type's own does nothing, where a cast would wrap it around."""
    if not x.dtype.is_floating_point and x.dtype != torch.bool:
        low = None if isinstance(low, int) and low <= torch.iinfo(x.dtype).min else low
        high = None if isinstance(high, int) and high >= torch.iinfo(x.dtype).max else high
    x = x if low is None else x.maximum(low)
    return x if high is None else x.minimum(high)


def nan_first(x: Array, found: Array, argmax: Unary[Array], any_of: Unary[Array]) -> Array:
    """`found` is the place of an extreme, from a kernel that passes over NaN. For eager, NaN is both extremes."""
    if not x.dtype.is_floating_point:
        return found
    missing = x.isnan()
    return argmax(missing).where(any_of(missing), found)


def descending_order(x: Array, last: Array, argsort: Unary[Array], flip: Unary[Array]) -> Array:
    """Sorting the mirror image upward puts NaN first, keeps ties in order, and negates no integer."""
    return last - flip(argsort(flip(x)))
