"""The constants of one asset, each stored once however many functions use it."""

import hashlib
from typing import Any

import numpy as np
import torch

from pomona.backends.coreai.dialect import element_type, ir, narrowed, ops, tensor_type, to_numpy

_SMALL = 4096  # Bytes. The compiler can see into a plain attribute, but it has to copy one.


class Weights:
    def __init__(self) -> None:
        self._by_place: dict[Any, tuple[Any, torch.Tensor]] = {}
        self._by_name: dict[str, Any] = {}
        self._numbers: dict[Any, Any] = {}

    def number(self, value: float, dtype: torch.dtype) -> Any:
        """An integer wraps around into a narrow type, as it does in PyTorch's arithmetic."""
        key = repr(value), dtype
        if key not in self._numbers:
            wide = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.int64)
            self._numbers[key] = self.attribute(wide.to(narrowed(dtype)))
        return self._numbers[key]

    def attribute(self, tensor: torch.Tensor) -> Any:
        if tensor.nbytes <= _SMALL or tensor.dtype == torch.bool:
            return ops.create_constant_attr(to_numpy(tensor), element_type(tensor.dtype))
        place = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if place not in self._by_place:  # Holding the tensor keeps its address from being used again.
            self._by_place[place] = self._resource(to_numpy(tensor), tensor.shape, tensor.dtype), tensor
        return self._by_place[place][0]

    def packed(self, tensor: torch.Tensor, dtype: torch.dtype, bits: int) -> Any:
        """Small integers, in a type of `bits` bits each, the first in the low bits of a byte."""
        codes = tensor.to(torch.uint8).reshape(-1).numpy()
        if 8 % bits:
            data = np.packbits(np.unpackbits(codes[:, None], 1, bits, "little"), bitorder="little")
        else:
            rows = np.pad(codes & (2**bits - 1), (0, -len(codes) % (8 // bits))).reshape(-1, 8 // bits)
            data = rows[:, 0].copy()
            for column in range(1, 8 // bits):
                data |= rows[:, column] << (column * bits)
        return self._resource(data, tensor.shape, dtype)

    def _resource(self, array: Any, shape: torch.Size, dtype: torch.dtype) -> Any:
        """An attribute that refers to the array's own memory, under a name that comes from its content."""
        data = array.reshape(-1).view(np.uint8)
        digest = hashlib.sha256(repr((tuple(shape), narrowed(dtype))).encode())
        digest.update(data)
        name = f"weight_{digest.hexdigest()[:32]}"
        if name not in self._by_name:
            kind = tensor_type(shape, dtype)
            self._by_name[name] = ir.DenseResourceElementsAttr.get_from_buffer(data, name, kind, array.itemsize)
        return self._by_name[name]
