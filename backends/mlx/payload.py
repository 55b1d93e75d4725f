"""Encode an MLX graph as a payload, with its large weights set aside. docs/formats.md has the format."""

import hashlib
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch

from pomona.backends.fx.sizes import to_expression
from pomona.backends.mlx.ir.values import Body, Operand, Step, Value, nested, reads
from pomona.backends.private.spool import CHUNK, PIECE, Data, Spool
from pomona.compile_specs.envelope import MLX_KEY_PREFIX

Record: TypeAlias = dict[str, object]  # One map of the payload.

_INLINE_BYTES = 64


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class WeightStore:
    """The weights of one .pte, by a key that comes from their content, so that each is stored once."""

    def __init__(self) -> None:
        self.blobs: dict[str, Data] = {}
        self._spool = Spool()

    def describe(self, tensor: torch.Tensor) -> Record:
        entry: Record = {"dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape)}
        data, width = _bytes_of(tensor), tensor.element_size()
        if len(data) <= _INLINE_BYTES:
            return {**entry, "data": bytes(data)}
        run = bytes(data[:width]) * (min(CHUNK, len(data)) // width)
        if all(run.startswith(chunk) for chunk in _cut(data, len(run))):
            return {**entry, "data": run[:width]}
        digest = hashlib.sha256(repr(entry).encode())
        digest.update(data)
        key = MLX_KEY_PREFIX + digest.hexdigest()[:32]
        if key not in self.blobs:
            self.blobs |= self._spool.entries(key, _cut(data, PIECE))
        return {**entry, "key": key, "checksum": zlib.crc32(data)}


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    """In row-major order, and with no copy if they lie so."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().data


def _cut(data: memoryview, size: int) -> list[memoryview]:
    return [data[start : start + size] for start in range(0, len(data), size)]


class Encoder:
    def __init__(self, store: WeightStore, states: Mapping[Value, tuple[str, torch.Tensor]]) -> None:
        self._store, self._states = store, states
        self._registers: dict[Value, int] = {}
        self._weights: list[Record] = []

    def program(self, inputs: Mapping[str, Operand], body: Body, updates: Sequence[str]) -> Record:
        """`body` yields the new value of each state in `updates`, and then the outputs."""
        described = [self._input(name, value) for name, value in inputs.items()]
        for state in self._states:
            self._register(state)
        steps, yields = self._argument(body)
        names: dict[str, int] = {}
        origins = [[names.setdefault(name, len(names)) for name in step.origin] for step in body.steps]
        return {
            "registers": len(self._registers),
            "inputs": described,
            "weights": self._weights,
            "steps": steps,
            "origins": origins,
            "names": list(names),
            "updates": list(zip(updates, yields, strict=False)),
            "outputs": yields[len(updates) :],
        }

    def _input(self, name: str, value: Operand) -> Record:
        if not isinstance(value, Value):
            return {"name": name, "symbol": str(value)}
        return {"name": name, "register": self._register(value), "dtype": dtype_name(value.dtype), "rank": value.ndim}

    def _register(self, value: Value) -> int:
        if value not in self._registers:
            register = self._registers[value] = len(self._registers)
            if value in self._states:
                name, initial = self._states[value]
                self._weights.append({"register": register, "state": name, **self._store.describe(initial)})
            elif value.constant is not None:
                self._weights.append({"register": register, **self._store.describe(value.constant)})
        return self._registers[value]

    def _argument(self, argument: object) -> Any:
        if isinstance(argument, Value):
            return self._register(argument)
        if isinstance(argument, Body):
            return [self._steps(argument), self._argument(argument.yields)]
        if isinstance(argument, list | tuple):
            return [self._argument(item) for item in argument]
        return dtype_name(argument) if isinstance(argument, torch.dtype) else to_expression(argument)

    def _steps(self, body: Body) -> list[object]:
        last_reader: dict[Value, Step] = {value: step for step in body.steps for value in (*reads(step), *step.results)}
        ends: dict[Step, list[Value]] = {step: [] for step in body.steps}
        kept = set(body.yields)
        for value in nested([step.results for step in body.steps], Value):
            if value not in kept:
                ends[last_reader[value]].append(value)
        return [
            [step.name, *self._argument([step.results, step.arguments]), step.on_host, self._argument(ends[step])]
            for step in body.steps
        ]
