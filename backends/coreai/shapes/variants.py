"""Which functions a partition becomes: one for each enumerated shape, and one for each size that empties a tensor."""

import itertools
from dataclasses import dataclass, replace
from typing import TypeAlias

import sympy
import torch
from torch.export import ExportedProgram

from pomona.backends.coreai.ir.bindings import INT32_MAX
from pomona.backends.fx.nodes import val
from pomona.backends.fx.programs import user_inputs
from pomona.backends.fx.shapes import tensors_in
from pomona.backends.fx.sizes import to_expression, to_sympy
from pomona.backends.partition.prepare import every_call
from pomona.backends.partition.signatures import partition_signature
from pomona.compile_specs.expressions import Expression
from pomona.compile_specs.signature import Signature, Symbol

Fixed: TypeAlias = dict[sympy.Symbol, int]

_SMALL_SIZES = 3  # How many of a symbol's least values are tried for making a tensor empty.


@dataclass(frozen=True)
class Shapes:
    fixed: Fixed  # The values of the symbols that are static in this variant.
    dims: list[list[int]]  # The input dimensions that they decide, as [input, axis, size].
    is_required: bool  # Or else the variant is left out if it cannot be lowered, and such a call is an error.


class Boundary:
    """A partition's inputs, in terms that the engine can work out from a call."""

    def __init__(self, program: ExportedProgram) -> None:
        self._program, plain = program, partition_signature(program)
        fakes = [val(node) for node in user_inputs(program)]
        every = (
            (index, axis, to_sympy(size))
            for index, fake in enumerate(fakes)
            if isinstance(fake, torch.Tensor)
            for axis, size in enumerate(fake.shape)
        )
        self.dynamic = [place for place in every if isinstance(place[2], sympy.Basic)]
        self._symbols = {symbol.name: symbol for symbol in plain.symbols}
        # Behind a fallback, a dimension such as `length // 2` may be all there is. It gets a symbol of its own.
        self._aliases: dict[sympy.Expr, sympy.Symbol] = {}
        for index, axis, size in self.dynamic:
            if self.on_host(size) is None:
                name = f"size_{index}_{axis}"
                self._aliases[size] = sympy.Symbol(name, integer=True)
                self._symbols[name] = Symbol(name, index, axis, 1, 0, 0, INT32_MAX)
        inputs = [
            replace(slot, shape=[to_expression(self._aliased(size)) for size in fake.shape])
            if slot.dtype
            else replace(slot, value=self.on_host(fake))
            for slot, fake in zip(plain.inputs, fakes, strict=True)
        ]
        self.signature = Signature(inputs, list(self._symbols.values()), plain.outputs)

    def on_host(self, given: object) -> Expression | None:
        """A size as an expression of the signature's symbols, or None if the engine cannot know it."""
        size = self._aliased(given)
        if isinstance(size, sympy.Basic) and not all(str(symbol) in self._symbols for symbol in size.free_symbols):
            return None
        return None if size is None else to_expression(size)

    def _aliased(self, given: object) -> sympy.Expr | int:
        size = to_sympy(given)
        return size.subs(self._aliases) if isinstance(size, sympy.Basic) and self._aliases else size

    def variants(self, enumerations: dict[str, list[int]]) -> list[Shapes]:
        """In the order in which the engine tries them."""
        decided = [size for *_, size in self.dynamic if all(str(each) in enumerations for each in size.free_symbols)]
        listed = sorted({symbol for size in decided for symbol in size.free_symbols}, key=str)
        found: dict[str, Shapes] = {}
        for values in itertools.product(*(enumerations[str(symbol)] for symbol in listed)):
            fixed = dict(zip(listed, values, strict=True))
            for shapes in [*self._emptying(fixed), Shapes(fixed, self._dims(fixed), True)]:
                found.setdefault(repr(shapes.dims), shapes)
        return list(found.values())

    def _dims(self, fixed: Fixed) -> list[list[int]]:
        known = [(index, axis, size) for index, axis, size in self.dynamic if size.free_symbols <= fixed.keys()]
        return [[index, axis, int(size.subs(fixed))] for index, axis, size in known]

    def _emptying(self, fixed: Fixed) -> list[Shapes]:
        fakes = tensors_in([val(node) for node in [*user_inputs(self._program), *every_call(self._program)]])
        sizes = {to_sympy(size) for fake in fakes for size in fake.shape}
        sizes = {size.subs(fixed) for size in sizes if isinstance(size, sympy.Basic)}
        free = {symbol for *_, size in self.dynamic if len(size.free_symbols) == 1 for symbol in size.free_symbols}
        found = []
        for symbol in sorted(free - fixed.keys(), key=str):
            span = self._symbols.get(str(symbol))
            for value in range(span.min, min(span.min + _SMALL_SIZES, span.max + 1)) if span else ():
                if _least(sizes, symbol, value) == 0:
                    found.append(Shapes({**fixed, symbol: value}, self._dims({**fixed, symbol: value}), False))
        return found


def _least(sizes: set[sympy.Expr], symbol: sympy.Symbol, value: int) -> int | None:
    try:
        results = [size.subs(symbol, value) for size in sizes if symbol in size.free_symbols]
    except (ZeroDivisionError, AssertionError):  # Torch's sympy functions reject what eager rejects.
        return None
    return min((int(each) for each in results if each.is_Integer), default=None)
