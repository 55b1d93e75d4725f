"""The constants of one asset, each stored once however many functions use it."""

import hashlib
import math
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from pomona.backends.coreai.ir.bindings import (
    Attribute,
    Module,
    element_type,
    ir,
    narrowed,
    operations,
    ops,
    tensor_type,
    to_numpy,
)
from pomona.backends.fx.programs import identity

_SMALL = 64  # Elements. The compiler can see into a plain attribute, but it has to copy one.
_MOST_FOLDED = 4096  # Elements.
_SAME_BYTES = ("coreai.reshape", "coreai.expand_dims", "coreai.shrink_dims")
_ALIGNMENT = 4  # Enough for the widest type.


class Weights:
    def __init__(self) -> None:
        self._by_place: dict[object, tuple[Attribute, torch.Tensor]] = {}
        self._by_name: dict[str, Attribute] = {}
        self._numbers: dict[object, Attribute] = {}

    def number(self, value: float, dtype: torch.dtype) -> Attribute:
        """An integer wraps around into a narrow type, as it does in PyTorch's arithmetic."""
        key = repr(value), dtype
        if key not in self._numbers:
            wide = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.int64)
            self._numbers[key] = self.attribute(wide.to(narrowed(dtype)))
        return self._numbers[key]

    def attribute(self, tensor: torch.Tensor) -> Attribute:
        if tensor.numel() <= _SMALL or tensor.dtype == torch.bool:
            return ops.create_constant_attr(to_numpy(tensor), element_type(tensor.dtype))
        place = identity(tensor)
        if place not in self._by_place:  # Holding the tensor keeps its address from being used again.
            self._by_place[place] = self._resource(to_numpy(tensor), tensor_type(tensor.shape, tensor.dtype)), tensor
        return self._by_place[place][0]

    def packed(self, tensor: torch.Tensor, dtype: torch.dtype, bits: int) -> Attribute:
        """Small integers, in a type of `bits` bits each, the first in the low bits of a byte."""
        codes = tensor.to(torch.uint8).reshape(-1).numpy()
        if 8 % bits:
            data = np.packbits(np.unpackbits(codes[:, None], 1, bits, "little"), bitorder="little")
        else:
            rows = np.pad(codes & (2**bits - 1), (0, -len(codes) % (8 // bits))).reshape(-1, 8 // bits)
            data = rows[:, 0].copy()
            for column in range(1, 8 // bits):
                data |= rows[:, column] << (column * bits)
        return self._resource(data, tensor_type(tensor.shape, dtype))

    def lay_out(self, module: Module) -> None:
        """Store a weight transposed if that is the only way it is read. Or Core AI transposes it in every call."""
        tensors = dict(self._by_place.values())
        constants = defaultdict(list)
        for constant in operations(module, "coreai.constant"):
            if constant.attributes["value"] in tensors:
                constants[constant.attributes["value"]].append(constant.result)
        for attribute, results in constants.items():
            readers = [use.owner.operation for result in results for use in result.uses]
            if len(orders := set(map(_permutation, readers))) != 1 or (order := orders.pop()) is None:
                continue
            stored = self.attribute(tensors[attribute].permute(order))
            for reader in readers:
                reader.result.replace_all_uses_with(ops.ConstantOp(value=stored, ip=ir.InsertionPoint(reader)).result)
                reader.erase()
            for result in results:
                result.owner.erase()

    def rename_folded(self, module: Module) -> None:
        """The compiler names the constants that it makes by a hash that differs in every process."""
        renamed: dict[Attribute, Attribute] = {}
        for constant in operations(module, "coreai.constant"):
            if str(value := constant.attributes["value"]).startswith("dense_resource<resource_"):
                if value not in renamed:
                    renamed[value] = self._resource(_contents(value), constant.result.type)
                constant.attributes["value"] = renamed[value]

    def _resource(self, array: np.ndarray, kind: object) -> Attribute:
        """An attribute that refers to the array's own memory, under a name that comes from its content."""
        data = array.reshape(-1).view(np.uint8)
        data = data.copy() if data.ctypes.data % _ALIGNMENT else data
        digest = hashlib.sha256(str(kind).encode())
        digest.update(data.data)
        name = f"weight_{digest.hexdigest()[:32]}"
        if name not in self._by_name:
            self._by_name[name] = ir.DenseResourceElementsAttr.get_from_buffer(data, name, kind, _ALIGNMENT)
        return self._by_name[name]


def should_fold(operation: Any) -> bool:
    """Left to itself, the compiler stores a converted weight in its wider type, beside the weight."""
    shapes = [getattr(result.type, "shape", ()) for result in operation.results]
    return operation.name in _SAME_BYTES or all(math.prod(shape) <= _MOST_FOLDED for shape in shapes)


def _permutation(operation: Any) -> tuple[int, ...] | None:
    """The order of axes, if this is a transpose."""
    if operation.name != "coreai.transpose":
        return None
    return tuple(np.array(operation.operands[1].owner.attributes["value"]).tolist())


def _contents(resource: Attribute) -> np.ndarray:
    """The bindings give a resource's bytes only in a module's text, in hexadecimal, after 4 bytes of alignment."""
    scratch = ir.Module.create()
    ops.ConstantOp(value=resource, ip=ir.InsertionPoint(scratch.body))
    data = bytes.fromhex(scratch.operation.get_asm().partition('"0x')[2].partition('"')[0])
    return np.frombuffer(data, np.uint8, offset=4).copy()
