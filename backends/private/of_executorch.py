"""The private names of ExecuTorch that lowering needs. It is pinned, so check these when it moves."""

import inspect
from collections.abc import Callable, Hashable, MutableMapping
from dataclasses import dataclass
from typing import Any, TypeVar

from executorch.exir import EdgeProgramManager
from executorch.exir._serialize._named_data_store import NamedDataStore  # `preprocess` returns its weights in one.
from executorch.exir._serialize._program import PTEFile, serialize_pte_binary  # To swap the assets of a saved file.
from executorch.exir.backend.utils import is_same_node
from executorch.exir.dialects.edge._ops import EdgeOpOverload  # The only way to tell an edge operator.
from executorch.exir.tracer import _default_decomposition_table as default_decompositions  # We expand as it would.
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensorMode
from torch.export import ExportedProgram

Note = TypeVar("Note")
Locals = MutableMapping[str, Any]

_PROGRAM, _BACKEND_API = "executorch.exir.program._program", "executorch.exir.backend.backend_api"


def _locals_of(module: str, function: str) -> Locals:
    """Those of the innermost call of a function, or none."""
    frame = inspect.currentframe()
    while frame and (frame.f_code.co_name, frame.f_globals.get("__name__")) != (function, module):
        frame = frame.f_back
    return frame.f_locals if frame else {}


def forget_lowered(edge: EdgeProgramManager) -> None:
    """Caches of ExecuTorch and torch have a lowered graph in their keys, and so would keep its weights for good."""
    is_same_node.cache_clear()
    FakeTensorMode.cache_clear()
    for method in edge.methods:
        mode = detect_fake_mode([node.meta.get("val") for node in edge.exported_program(method).graph.nodes])
        if mode and mode.shape_env:
            mode.shape_env.fake_tensor_cache.clear()


@dataclass(frozen=True)
class Lowering:
    """The call of `to_edge_transform_and_lower` that a hook runs in, read off the stack.

    ExecuTorch shows a partitioner one method at a time, without its name, and later without its weights. State has to
    be judged for the whole file, and no public API gives that. This leans on the local names of the pinned ExecuTorch.
    """

    _locals: Locals

    @classmethod
    def current(cls) -> "Lowering | None":
        found = _locals_of(_PROGRAM, "to_edge_transform_and_lower")
        return cls(found) if found else None

    @property
    def programs(self) -> dict[str, ExportedProgram]:
        """Every method, as the user exported it."""
        return self._locals["aten_programs"]

    @property
    def method(self) -> str:
        """The one that is being transformed or partitioned."""
        if "edge_manager" in self._locals:
            return _locals_of(_BACKEND_API, "_")["method_name"]
        return _locals_of(_PROGRAM, "_gen_edge_manager_for_partitioners")["name"]

    def note(self, key: Hashable, make: Callable[[], Note]) -> Note:
        """A value that is made once, and lasts as long as this lowering."""
        if "pomona_notes" not in self._locals:
            self._locals["pomona_notes"] = {}
        notes = self._locals["pomona_notes"]
        if key not in notes:
            notes[key] = make()
        return notes[key]

    def restore_weights(self, program: ExportedProgram) -> None:
        """Put the real tensors into the program that `partition` was given, as ExecuTorch does right after it."""
        program._state_dict = self._locals["edge_manager"].exported_program(self.method).state_dict

    def add_named_data(self, key: str, data: bytes) -> None:
        """Store data of no delegate's. It lasts only once the last partitioner has run."""
        self._locals["edge_manager"]._named_data_store.add_named_data(key, data)
