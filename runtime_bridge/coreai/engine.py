"""Run one Core AI partition, with its state."""

import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from coreai.runtime import NDArray

from pomona.compile_specs.coreai_assets import Fetch, fetch_checked
from pomona.compile_specs.coreai_manifest import FAILED, Manifest, State, Variant, extent_name, input_name, output_name
from pomona.compile_specs.signature import Slot
from pomona.errors import PomonaError
from pomona.runtime_bridge.context import LoadContext
from pomona.runtime_bridge.coreai import loop
from pomona.runtime_bridge.coreai.calls import Call, check_ranges, extent_length, plan_call
from pomona.runtime_bridge.coreai.loading import LoadedAsset, load_best

_REMEMBERED_CALLS = 256


def open_engine(payload: bytes, fetch: Fetch, context: LoadContext | None, method: str) -> "Engine":
    """`fetch` reads the .pte's named data. Neither it nor its results are used after this returns."""
    manifest = Manifest.from_bytes(payload)
    shared = context.shared if context else {}
    key = "coreai " + " ".join(asset.name for asset in manifest.assets)
    if key not in shared and any(variant.function for variant in manifest.variants):
        shared[key] = load_best(manifest.assets, fetch, context.sidecar_dir if context else None)
        if context:
            context.assets.append(shared[key].asset.kind)
    return Engine(manifest, shared.get(key), {each.name: _initial(each, fetch) for each in manifest.state}, context)


def _held_as(dtype: str) -> torch.dtype:
    return torch.int32 if dtype == "int64" else getattr(torch, dtype)


def _initial(state: State, fetch: Fetch) -> torch.Tensor | None:
    if state.initial is None:
        return None
    dtype = _held_as(state.dtype)
    if state.initial.size != math.prod(state.shape) * dtype.itemsize or not state.initial.size:
        raise PomonaError(f"The Core AI payload is damaged: the first value of {state.name!r} has the wrong size.")
    data = fetch_checked(state.initial, fetch, f"the first value of {state.name!r}")
    return torch.frombuffer(bytearray(data), dtype=dtype).reshape(state.shape)


def _as_tensor(array: Any) -> torch.Tensor:
    return torch.from_dlpack(array._tensor.to_dlpack())  # NumPy, the public way, has no bfloat16.


class Engine:
    def __init__(
        self,
        manifest: Manifest,
        asset: LoadedAsset | None,
        initial: dict[str, torch.Tensor | None],
        context: LoadContext | None,
    ) -> None:
        self.manifest, self.input_count = manifest, len(manifest.signature.inputs)
        self._asset, self._initial, self._context = asset, initial, context
        self._state = context.state if context else {}
        self._functions = {each.function: self._load(each) for each in manifest.variants if each.function}
        self._outputs = [
            (output_name(i), getattr(torch, s.dtype or "")) for i, s in enumerate(manifest.signature.outputs)
        ]
        self._calls: dict[Any, Call] = {}
        self._lock = threading.Lock()
        self._is_broken = False

    def _load(self, variant: Variant) -> tuple[Any, list[str]]:
        """A function and its inputs' names, checked against the manifest: Core AI may abort on a wrong argument."""
        assert self._asset is not None
        name = variant.function
        try:
            function = self._asset.model.load_function(name)
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            raise PomonaError(f"The function {name!r} of {self._asset.asset.name} does not load: {error}") from error
        description, slots = function.desc, self.manifest.signature.inputs
        declared: dict[str, Any] = {input_name(index): slot for index, slot in enumerate(slots) if slot.dtype}
        declared |= {state.argument: state for state in self.manifest.state}
        declared |= {extent_name(index): Slot("", "int32", ["length"]) for index in range(len(variant.extents))}
        found = {each: description.input_descriptor(each) for each in description.input_names}
        found |= {each: description.state_descriptor(each) for each in description.state_names}
        written = {state.argument for state in self.manifest.state if state.written and 0 not in state.shape}
        if set(description.state_names) != written or not all(_fits(declared.get(n), d) for n, d in found.items()):
            raise PomonaError(f"The Core AI payload is damaged: it does not describe the function {name!r}.")
        return function, list(description.input_names)

    def __call__(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        kind = tuple((x.dtype, x.shape) if isinstance(x, torch.Tensor) else x for x in inputs)
        with self._lock:
            call = self._calls.get(kind) or plan_call(self.manifest, inputs)
            if len(self._calls) < _REMEMBERED_CALLS:
                self._calls[kind] = call
            results = self._run(call, inputs) if call.variant.function else {}
        try:
            return [
                torch.empty(call.empty_outputs[name], dtype=dtype)
                if name in call.empty_outputs
                else _as_tensor(results[name]).to(dtype)
                for name, dtype in self._outputs
            ]
        except (KeyError, RuntimeError) as error:
            raise PomonaError(f"The Core AI payload is damaged: it names a wrong output: {error}.") from error

    def _run(self, call: Call, inputs: Sequence[Any]) -> dict[str, Any]:
        if self._is_broken:
            raise PomonaError("An earlier call failed while it was writing the state. Load the method again.")
        function, names = self._functions[call.variant.function]  # type: ignore[index]
        arguments, written = dict[str, Any](), dict[str, Any]()
        for index, (slot, value) in enumerate(zip(self.manifest.signature.inputs, inputs, strict=True)):
            if index in call.ranges and not value.is_floating_point():
                check_ranges(value.numpy(), call.ranges[index], f"Input {slot.name!r}")
            if input_name(index) in names:
                arguments[input_name(index)] = NDArray(value.detach().to(_held_as(slot.dtype or "")).contiguous())
        for index, extent in enumerate(call.variant.extents):
            if extent_name(index) in names:
                length = extent_length(extent, inputs[extent.source].numpy())
                arguments[extent_name(index)] = NDArray(np.zeros(length, np.int32))
        for state in self.manifest.state:
            if state.argument in names or (state.written and 0 not in state.shape):
                held = (written if state.written else arguments)[state.argument] = self._held(state)
                if state.argument in call.ranges:
                    check_ranges(held.numpy(), call.ranges[state.argument], f"The buffer {state.name!r}")
        try:
            results = loop.run(function(arguments, written))
        except BaseException as error:
            self._note_write(bool(written))
            self._is_broken = bool(written) and self._context is None  # A Model asks for reset() by itself.
            if isinstance(error, Exception):
                raise PomonaError(f"Core AI failed in {call.variant.function!r}: {error}") from error
            raise
        if FAILED in results and (code := results[FAILED].numpy().item()):  # The graph has kept the old state.
            raise PomonaError((call.variant.failures[code - 1 : code] or ["A check of the model failed."])[0])
        self._note_write(bool(written))
        return results

    def _note_write(self, wrote: bool) -> None:
        if self._context:
            self._context.writes += wrote

    def _held(self, state: State) -> Any:
        if state.name not in self._state:
            initial = self._initial[state.name]
            first: Any = torch.zeros(state.shape, dtype=_held_as(state.dtype)) if initial is None else initial
            self._state[state.name] = NDArray(first)
        return self._state[state.name]


def _fits(declared: Any, descriptor: Any) -> bool:
    if declared is None or str(_held_as(declared.dtype)) != f"torch.{descriptor.dtype}":
        return False
    sizes = zip(declared.shape, descriptor.shape, strict=False)
    return len(declared.shape) == len(descriptor.shape) and all(a == b for a, b in sizes if isinstance(a, int))
