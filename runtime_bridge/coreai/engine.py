"""Run one Core AI partition, on the state of a session."""

import math
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from coreai.runtime import NDArray

from pomona.compile_specs.coreai_assets import Fetch, fetch_checked
from pomona.compile_specs.coreai_manifest import FAILED, Manifest, State, Variant, extent_name, input_name, output_name
from pomona.compile_specs.options import Compute
from pomona.compile_specs.signature import Slot
from pomona.errors import PomonaError
from pomona.runtime_bridge import placement, shutdown
from pomona.runtime_bridge.coreai import logs, loop
from pomona.runtime_bridge.coreai.calls import Call, check_ranges, choose, extent_length, plan_calls
from pomona.runtime_bridge.coreai.loading import LoadedAsset, load_best, place, still_loaded

_REMEMBERED_CALLS = 256


class Session(Protocol):
    """native/core/session.h describes it. An engine may use it only during the call that it came with."""

    sidecar_dir: Path | None
    assets: dict[str, str]

    def get(self, name: str) -> NDArray | None: ...
    def put(self, name: str, array: NDArray, /) -> None: ...
    def begin_write(self) -> None: ...
    def end_write(self, has_changed: bool, /) -> None: ...


def open_engine(payload: bytes, fetch: Fetch, session: Session) -> "Engine":
    """`fetch` reads the .pte's named data. Neither it nor its results are used after this returns."""
    manifest, loaded = Manifest.from_bytes(payload), None
    loading = placement.current.get() or placement.Loading()
    where = place(loading.compute or Compute(manifest.compute))
    loading.placements.append(where)
    loading.sizes |= manifest.listed_sizes
    if any(variant.function for variant in manifest.variants):
        key = " ".join(asset.name for asset in manifest.assets)
        loaded = still_loaded(manifest.assets, session.assets.get(key), where)
        loaded = loaded or load_best(manifest.assets, fetch, session.sidecar_dir, where)
        session.assets = {**session.assets, key: loaded.asset.kind}
    return Engine(manifest, loaded, {each.name: _initial(each, fetch) for each in manifest.state})


def copy_state(array: NDArray) -> NDArray:
    return _as_array(_as_tensor(array).clone())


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


def _as_array(tensor: torch.Tensor) -> NDArray:
    return NDArray(tensor)  # type: ignore[arg-type]  # It takes a tensor too.


def _as_tensor(array: Any) -> torch.Tensor:
    return torch.from_dlpack(array._tensor.to_dlpack())  # NumPy, the public way, has no bfloat16.


class Engine:
    def __init__(self, manifest: Manifest, asset: LoadedAsset | None, initial: dict[str, torch.Tensor | None]) -> None:
        self.manifest, self.input_count = manifest, len(manifest.signature.inputs)
        self._asset, self._initial = asset, initial
        self._functions = {each.function: self._load(each) for each in manifest.variants if each.function}
        self._outputs = [
            (output_name(i), getattr(torch, s.dtype or "")) for i, s in enumerate(manifest.signature.outputs)
        ]
        self._calls: dict[Any, list[Call]] = {}
        self._lock = threading.Lock()

    def _load(self, variant: Variant) -> tuple[Any, list[str]]:
        """A function and its inputs' names, checked against the manifest: Core AI may abort on a wrong argument."""
        assert self._asset is not None
        name = variant.function
        try:
            with logs.diverted():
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

    def __call__(self, inputs: Sequence[Any], session: Session) -> list[torch.Tensor]:
        kind = tuple((x.dtype, x.shape) if isinstance(x, torch.Tensor) else x for x in inputs)
        with shutdown.waiting_for_it, self._lock:
            calls = self._calls.get(kind) or plan_calls(self.manifest, inputs)
            if len(self._calls) < _REMEMBERED_CALLS:
                self._calls[kind] = calls
            call = choose(calls, lambda source: self._integers(source, inputs, session))
            results = self._run(call, inputs, session) if call.variant.function else {}
        try:
            return [
                torch.empty(call.empty_outputs[name], dtype=dtype)
                if name in call.empty_outputs
                else _as_tensor(results[name]).to(dtype)
                for name, dtype in self._outputs
            ]
        except (KeyError, RuntimeError) as error:
            raise PomonaError(f"The Core AI payload is damaged: it names a wrong output: {error}.") from error

    def _run(self, call: Call, inputs: Sequence[Any], session: Session) -> dict[str, Any]:
        function, names = self._functions[call.variant.function]  # type: ignore[index]
        arguments, written = dict[str, Any](), dict[str, Any]()
        for index, (slot, value) in enumerate(zip(self.manifest.signature.inputs, inputs, strict=True)):
            if index in call.ranges and not value.is_floating_point():
                check_ranges(value.numpy(), call.ranges[index], f"Input {slot.name!r}")
            if input_name(index) in names:
                arguments[input_name(index)] = NDArray(value.detach().to(_held_as(slot.dtype or "")).contiguous())
        for state in self.manifest.state:
            if state.argument in names or (state.written and 0 not in state.shape):
                held = (written if state.written else arguments)[state.argument] = self._held(state, session)
                if state.argument in call.ranges:
                    check_ranges(held.numpy(), call.ranges[state.argument], f"The buffer {state.name!r}")
        for index, extent in enumerate(call.extents):
            if extent_name(index) in names:
                length = extent_length(extent, self._integers(extent.source, inputs, session))
                arguments[extent_name(index)] = NDArray(np.zeros(length, np.int32))
        if written:
            session.begin_write()
        try:
            results = loop.run(function(arguments, written))
        except Exception as error:
            raise PomonaError(f"Core AI failed in {call.variant.function!r}: {error}") from error
        code = results[FAILED].numpy().item() if FAILED in results else 0
        session.end_write(bool(written) and not code)  # A graph that fails a check keeps the old state.
        if code:
            raise PomonaError((call.variant.failures[code - 1 : code] or ["A check of the model failed."])[0])
        return results

    def _integers(self, source: int | str, inputs: Sequence[Any], session: Session) -> np.ndarray:
        if isinstance(source, int):
            return inputs[source].numpy()
        return self._held(next(each for each in self.manifest.state if each.argument == source), session).numpy()

    def _held(self, state: State, session: Session) -> NDArray:
        if (held := session.get(state.name)) is None:
            initial = self._initial[state.name]
            held = _as_array(torch.zeros(state.shape, dtype=_held_as(state.dtype)) if initial is None else initial)
            session.put(state.name, held)
        return held


def _fits(declared: Any, descriptor: Any) -> bool:
    if declared is None or str(_held_as(declared.dtype)) != f"torch.{descriptor.dtype}":
        return False
    sizes = zip(declared.shape, descriptor.shape, strict=False)
    return len(declared.shape) == len(descriptor.shape) and all(a == b for a, b in sizes if isinstance(a, int))
