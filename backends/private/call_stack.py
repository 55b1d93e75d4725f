"""What ExecuTorch tells no partitioner, read off the stack of `to_edge_transform_and_lower`.

Its hooks show one method at a time, without its name, and later without its weights. State has to be judged for the
whole file. No other module reads the stack, and `pomona.lower` does not need this one.
"""

import inspect
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, TypeVar

from executorch.exir import EdgeProgramManager
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram

from pomona.errors import PomonaError

Context = TypeVar("Context")
Locals = MutableMapping[str, Any]

EXECUTORCH_RELEASE = "1.6"  # The one whose local variables this module names.
_PROGRAM, _BACKEND_API = "executorch.exir.program._program", "executorch.exir.backend.backend_api"


def _locals_of(module: str, function: str) -> Locals:
    """Those of the innermost call of a function, or none."""
    frame = inspect.currentframe()
    while frame and (frame.f_code.co_name, frame.f_globals.get("__name__")) != (function, module):
        frame = frame.f_back
    return frame.f_locals if frame else {}


def _mismatch() -> PomonaError:
    return PomonaError(
        f"pomona's partitioners need to_edge_transform_and_lower as ExecuTorch {EXECUTORCH_RELEASE} has it, and the "
        f"installed one, of {version('executorch')}, differs. Install that release, or call pomona.lower instead."
    )


def _read(variables: Locals, name: str) -> Any:
    if name not in variables:
        raise _mismatch()
    return variables[name]


@dataclass(frozen=True)
class EdgeCall:
    """The call of `to_edge_transform_and_lower` that a hook runs in."""

    _locals: Locals

    @classmethod
    def current(cls) -> "EdgeCall | None":
        if not version("executorch").startswith(f"{EXECUTORCH_RELEASE}."):
            raise _mismatch()
        found = _locals_of(_PROGRAM, "to_edge_transform_and_lower")
        return cls(found) if found else None

    @property
    def programs(self) -> dict[str, ExportedProgram]:
        """Every method, as the user exported it."""
        return _read(self._locals, "aten_programs")

    @property
    def partitioners(self) -> dict[str, list[Partitioner]]:
        return {method: _read(self._locals, "partitioner").get(method, []) for method in self.programs}

    @property
    def needs_edge_graph(self) -> bool:
        """Whether passes or an ETRecord have to see every operator in the edge dialect."""
        return bool(_read(self._locals, "transform_passes") or _read(self._locals, "generate_etrecord"))

    @property
    def edge(self) -> EdgeProgramManager:
        """All methods in the edge dialect. It exists once they have been decomposed."""
        return _read(self._locals, "edge_manager")

    @property
    def transformed_method(self) -> str:
        return _read(_locals_of(_PROGRAM, "_gen_edge_manager_for_partitioners"), "name")

    @property
    def partitioned_method(self) -> str:
        return _read(_locals_of(_BACKEND_API, "_"), "method_name")

    def context(self, make: Callable[[], Context]) -> Context:
        """The one value that all hooks share. It is kept with the frame, so it goes however the call ends."""
        if "pomona_context" not in self._locals:
            self._locals["pomona_context"] = make()
        return self._locals["pomona_context"]

    def restore_weights(self, program: ExportedProgram) -> None:
        """Put the real tensors into the program that `partition` was given, as ExecuTorch does right after it."""
        program._state_dict = self.edge.exported_program(self.partitioned_method).state_dict
