"""Apple's Python bindings, in the shape of the engine's table. native/python/coreai_driver.cpp calls these."""

import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeAlias

import coreai.runtime
import torch
from coreai.authoring import AIModelAsset
from coreai.runtime import AIModel, NDArray, SpecializationOptions

from pomona.compile_specs.files import folder_size, require_room, scratch_folder, writing
from pomona.compile_specs.options import Compute
from pomona.runtime_bridge import shutdown
from pomona.runtime_bridge.coreai import logs, loop, reshapes
from pomona.runtime_bridge.coreai.widening import widened

Memory: TypeAlias = Any  # An object that has DLPack.

_DEFAULT_OPTIONS = "default"  # In place of a compute unit.
# A bound on the size of what coreai-core compiles, from that of the asset.
_COMPILED_GROWTH, _COMPILED_OVERHEAD = 1.25, 2**20


def is_system() -> bool:
    return SpecializationOptions.is_supported()


def _options(compute: str) -> SpecializationOptions | None:
    """The system's runtime fails on bundles, and crashes on some assets, if it gets none. The other takes none."""
    if not is_system():
        return None
    if compute == _DEFAULT_OPTIONS:
        return SpecializationOptions.default()
    if compute == Compute.CPU:
        return SpecializationOptions.cpu_only()
    kinds = coreai.runtime.ComputeUnitKind  # Only the Mac's wheel has it.
    preferred = kinds.gpu() if compute == Compute.GPU else kinds.neural_engine()
    return SpecializationOptions.from_preferred_compute_unit_kind(preferred)


async def _load(path: Path, is_bundle: bool, options: SpecializationOptions | None) -> AIModel:
    if is_bundle or options:
        return await AIModel.load(path, options)
    with writing("Core AI's compiled copy of the model to the temporary folder, which TMPDIR names"):
        # On a full disk, its writer ends the process with SIGBUS.
        require_room(Path(tempfile.gettempdir()), int(_COMPILED_GROWTH * folder_size(path)) + _COMPILED_OVERHEAD)
        # Leaving the block only removes that copy, which the loaded model no longer needs. If kept, it would stay on
        # disk whenever the process is killed.
        async with AIModelAsset.load(path).executable() as model:
            return model


def _load_bundle(path: Path, compute: str) -> AIModel:
    """As the engine loads a file's own bundle."""
    try:
        return loop.run(_load(path, True, _options(compute)))
    except Exception:
        return loop.run(_load(path, True, _options(_DEFAULT_OPTIONS)))


class Model:
    def __init__(self, path: Path, compute: str, is_bundle: bool, expects_reshapes: bool) -> None:
        self.call_lock = threading.Lock()  # Calls on one model that overlap are reported to give wrong outputs.
        wants_compiling = expects_reshapes and is_system() and not is_bundle and compute != Compute.CPU
        if wants_compiling and (
            found := reshapes.load_compiled(path, compute, lambda each: _load_bundle(each, compute))
        ):
            self.loaded, self._entry = found
            return
        with ExitStack() as scratch:
            if compute == Compute.CPU and not is_bundle:
                path = widened(path, scratch.enter_context(scratch_folder()).resolve() / path.name)
            self.loaded = loop.run(_load(path, is_bundle, _options(compute)))
            if is_system():  # It may read the asset again. The other runtime has compiled a copy by now.
                weakref.finalize(self, scratch.pop_all().close)


class Function:
    def __init__(self, model: Model, name: str) -> None:
        self._model = model
        with logs.diverted():
            self._function = model.loaded.load_function(name)

    def parameters(self) -> Iterator[tuple[str, str, list[int], bool]]:
        """The name, dtype and shape of each, and whether it is state."""
        found = self._function.desc
        inputs = [(name, found.input_descriptor(name), False) for name in found.input_names]
        states = [(name, found.state_descriptor(name), True) for name in found.state_names]
        for name, array, is_state in inputs + states:
            yield name, array.dtype, [-1 if size is None else size for size in array.shape], is_state

    def __call__(self, inputs: dict[str, torch.Tensor | NDArray], states: dict[str, NDArray]) -> dict[str, Memory]:
        with shutdown.exit_guard, self._model.call_lock:
            arrays: Any = {name: x if isinstance(x, NDArray) else make_state(x) for name, x in inputs.items()}
            return {name: memory_of(x) for name, x in loop.run(self._function(arrays, states)).items()}


def make_state(tensor: torch.Tensor) -> NDArray:
    """A copy. So a call that was interrupted, and runs on, reads nothing that its caller has freed."""
    return NDArray(tensor)  # type: ignore[arg-type]  # It takes a tensor too.


def copy_state(array: NDArray) -> NDArray:
    return make_state(torch.from_dlpack(memory_of(array)).contiguous())


def memory_of(array: Any) -> Memory:
    return array._tensor.to_dlpack()  # NumPy, the public way, has no bfloat16.
