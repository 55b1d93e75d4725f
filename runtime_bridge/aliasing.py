"""Check that the inputs which a call changes can be written back to, as views of the caller's memory."""

from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
import torch

from pomona.compile_specs.signature import Signature
from pomona.errors import PomonaError

Array = torch.Tensor | np.ndarray


def check(signature: Signature, given: Sequence[object]) -> None:
    """`given` are the caller's own values. One of the wrong type is left to the check of the call."""
    names = [slot.name for slot in signature.inputs]
    arrays = {index: value for index, value in enumerate(given) if isinstance(value, Array)}
    for index in (each for each in signature.mutated_inputs if each in arrays):
        if reason := _why_unwritable(arrays[index]):
            raise PomonaError(f"The model changes the input {names[index]!r} in place, but it {reason}.")
        for other, value in arrays.items():
            if [other, index] in signature.tied_inputs:
                if _memory(value).__array_interface__ != _memory(arrays[index]).__array_interface__:
                    raise PomonaError(
                        f"The inputs {names[other]!r} and {names[index]!r} differ, but were one tensor at export, "
                        "which the model changes in place. Export it with a tensor of its own for each."
                    )
            elif other != index and _overlap(arrays[index], value):
                raise PomonaError(
                    f"The model changes the input {names[index]!r} in place, which shares memory with "
                    f"{names[other]!r}. Export took them to be apart: pass a clone for one."
                )


def _why_unwritable(value: Array) -> str | None:
    if isinstance(value, torch.Tensor):
        if value.is_inference() and not torch.is_inference_mode_enabled():
            return "was made under inference_mode, and this call is not"
    elif not value.flags.writeable:
        return "is read-only"
    memory = _memory(value)
    is_expanded = any(size > 1 and not stride for size, stride in zip(memory.shape, memory.strides, strict=True))
    return "is expanded, so that its elements share memory" if is_expanded and memory.size else None


def _overlap(a: Array, b: Array) -> bool:
    on_device = [each for each in (a, b) if isinstance(each, torch.Tensor) and not each.is_cpu]
    # There data_ptr() is a buffer's handle plus an offset, so the addresses of two buffers can seem to meet.
    if on_device and (len(on_device) == 1 or len({each.untyped_storage().data_ptr() for each in on_device}) == 2):
        return False
    return bool(np.shares_memory(_memory(a), _memory(b)))


def _memory(value: Array) -> np.ndarray:
    """An array over the same addresses, on whatever device they are. Its elements must not be read."""
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    width = value.element_size()
    layout = {"shape": tuple(value.shape), "strides": tuple(width * step for step in value.stride())}
    interface = {**layout, "typestr": f"|V{width}", "data": (value.data_ptr() or 1, True), "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
