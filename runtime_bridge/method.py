"""One method of a loaded program: from the caller's arguments to the values that native/core runs, and back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from pomona.compile_specs.signature import Signature
from pomona.errors import PomonaError
from pomona.runtime_bridge import aliasing, trees
from pomona.runtime_bridge.registry import native


class Method:
    """A method that no partitioner of ours lowered has no signature. It returns flat values, as ExecuTorch does."""

    def __init__(self, name: str, signature: Signature | None, input_count: int) -> None:
        self.name, self.signature, self._count = name, signature, input_count
        self._is_flat = not signature or signature.input_tree[2] == [
            ["tuple", None, [None] * input_count],
            ["dict", [], []],
        ]
        self._optional = signature.optional_inputs if signature else []

    def leaves(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
        """The caller's values, one for each input."""
        if not self.signature:
            args, kwargs = tree_leaves((args, kwargs)), {}
        if self._is_flat and not kwargs and len(args) == self._count:
            return args
        names = [slot.name for slot in self.signature.inputs] if self.signature else []
        if self.signature and not self._is_flat:
            (_, _, positional), (_, keys, named) = self.signature.input_tree[2]
        else:
            positional, keys, named = [None] * self._count, [], []
        # As in Python, a parameter may be given by position or by name, however it was at export.
        known = names if all(tree is None for tree in positional) else []
        parameters = [*(known[: len(positional)] or [f"argument {i}" for i in range(len(positional))]), *keys]
        optional, given = [names[index] for index in self._optional], [*args, *kwargs.values()]
        places = native().match_arguments(self.name, parameters, optional, len(args), list(kwargs))
        values = [None if place is None else given[place] for place in places]
        rows = zip([*positional, *named], values, parameters, strict=True)
        return [leaf for tree, value, name in rows for leaf in trees.flatten(tree, value, f"Input {name!r}")]

    def inputs(self, leaves: Sequence[Any]) -> list[Any]:
        """Numbers, texts, None, and tensors whose memory holds their values."""
        inputs = list(leaves)
        if not native().are_plain_tensors(inputs):
            inputs = [self._converted(x, index) for index, x in enumerate(leaves)]
        if self.signature and self.signature.mutated_inputs:
            aliasing.check(self.signature, leaves)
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
        tree = self.signature.output_tree
        return outputs[0] if tree is None else trees.build(tree, iter(outputs))

    def _plain(self, value: torch.Tensor, index: int) -> torch.Tensor:
        """A tensor whose memory holds its values as they are."""
        if value.layout != torch.strided or value.is_nested or value.is_quantized or value.is_meta:
            raise self._wrong(index, "a sparse, nested, quantized or meta tensor")
        if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise self._wrong(index, f"a {type(value).__name__}")
        return value.detach().cpu().resolve_conj().resolve_neg()

    def _converted(self, value: Any, index: int) -> Any:
        if isinstance(value, torch.Tensor):
            return self._plain(value, index)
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


def bind(signature: Signature, inputs: Sequence[Any]) -> dict[str, int]:
    """Check the types, shapes and constants of a call as a run would, and return the value of each symbol."""
    return native().bind(signature.to_bytes(), list(inputs))
