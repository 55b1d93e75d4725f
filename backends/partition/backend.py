"""The preprocess step that both backends share. They differ in what they make of a partition."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import sympy
from executorch.exir import EdgeCompileConfig
from executorch.exir.backend.backend_details import PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch.export import ExportedProgram
from torch.fx import Node

from pomona.backends import passes
from pomona.backends.fx import programs
from pomona.backends.partition.state import FileState
from pomona.backends.private.call_stack import EdgeCall
from pomona.backends.private.of_executorch import NamedDataStore
from pomona.compile_specs.signature import OWN_MEMORY_KEY, Guard
from pomona.errors import PomonaError

Guards = dict[sympy.Basic, Guard]
Progress = Callable[[str], object]


def get_default_passes() -> list[passes.RulePass]:
    """The passes that preprocess runs on each partition. They also fit `transform_passes=`."""
    return [kind() for kind in passes.DEFAULT_PASSES]


def get_default_compile_config() -> EdgeCompileConfig:
    """Skips ExecuTorch's check of the edge graph, which saves time and does not change the result."""
    return EdgeCompileConfig(_check_ir_validity=False)


@contextmanager
def in_our_words(doing: str) -> Iterator[None]:
    """Turn what torch, ExecuTorch or a compiler raises into a PomonaError, with the original as its cause."""
    try:
        yield
    except PomonaError:
        raise
    except Exception as error:
        raise PomonaError(f"{doing} failed with {type(error).__name__}: {error}") from error


class FileContext:
    """What converting one partition needs to know of the whole file."""

    def __init__(self, progress: Progress | None = None) -> None:
        self.state = FileState()
        self.guards: dict[str, Guards] = {}  # By method.
        self._progress = progress

    def announce(self, doing: str) -> None:
        if self._progress:
            self._progress(doing)


@dataclass(frozen=True)
class Part:
    """One partition of one method."""

    method: str
    index: int
    program: ExportedProgram
    options: dict[str, bytes]  # Its compile specs.
    state: dict[Node, str]  # The placeholders of mutated buffers, with names that hold across the file.
    guards: Guards  # The whole method's. It has to check those whose sizes it knows.


class DelegateBackend:
    """Mixed into a BackendDetails, because ExecuTorch finds only direct subclasses of that."""

    @classmethod
    def convert(cls, parts: list[Part], named: NamedDataStore) -> list[bytes]:
        """The payload of each partition of a file. What they share goes into `named`."""
        raise NotImplementedError

    @classmethod
    def copy_exported_program_for_preprocess(
        cls, edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> ExportedProgram:
        return programs.private_copy(edge_program)

    @classmethod
    def preprocess(cls, edge_program: ExportedProgram, compile_specs: list[CompileSpec]) -> PreprocessResult:
        return cls.preprocess_multimethod({"forward": [edge_program]}, {"forward": [compile_specs]})["forward"][0]

    @classmethod
    def preprocess_multimethod(
        cls, edge_programs: dict[str, list[ExportedProgram]], compile_specs: dict[str, list[list[CompileSpec]]]
    ) -> dict[str, list[PreprocessResult]]:
        call = EdgeCall.current()
        return cls.preprocess_file(edge_programs, compile_specs, call.context(FileContext) if call else FileContext())

    @classmethod
    def preprocess_file(
        cls,
        edge_programs: dict[str, list[ExportedProgram]],
        compile_specs: dict[str, list[list[CompileSpec]]],
        context: FileContext,
    ) -> dict[str, list[PreprocessResult]]:
        state, named, parts = context.state, NamedDataStore(), []
        for method, partitions in edge_programs.items():
            guards = context.guards.get(method, {})
            for index, (program, specs) in enumerate(zip(partitions, compile_specs[method], strict=True)):
                if state.needs_own_memory and all(spec.key != OWN_MEMORY_KEY for spec in specs):
                    specs.append(CompileSpec(OWN_MEMORY_KEY, b"1"))  # Known only now that every method is partitioned.
                names = {node: state.name(method, target) for node, target in programs.mutated_buffers(program).items()}
                parts.append(Part(method, index, program, {spec.key: spec.value for spec in specs}, names, guards))
        context.announce(f"Converting {', '.join(edge_programs)}")
        with in_our_words(f"Converting for {cls.__name__}"):
            results = [PreprocessResult(payload) for payload in cls.convert(parts, named)]
        if results:
            results[0].data_store_output = named.get_named_data_store_output()
        return {method: [results.pop(0) for _ in partitions] for method, partitions in edge_programs.items()}
