"""The private names of ExecuTorch that lowering needs. It is pinned, so check these when it moves."""

from collections.abc import Mapping

from executorch.exir import EdgeCompileConfig, EdgeProgramManager
from executorch.exir._serialize._named_data_store import NamedDataStore  # `preprocess` returns its weights in one.
from executorch.exir._serialize._program import PTEFile, serialize_pte_binary  # To swap the assets of a saved file.
from executorch.exir.backend.utils import is_same_node
from executorch.exir.dialects.edge._ops import EdgeOpOverload  # The only way to tell an edge operator.
from executorch.exir.program._program import _generate_edge_program
from executorch.exir.tracer import _default_decomposition_table as default_decompositions  # We expand as it would.
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensorMode
from torch.export import ExportedProgram


def edge_program(program: ExportedProgram, config: EdgeCompileConfig) -> ExportedProgram:
    """What `to_edge` makes of a program that is already decomposed, without tracing it to decompose it again."""
    return _generate_edge_program(config, program)


def add_named_data(edge: EdgeProgramManager, entries: Mapping[str, bytes]) -> None:
    """Store data of no delegate's. It lasts only once the last partitioner has run."""
    for key, data in entries.items():
        edge._named_data_store.add_named_data(key, data)


def forget_lowered(edge: EdgeProgramManager) -> None:
    """Caches of ExecuTorch and torch have a lowered graph in their keys, and so would keep its weights for good."""
    is_same_node.cache_clear()
    FakeTensorMode.cache_clear()
    for method in edge.methods:
        mode = detect_fake_mode([node.meta.get("val") for node in edge.exported_program(method).graph.nodes])
        if mode and mode.shape_env:
            mode.shape_env.fake_tensor_cache.clear()
