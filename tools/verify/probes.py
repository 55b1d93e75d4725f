"""Make up calls for a model from its example: at other sizes, and carrying on from its state."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from pomona.backends.fx.programs import user_inputs
from pomona.backends.partition.signatures import partition_signature
from pomona.compile_specs.expressions import evaluate
from pomona.compile_specs.signature import Signature, Slot
from pomona.runtime_bridge.method import bind

MOST_ELEMENTS = 2**27  # Of one made-up input.
_MADE_UP_SIZE = 32  # Of a dynamic dimension after the first, in a file with no example.
_NO_MAXIMUM = 2**62
_LATER_CALLS = 2


@dataclass(frozen=True)
class Call:
    label: str
    inputs: list[Any] | None  # None if they would be too large.


class Probes:
    """`listed` has the only values that some dynamic sizes may take."""

    def __init__(self, program: ExportedProgram, listed: Mapping[str, Sequence[int]] | None = None) -> None:
        self._signature = partition_signature(program)
        symbols, slots = self._signature.symbols, self._signature.inputs
        self._example = _example(program, self._signature)
        self._sizes = bind(self._signature, self._example)
        self._ends = {
            s.name: [max(s.min, 1) if s.axis is not None else s.min, s.max] for s in symbols if s.max >= 1
        } | dict(listed or {})
        for name, values in (listed or {}).items():
            self._sizes[name] = min(values, key=lambda value: abs(value - self._sizes[name]))
        self._places = {s.name: slots[s.input].name + ("" if s.axis is None else f"[{s.axis}]") for s in symbols}
        self._forms = {s.name: (s.scale, s.offset) for s in symbols}

    def example(self) -> Call:
        return self._call("the example", self._sizes)

    def calls(self, *, has_state: bool, largest: bool = True) -> Iterator[Call]:
        first = self.example()
        yield first
        least = {**self._sizes, **{name: ends[0] for name, ends in self._ends.items() if ends[0] > -_NO_MAXIMUM}}
        start = _positions_in(first)
        for number in range(_LATER_CALLS if has_state else 0):
            yield (later := self._call(f"call {number + 2}, on the state so far", least, start))
            start += _positions_in(later)
        if any(_is_flat(value) for value in self._example):  # Zeros or ones hide most faults.
            yield Call("random values", first.inputs and [_randomized(value) for value in first.inputs])
        for name, ends in self._ends.items():
            for size in dict.fromkeys(ends if largest else ends[:1]):
                if size != self._sizes[name] and abs(size) < _NO_MAXIMUM:
                    scale, offset = self._forms[name]
                    yield self._call(f"{self._places[name]} = {scale * size + offset}", {**self._sizes, name: size})

    def _call(self, label: str, sizes: dict[str, int], start: int = 0) -> Call:
        slots = self._signature.inputs
        shapes = [[evaluate(size, sizes) for size in slot.shape] for slot in slots]
        if sizes != self._sizes and any(math.prod(shape) > MOST_ELEMENTS for shape in shapes):
            return Call(label, None)
        rows = zip(slots, self._example, shapes, strict=True)
        return Call(
            label, [_resized(x, shape, start) if slot.dtype else _scalar(slot, sizes) for slot, x, shape in rows]
        )


def made_up(signature: Signature, sizes: Mapping[str, int]) -> list[Any]:
    """Inputs with no example to go by: random floats, and zeros, which are valid as any index."""

    def tensor(slot: Slot) -> Tensor:
        shape = [evaluate(size, sizes) for size in slot.shape]
        return _randomized(torch.zeros(shape, dtype=getattr(torch, str(slot.dtype))))

    return [tensor(slot) if slot.dtype else _scalar(slot, sizes) for slot in signature.inputs]


def made_up_for(signature: Signature, listed: Mapping[str, Sequence[int]]) -> list[Any]:
    """For a file: a batch of one, and modest other sizes, or the nearest that the file lists."""
    sizes = {s.name: min(max(s.min, _MADE_UP_SIZE if s.axis else 1), s.max) for s in signature.symbols}
    for name in sizes.keys() & listed.keys():
        sizes[name] = min(listed[name], key=lambda size: abs(size - sizes[name]))
    return made_up(signature, sizes)


def _example(program: ExportedProgram, signature: Signature) -> list[Any]:
    if program.example_inputs:
        args, kwargs = program.example_inputs
        order = program.call_spec.in_spec.child(1).context
        leaves = tree_leaves((args, [kwargs[name] for name in order]))
        if len(leaves) == len(user_inputs(program)):
            return [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    return made_up(signature, {symbol.name: min(max(symbol.min, 2), symbol.max) for symbol in signature.symbols})


def _scalar(slot: Slot, sizes: Mapping[str, int]) -> Any:
    return evaluate(slot.value, sizes) if slot.symbolic else slot.value


def _is_flat(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.numel() > 1 and len(value.unique()) == 1


def _randomized(value: Any) -> Any:
    if not (isinstance(value, Tensor) and value.is_floating_point()):
        return value
    return torch.randn(value.shape, generator=torch.Generator().manual_seed(value.numel())).to(value.dtype)


def _is_positions(value: Any) -> bool:
    """Whether `value` is a vector of integers that counts up in ones."""
    is_vector = isinstance(value, Tensor) and value.dtype in (torch.int32, torch.int64) and value.ndim == 1
    return is_vector and len(value) > 0 and bool((value.diff() == 1).all())


def _positions_in(call: Call) -> int:
    return max((len(value) for value in call.inputs or () if _is_positions(value)), default=1)


def _resized(example: Tensor, shape: list[int], start: int) -> Tensor:
    """The example's own values, cropped or repeated, so that indices and masks stay valid. Positions count on."""
    if _is_positions(example):
        return torch.arange(shape[0], dtype=example.dtype) + example[0] + start
    if not example.numel():
        return example.new_zeros(shape)
    for axis, size in enumerate(shape):
        if size != example.shape[axis]:
            example = example.index_select(axis, (torch.arange(size) + start) % example.shape[axis])
    return example
