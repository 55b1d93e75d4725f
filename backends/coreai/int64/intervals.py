"""Closed ranges of numbers, with the arithmetic that bounds an operator's result."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch


class Interval(NamedTuple):
    low: float
    high: float

    @classmethod
    def of_dtype(cls, dtype: torch.dtype) -> "Interval":
        if dtype == torch.bool:
            return cls(0, 1)
        if dtype.is_floating_point or dtype.is_complex:
            return ANY
        return cls(torch.iinfo(dtype).min, torch.iinfo(dtype).max)

    @classmethod
    def around(cls, numbers: Iterable[float]) -> "Interval":
        numbers = list(numbers)
        return ANY if any(map(math.isnan, numbers)) else cls(min(numbers), max(numbers))

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    def within(self, other: "Interval") -> bool:
        return other.low <= self.low and self.high <= other.high

    def meet(self, other: "Interval") -> "Interval":
        return Interval(max(self.low, other.low), min(self.high, other.high))

    def plus(self, other: "Interval") -> "Interval":
        return Interval.around([self.low + other.low, self.high + other.high])

    def negated(self) -> "Interval":
        return Interval(-self.high, -self.low)

    def times(self, other: "Interval") -> "Interval":
        return Interval.around(a * b if a and b else 0 for a in self for b in other)

    def over(self, other: "Interval") -> "Interval":
        return ANY if other.low <= 0 <= other.high else Interval.around(a / b for a in self for b in other)

    def whole(self) -> "Interval":
        """What any rounding to an integer stays within."""
        low = math.floor(self.low) if math.isfinite(self.low) else self.low
        return Interval(low, math.ceil(self.high) if math.isfinite(self.high) else self.high)

    def minimum(self, other: "Interval") -> "Interval":
        return Interval(min(self.low, other.low), min(self.high, other.high))

    def maximum(self, other: "Interval") -> "Interval":
        return Interval(max(self.low, other.low), max(self.high, other.high))


ANY = Interval(-math.inf, math.inf)
INT32 = Interval.of_dtype(torch.int32)


def hull(*parts: Interval) -> Interval:
    return Interval(min(part.low for part in parts), max(part.high for part in parts))


def symmetric(limit: float) -> Interval:
    return Interval(-limit, limit)
