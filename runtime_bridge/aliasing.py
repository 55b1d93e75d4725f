"""Check that a call's inputs share memory as those of the export did, and that the ones to change can be changed."""

from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
import torch

from pomona.compile_specs.signature import Signature
from pomona.errors import PomonaError

Array = torch.Tensor | np.ndarray


def check(signature: Signature, given: Sequence[Array], converted: Sequence[torch.Tensor]) -> None:
    """`given` are the caller's own values, and `converted` their dense forms."""
    names = [slot.name for slot in signature.inputs]
    for ignored, read in signature.tied_inputs:
        is_same = _memory(given[ignored]).__array_interface__ == _memory(given[read]).__array_interface__
        may_be_a_copy = read not in signature.mutated_inputs
        if not is_same and not (may_be_a_copy and torch.equal(converted[ignored], converted[read])):
            raise PomonaError(
                f"The inputs {names[ignored]!r} and {names[read]!r} differ, but were one tensor at export, so the "
                "model reads only the second. Export it with a tensor of its own for each."
            )
    for index in signature.mutated_inputs:
        if reason := _why_unwritable(given[index]):
            raise PomonaError(f"The model changes the input {names[index]!r} in place, but it {reason}.")
        for other, value in enumerate(given):
            is_read = other != index and [other, index] not in signature.tied_inputs and isinstance(value, Array)
            if is_read and _overlap(given[index], value):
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
