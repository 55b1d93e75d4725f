"""Builds terms: each distinct call once, and none whose result is already known."""

import contextlib
import itertools
import operator
from collections import ChainMap
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_aggregate

from pomona.frontends.hlo.values import Origin, Scalar, Term, Value, aten, extreme

# Folding may make a tensor this large from smaller ones: enough for the causal mask of 4,096 tokens.
_MAX_FOLDED_BYTES = 2**24
# All folded tensors together may take this much, and as much again as the module's own constants.
_FOLDING_BUDGET = 2**28
_MAX_INTERNED_ELEMENTS = 64


class Builder:
    def __init__(self) -> None:
        self.fake_mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
        self.trace = ""
        self._serials = itertools.count()
        self._calls: ChainMap[Hashable, Any] = ChainMap()
        self._constants: dict[Hashable, Term] = {}
        self._budget = _FOLDING_BUDGET

    def __call__(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        """Call an operator on whole tensors. Gives a value, or a tuple of them."""
        args = _substitute(args, Value, self.whole)
        if target is aten.reshape.default and args[0].target is target:
            args = (args[0].args[0], args[1])
        key = (target, _key(args), _key(tuple(kwargs.items())))
        if key not in self._calls:
            self._calls[key] = self._call(target, args, kwargs)
        return self._calls[key]

    def map(self, target: Any, *operands: Value | Scalar, **kwargs: Any) -> Value:
        """Call an elementwise operator in the layout of its largest operand, broadcasting nothing in memory."""
        dtype = next(x.dtype for x in reversed(operands) if isinstance(x, Value))
        values = [x if isinstance(x, Value) else self.scalar(x, dtype) for x in operands]
        columns = itertools.zip_longest(*(reversed(x.shape) for x in values), fillvalue=1)
        shape = [next((size for size in sizes if size != 1), 1) for sizes in columns][::-1]
        values = [x.expand(shape) for x in values]
        if (unchanged := _without_effect(target, values)) is not None:
            return unchanged
        varying = {axis for x in values for axis in x.varying}
        leader = max(values, key=lambda x: (len(x.varying), x.term.known is None))
        if len(leader.varying) == len(varying):
            layout = leader.layout
        else:
            layout = [axis if axis in varying else None for axis in range(min(varying), len(shape))]
        placed = tuple(x.pick(layout) for x in values)
        result = self(target, *map(self._broadcastable, placed), **kwargs)
        if result.term.known is None:
            result.term.origin = Origin(target, placed)
        return result.expand(placed[0].shape).place(layout, shape)

    def where(self, condition: Value, x: Value | Scalar, y: Value | Scalar) -> Value:
        return self.map(aten.where.self, condition, x, y)

    def maximum(self, x: Value, y: Value | Scalar) -> Value:
        return x | y if x.dtype == torch.bool else self.map(aten.maximum.default, x, y)

    def minimum(self, x: Value, y: Value | Scalar) -> Value:
        return x & y if x.dtype == torch.bool else self.map(aten.minimum.default, x, y)

    def reduce(self, target: Any, x: Value, axes: Sequence[int], **kwargs: Any) -> Value:
        """Call a reduction that takes (x, axes, keepdim), in the layout that `x` has. Keeps the axes, at size 1."""
        axes = [axis for axis in axes if x.shape[axis] != 1]
        if not axes:
            return x
        if not set(axes) <= set(x.varying):
            x = Value.of(self.whole(x))
        behind = sorted(x.axes[axis] or 0 for axis in axes)
        result = self(target, x.term, behind, True, **kwargs)
        if result.term.known is None:
            result.term.origin = Origin(target, (Value.of(x.term),), tuple(behind))
        return result.pick(x.axes, [1 if axis in axes else size for axis, size in enumerate(x.shape)])

    def concatenate(self, parts: Sequence[Value], axis: int) -> Value:
        parts = [part for part in parts if part.shape[axis]] or parts[:1]
        return parts[0] if len(parts) == 1 else self(aten.cat.default, parts, axis)

    def iota(self, shape: Sequence[int], axis: int, dtype: torch.dtype = torch.int32) -> Value:
        counter = torch.int32 if shape[axis] < 2**31 else torch.int64
        return self(aten.arange.start_step, 0, shape[axis], dtype=counter).to(dtype).place([axis], shape)

    def scalar(self, number: Scalar, dtype: torch.dtype) -> Value:
        return self.constant(torch.tensor(number, dtype=dtype))

    def constant(self, tensor: torch.Tensor) -> Value:
        """A constant of the module's own."""
        if tensor.dim() and tensor.numel() and not any(tensor.stride()):
            return self.constant(tensor[(0,) * tensor.dim()]).expand(tensor.shape)
        count = len(self._constants)
        value = self._intern(tensor)
        self._budget += tensor.nbytes * (len(self._constants) - count)
        return value

    def parameter(self, shape: Sequence[int], dtype: torch.dtype) -> Value:
        return Value.of(Term(self, next(self._serials), self.empty(shape, dtype)))

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        with self.fake_mode:
            return torch.empty(shape, dtype=dtype)

    def record(self, target: Any, args: tuple[Any, ...], fake: Any, **kwargs: Any) -> Any:
        """Add a call as it is, with this as the shape and type of its result."""
        term = Term(self, next(self._serials), fake, target, args, tuple(kwargs.items()), trace=self.trace)
        if isinstance(fake, torch.Tensor):
            return Value.of(term)
        return tuple(self.record(operator.getitem, (term, index), part) for index, part in enumerate(fake))

    @contextlib.contextmanager
    def subgraph(self) -> Iterator[int]:
        """Keep the terms built inside from being used outside. Gives a serial that is below all of theirs."""
        self._calls = self._calls.new_child()
        try:
            yield next(self._serials)
        finally:
            self._calls = self._calls.parents

    def whole(self, x: Value) -> Term:
        """A term with exactly the shape and the order of `x`."""
        term = self._arranged(x)
        return term if term.fake.shape == x.shape else self(aten.expand.default, term, list(x.shape)).term

    def _arranged(self, x: Value) -> Term:
        """A term in the order of `x`, of size 1 along the axes that do not vary."""
        term, shape = x.term, x.compact().shape
        order = [axis for axis in x.axes if axis is not None]
        if order != sorted(order):
            spare = [axis for axis in range(term.fake.dim()) if axis not in order]
            order = [spare.pop(0) if axis is None else axis for axis in x.axes if axis is not None or spare]
            term = self(aten.permute.default, term, spare + order).term
        return term if term.fake.shape == shape else self(aten.reshape.default, term, list(shape)).term

    def _broadcastable(self, x: Value) -> Term:
        """A term that PyTorch's own broadcasting brings to `x`."""
        if x.term.fake.dim() <= x.rank and Value.of(x.term).expand(x.shape) == x:
            return x.term
        return self._arranged(x.pick(range(min(x.varying, default=x.rank), x.rank)))

    def _call(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.fake_mode:
            fake = target(*_substitute(args, Term, lambda term: term.fake), **kwargs)
        operands = terms_in(args)
        if any(term.known is None for term in operands) or not _is_pure(target):
            return self.record(target, args, fake, **kwargs)
        known = _substitute(args, Term, lambda term: term.known)
        if target is aten.expand.default:  # known, so that folding can go on, but never stored
            result = self.record(target, args, fake)
            result.term.known = target(*known)
            return result
        if not self._afford(target, operands, [fake] if isinstance(fake, torch.Tensor) else fake):
            return self.record(target, args, fake, **kwargs)
        result = target(*known, **kwargs)
        return self._folded(result) if isinstance(result, torch.Tensor) else tuple(map(self._folded, result))

    def _afford(self, target: Any, operands: list[Term], results: Sequence[torch.Tensor]) -> bool:
        """Whether to fold a call on known operands, paying for it if so."""
        limit = max(_MAX_FOLDED_BYTES, sum(term.fake.nbytes for term in operands if term.is_constant))
        cost = sum(result.nbytes for result in results)
        if cost > limit or any(term.fake.nbytes > limit for term in operands):
            return False
        if target is aten.permute.default or target is aten.slice.Tensor:
            return True
        if cost > self._budget:
            return False
        self._budget -= cost
        return True

    def _folded(self, tensor: torch.Tensor) -> Value:
        # A mask that is all true or all false becomes one value, so that what it selects can be dropped.
        if tensor.dtype == torch.bool and tensor.numel() and tensor.all() == tensor.any():
            return self._intern(tensor.all()).expand(tensor.shape)
        return self._intern(tensor)

    def _intern(self, tensor: torch.Tensor) -> Value:
        key: Hashable = id(tensor)
        if tensor.numel() <= _MAX_INTERNED_ELEMENTS:
            bits = tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
            key = (tensor.dtype, tensor.shape, bits.numpy().tobytes())
        if key not in self._constants:
            self._constants[key] = Term(self, next(self._serials), self.empty(tensor.shape, tensor.dtype), known=tensor)
        return Value.of(self._constants[key])


def terms_in(args: Any) -> list[Term]:
    found: list[Term] = []
    _substitute(args, Term, found.append)
    return found


def _substitute(args: Any, kind: type, replace: Any) -> Any:
    return map_aggregate(args, lambda item: replace(item) if isinstance(item, kind) else item)


def _key(item: Any) -> Hashable:
    if isinstance(item, tuple | list):
        return tuple(map(_key, item))
    return repr(item) if isinstance(item, float | bool) else item  # 0.0, -0.0 and False must differ


def _is_pure(target: Any) -> bool:
    return target.namespace == "aten" and torch.Tag.nondeterministic_seeded not in target.tags


def neutral(target: Any, dtype: torch.dtype) -> Scalar | None:
    """The operand that leaves the other one as it is."""
    if target is aten.maximum.default or target is aten.minimum.default:
        return extreme(dtype, highest=target is aten.minimum.default)
    return _NEUTRALS.get(target)


_NEUTRALS = {
    aten.add.Tensor: 0,
    aten.mul.Tensor: 1,
    aten.logical_and.default: True,
    aten.logical_or.default: False,
}


def _without_effect(target: Any, operands: list[Value]) -> Value | None:
    """The operand that an elementwise call would return unchanged."""
    if target is aten.where.self:
        return None if (choice := operands[0].scalar) is None else operands[1 if choice else 2]
    dtype = operands[0].dtype
    if (number := neutral(target, dtype)) is None or (target is aten.add.Tensor and dtype.is_floating_point):
        return None  # -0.0 + 0.0 is 0.0
    x, y = operands
    return x if y.scalar == number else y if x.scalar == number else None
