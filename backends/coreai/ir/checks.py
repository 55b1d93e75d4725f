"""What a function checks: on the host before it runs where that is possible, and else inside the graph."""

import functools
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

import sympy
import torch
from torch.fx import Node

from pomona.backends.coreai.ir.bindings import INT32_MAX, INT32_MIN, Raw, ops
from pomona.backends.coreai.ir.values import Value
from pomona.backends.table import Entry, Unsupported
from pomona.compile_specs.coreai_manifest import RangeCheck, SizeCheck
from pomona.compile_specs.expressions import Expression

if TYPE_CHECKING:
    from pomona.backends.coreai.ir.graph import Graph

_EMPTY = "At these sizes a tensor of the model is empty, which Core AI cannot run."


class Checks:
    def __init__(self, g: "Graph", on_host: Callable[[object], Expression | None]) -> None:
        """`on_host` gives a size in the terms that the engine knows before a call, or None."""
        self._g, self.on_host = g, functools.cache(on_host)
        self.ranges: list[RangeCheck] = []
        self.sizes: list[SizeCheck] = []
        self.hoisted: Collection[Node] = ()  # The assertions that the host checks as preconditions.
        self.failures: list[str] = []
        self.failed: Value | None = None  # 0, or the place in `failures`, from 1, of a check that did not hold.
        self.guarded: dict[Raw, tuple[Raw, Value]] = {}  # Scatters that give back their base once `failed` is set.

    def index(self, index: Value, x: Value, dim: int, *, wraps: bool = False) -> Value:
        """`index`, made safe to use along `dim` of `x`. With `wraps`, a negative one counts from the end."""
        key = "index", index.ir, x.sizes[dim] or (x.ir, dim), wraps  # The layers of a model share their positions.
        if key not in self._g.memo:
            self._g.memo[key] = self._safe_index(index, x, dim, wraps)
        return self._g.memo[key]

    def _safe_index(self, index: Value, x: Value, dim: int, wraps: bool) -> Value:
        g, size, extent = self._g, self._g.size(x, dim), x.sizes[dim]
        bounds, source = index.bounds, index.source
        index = index.to(torch.int32)
        fewest = size if isinstance(size, int) else 1
        proven = bounds is not None and (-fewest if wraps else 0) <= bounds.low and bounds.high < fewest
        if not proven and source is not None and (stop := self.on_host(extent)) is not None:
            self._add(self.ranges, RangeCheck(source, ["mul", -1, stop] if wraps else 0, stop, "index"))
            proven = True
        if wraps and (bounds is None or bounds.low < 0):
            index = g.where(index < 0, index + size, index)
        if proven:
            return index
        safe = index.maximum(0).minimum(size - 1)
        of = f"a dimension of size {size}" if isinstance(size, int) else "its dimension"
        self.fail_if(safe.ne(index), f"An index that the model computed is out of range for {of}.")
        return safe

    def divisor(self, divisor: Value) -> Value:
        """An integer divisor that is not 0, which would end the process."""
        zero = divisor.eq(0)
        self.fail_if(zero, "The model divided an integer by zero.")
        return self._g.where(zero, 1, divisor)

    def accumulate(self, compute: Callable[..., Value], *operands: Value) -> Value:
        """A scan or a scatter that adds or multiplies. On integers, Core AI ends the process if that overflows."""
        if operands[0].dtype.is_floating_point or self._g.result.dtype == torch.int64:  # Narrowing has bounded that.
            return compute(*operands)
        reach = compute(*(each.to(torch.float32).map(ops.abs_).maximum(1) for each in operands))
        overflows = self.fail_if(reach > 0.99 * INT32_MAX, "A running sum or product of integers may outgrow 32 bits.")
        return compute(*(self._g.where(overflows, 0, each) for each in operands))

    def fail_if(self, wrong: Value, message: str) -> Value:
        """Make the call raise `message` if any element of `wrong` is true. Return whether one is."""
        self._add(self.failures, message)
        if wrong.ndim:
            wrong = self._g.reshape(wrong.map(ops.any_, list(range(wrong.ndim))), [])
        self.merge(wrong.to(torch.int32) * (self.failures.index(message) + 1))
        return wrong

    def merge(self, failed: Value) -> None:
        self.failed = failed if self.failed is None else self._g.where(self.failed.eq(0), failed, self.failed)

    def unless_failed(self, new: Value, old: Value) -> Value:
        """The next value of a buffer: `new`, or `old` if any check so far has failed."""
        base, failed = self.guarded.get(new.ir, (None, None))
        if self.failed is None or (failed is self.failed and base == old.ir):
            return new
        return self._g.where(self.failed.eq(0), new, old)

    def require_elements(self, size: int | sympy.Basic, message: str = _EMPTY) -> None:
        """Core AI's runtime aborts, or reads stray memory, when a dynamic size turns out to be 0."""
        if isinstance(size, int) and size <= 0:
            raise Unsupported(message.lower().rstrip("."))
        if isinstance(size, sympy.Basic) and (value := self.on_host(size)) is not None:
            self._add(self.sizes, SizeCheck(["lt", 0, value], message))

    def require_small(self, size: int | sympy.Basic) -> None:
        if (value := self.on_host(size)) is not None:
            fits = ["min", ["lt", INT32_MIN, value], ["lt", value, INT32_MAX]]
            self._add(self.sizes, SizeCheck(fits, "At these sizes the model computes a number too large for 32 bits."))

    @staticmethod
    def _add(items: list[Entry], item: Entry) -> None:
        if item not in items:
            items.append(item)
