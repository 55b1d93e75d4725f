"""A StableHLO module as plain data, which every input form is read into."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

# PyTorch has few kernels for these types, so their bits travel in the signed type of the same width.
CARRIERS = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class Refusal(Exception):
    """Why one instruction cannot be translated exactly. The translator gathers these into one error."""


@dataclass(frozen=True, slots=True)
class TensorType:
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def carrier(self) -> torch.dtype:
        """The dtype that holds such a tensor inside the graph."""
        return CARRIERS.get(self.dtype, self.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


@dataclass(frozen=True, slots=True)
class ForeignType:
    """A type with no counterpart here: complex, float8, a token, a dynamic shape."""

    spelling: str


Type = TensorType | ForeignType | tuple["Type", ...]


@dataclass(frozen=True, slots=True, eq=False)
class Variable:
    type: Type


@dataclass(frozen=True, slots=True, eq=False)
class Op:
    name: str  # without its dialect if that is stablehlo or func
    operands: tuple[Variable, ...]
    results: tuple[Variable, ...]
    attributes: Mapping[str, Any]
    regions: tuple[Block, ...]
    label: str  # the name that the file gives this instruction, or ""
    frames: tuple[str, ...]  # the source lines that made it, outermost first

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    @property
    def callee(self) -> str:
        """The function that this instruction calls, if any."""
        return self.get("callee") or self.get("decomposition", "")

    @property
    def result(self) -> TensorType:
        return self.result_type(0)

    def result_type(self, index: int) -> TensorType:
        return _tensor_type(self.results[index])

    def operand(self, index: int) -> TensorType:
        return _tensor_type(self.operands[index])


@dataclass(frozen=True, slots=True, eq=False)
class Block:
    parameters: tuple[Variable, ...]
    ops: tuple[Op, ...]
    returns: tuple[Variable, ...]


@dataclass(frozen=True, slots=True)
class Module:
    functions: Mapping[str, Block]
    entry: str
    partitions: int


def _tensor_type(variable: Variable) -> TensorType:
    if not isinstance(variable.type, TensorType):
        raise Refusal("it works on a tuple where a tensor is needed")
    return variable.type
