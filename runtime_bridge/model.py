"""A loaded .pte that is called like the PyTorch model it came from."""

import os
import threading
from pathlib import Path
from typing import Any

from pomona.compile_specs.signature import Signature
from pomona.errors import PomonaError
from pomona.runtime_bridge.context import LoadContext
from pomona.runtime_bridge.method import Method
from pomona.runtime_bridge.registry import native
from pomona.runtime_bridge.saving import external_constants


class Model:
    """The methods of one .pte, which share their state. Calls from several threads take turns."""

    def __init__(self, path: str | os.PathLike[str], *, sidecar_dir: str | os.PathLike[str] | None = None) -> None:
        self.path = Path(path)
        if not self.path.is_file():
            raise PomonaError(f"{self.path}: {'it is a folder' if self.path.is_dir() else 'there is no such file'}.")
        folder = Path(self.path.parent if sidecar_dir is None else sidecar_dir).absolute()
        self._context = LoadContext(folder)
        self._lock = threading.Lock()
        self._half_written = False
        open_program = native().Program
        try:
            self._program = open_program(self.path, external_constants(self.path, folder), folder, self._context)
            self._methods = {name: self._method(name) for name in self._program.methods}
        except (PomonaError, UnicodeDecodeError) as error:
            raise PomonaError(f"{self.path}: {error}") from None

    @property
    def methods(self) -> list[str]:
        return list(self._methods)

    @property
    def assets(self) -> list[str]:
        """What Core AI loaded: "portable", or the architecture of a compiled bundle. Empty for MLX."""
        return list(self._context.assets)

    def signature(self, method: str = "forward") -> Signature | None:
        """The method's inputs, outputs and state. None if it has no delegate of ours."""
        return self._find(method).signature

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        return self.run("forward", *inputs, **named)

    def run(self, method: str, /, *inputs: Any, **named: Any) -> Any:
        """Run a method. The result has eager's structure, and its tensors are the caller's to keep."""
        found = self._find(method)
        leaves = found.leaves(inputs, named)
        checked = found.inputs(leaves)
        with self._lock:
            if self._half_written:
                raise PomonaError("An earlier call failed after it had changed part of the state. Call reset().")
            writes = self._program.writes + self._context.writes
            try:
                outputs = self._program.run(method, checked)
            except PomonaError:
                self._half_written = self._program.writes + self._context.writes != writes
                raise
        return found.result(outputs, leaves)

    def reset(self) -> None:
        """Restore every mutated buffer, such as a KV cache, to the value that it was exported with."""
        with self._lock:
            self._context.state.clear()
            self._program.reset([name for name, method in self._methods.items() if _has_outside_state(method)])
            self._half_written = False

    def __repr__(self) -> str:
        return f"<pomona.Model {str(self.path)!r}: {', '.join(self._methods)}>"

    def _method(self, name: str) -> Method:
        stored = self._program.signature(name)
        return Method(name, Signature.from_bytes(stored) if stored else None, self._program.dim_orders(name))

    def _find(self, name: str) -> Method:
        if name not in self._methods:
            raise PomonaError(f"{self.path} has no method {name!r}. It has: {', '.join(self._methods)}.")
        return self._methods[name]


def _has_outside_state(method: Method) -> bool:
    signature = method.signature
    return signature is None or any(slot.name in signature.outside_buffers for slot in signature.state)


def load(path: str | os.PathLike[str], *, sidecar_dir: str | os.PathLike[str] | None = None) -> Model:
    """Register the backends and load a .pte. Sidecars are looked up in `sidecar_dir`, or else beside the file."""
    return Model(path, sidecar_dir=sidecar_dir)
