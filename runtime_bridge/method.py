"""One method of a loaded program: from the caller's arguments to ExecuTorch's inputs, and back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from pomona.compile_specs.signature import Signature
from pomona.errors import PomonaError
from pomona.runtime_bridge import aliasing, trees

_REMEMBERED_CALLS = 1024


class Method:
    """A method that no partitioner of ours lowered has no signature. It returns flat values, as ExecuTorch does."""

    def __init__(self, name: str, signature: Signature | None, dim_orders: list[list[int]]) -> None:
        self.name, self.signature = name, signature
        self._orders = [order if order != sorted(order) else None for order in dim_orders]
        self._is_flat = not signature or signature.input_tree[2] == [
            ["tuple", None, [None] * len(dim_orders)],
            ["dict", [], []],
        ]
        self._optional = signature.optional_inputs if signature else []
        self._accepted: set[Any] = set()  # Checking costs more than a small model does, so skip a repeated one.

    def leaves(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
        """The caller's values, one for each input."""
        if not self.signature:
            args, kwargs = tree_leaves((args, kwargs)), {}
        if self._is_flat and not kwargs and len(args) == len(self._orders):
            return args
        names = [slot.name for slot in self.signature.inputs] if self.signature else []
        if self.signature and not self._is_flat:
            (_, _, positional), (_, keys, named) = self.signature.input_tree[2]
        else:
            positional, keys, named = [None] * len(self._orders), [], []
        # As in Python, a parameter may be given by position or by name, however it was at export.
        known = names if all(tree is None for tree in positional) else []
        parameters = [*(known[: len(positional)] or [f"argument {i}" for i in range(len(positional))]), *keys]
        left_out = {names[index] for index in self._optional if index >= len(args)}
        if len(args) > len(parameters) or {*kwargs, *left_out} != set(parameters[len(args) :]):
            given = f"{len(args)}" + (f" and {', '.join(kwargs)}" if kwargs else "")
            raise PomonaError(f"{self.name} takes {len(parameters)} input(s) ({', '.join(parameters)}), got {given}.")
        values = [*args, *(kwargs.get(name) for name in parameters[len(args) :])]
        rows = zip([*positional, *named], values, parameters, strict=True)
        return [leaf for tree, value, name in rows for leaf in trees.flatten(tree, value, f"Input {name!r}")]

    def inputs(self, leaves: Sequence[Any]) -> list[Any]:
        """Checked inputs, with each tensor on the CPU and dense in the order that the method wants."""
        inputs: list[Any] = []
        kinds: list[Any] = []
        for value, order in zip(leaves, self._orders, strict=True):
            if value is None and len(inputs) in self._optional and isinstance(inputs[0], torch.Tensor):
                value = torch.zeros_like(inputs[0])
            if not isinstance(value, torch.Tensor):
                value = self._converted(value, len(inputs))
            if isinstance(value, torch.Tensor):
                if type(value) is not torch.Tensor or not _is_plain(value):
                    value = self._plain(value, len(inputs))
                if order and len(order) == value.dim():
                    value = value.permute(order).contiguous().permute(np.argsort(order).tolist())
                else:
                    value = value.contiguous()
                kinds.append((value.dtype, value.shape))
            else:
                kinds.append(repr(value))  # Which tells 1 from 1.0 and True, and 0.0 from -0.0.
            inputs.append(value)
        if self.signature and (kind := tuple(kinds)) not in self._accepted:
            self.signature.bind(inputs)
            if len(self._accepted) < _REMEMBERED_CALLS:
                self._accepted.add(kind)
        if self.signature and (self.signature.mutated_inputs or self.signature.tied_inputs):
            aliasing.check(self.signature, leaves, inputs)
        return inputs

    def result(self, outputs: list[Any], leaves: Sequence[Any]) -> Any:
        """What eager returns. Inputs that eager changes in place are changed too."""
        if not self.signature:
            return outputs[0] if len(outputs) == 1 else tuple(outputs)
        for index in self.signature.mutated_inputs:
            target, value = leaves[index], outputs.pop(0)
            if isinstance(target, torch.Tensor):
                target.detach().copy_(value)
            else:
                target[...] = value.numpy()
        return trees.build(self.signature.output_tree, iter(outputs))

    def _plain(self, value: torch.Tensor, index: int) -> torch.Tensor:
        """A tensor whose memory holds its values as they are."""
        if value.layout != torch.strided or value.is_nested or value.is_quantized or value.is_meta:
            raise self._wrong(index, "a sparse, nested, quantized or meta tensor")
        if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise self._wrong(index, f"a {type(value).__name__}")
        return value.detach().cpu().resolve_conj().resolve_neg()

    def _converted(self, value: Any, index: int) -> Any:
        if isinstance(value, np.generic) and self.signature and self.signature.inputs[index].dtype is None:
            value = value.item()
        if isinstance(value, np.ndarray | np.generic):
            try:
                return torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
            except TypeError:
                raise self._wrong(index, f"an array of {value.dtype}") from None
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise self._wrong(index, "beyond 64 bits")
        if value is None or isinstance(value, int | float | str):
            return value
        raise self._wrong(index, f"of type {type(value).__name__}")

    def _wrong(self, index: int, given: str) -> PomonaError:
        if not self.signature:
            return PomonaError(f"Input {index} is {given}, expected a tensor or a number.")
        slot = self.signature.inputs[index]
        return PomonaError(f"Input {slot.name!r} is {given}, expected {self.signature.describe(slot)}.")


def _is_plain(x: torch.Tensor) -> bool:
    is_odd = x.requires_grad or x.is_neg() or x.is_conj() or x.is_nested or x.is_quantized
    return x.is_cpu and x.layout is torch.strided and not is_odd
