"""Lower a program to a file with any partitioner, and say whether this machine can run it."""

import copy
import io
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.backend.partitioner import Partitioner
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torch.export import ExportedProgram

import pomona
from pomona.backends.fx.nodes import INDEX_DTYPES, is_tensor, val
from pomona.backends.fx.programs import user_inputs
from pomona.backends.lowering import lower
from pomona.backends.partition.partitioner import DelegatePartitioner
from pomona.backends.private.of_executorch import forget_lowered
from pomona.compile_specs.coreai_pte import BACKEND_ID as COREAI
from pomona.compile_specs.files import replacing
from pomona.compile_specs.group import collectives
from pomona.compile_specs.options import Compute
from pomona.errors import PomonaError
from pomona.frontends.failures import reported_as
from pomona.frontends.hub import Imported
from pomona.frontends.progress import Progress, silent
from pomona.tools.reports import counted

if TYPE_CHECKING:
    from pomona.backends.coreai import CoreAIPartitioner

COREML = "CoreMLBackend"


def lower_to_file(
    program: ExportedProgram | dict[str, ExportedProgram],
    partitioner: Partitioner,
    path: Path,
    constant_methods: dict[str, Any] | None = None,
    by_method: Mapping[str, Any] | None = None,
    progress: Progress = silent,
) -> None:
    """Sidecars go beside the file. `by_method` has a variant of one of our partitioners for each method."""
    sidecars = pomona.coreai_sidecar_dir(path.parent) if backend_id(partitioner) == COREAI else nullcontext()
    with sidecars, reported_as(f"Lowering to {backend_name(partitioner)} failed"):
        if isinstance(partitioner, DelegatePartitioner):
            lowered = lower(program, by_method or partitioner, constant_methods, progress=progress)
        else:
            config = EdgeCompileConfig(_check_ir_validity=False)
            edge = to_edge_transform_and_lower(program, None, [partitioner], constant_methods, config)
            # Or a buffer outside the delegate does not start from its value.
            lowered = edge.to_executorch(ExecutorchBackendConfig(passes=[InitializedMutableBufferPass([""])]))
            forget_lowered(edge)
        progress("Writing the file")
        pomona.save(lowered, path)


def lower_stages(
    model: Imported, partitioner: Partitioner, path: Path, progress: Progress = silent
) -> dict[str, ExportedProgram]:
    """An encoder and its decoder, whose methods it returns."""
    lower_methods(methods := model.methods(), partitioner, path, model.constant_methods, progress)
    return methods


def lower_methods(
    methods: dict[str, ExportedProgram],
    partitioner: Partitioner,
    path: Path,
    constant_methods: dict[str, Any] | None,
    progress: Progress,
) -> None:
    if len(methods) > 1 and not isinstance(partitioner, DelegatePartitioner):
        raise PomonaError(f"An encoder and its decoder share state, which {backend_name(partitioner)} cannot do.")
    by_method = {name: for_method(partitioner, name) for name in methods}
    lower_to_file(methods, partitioner, path, constant_methods, by_method, progress)


def for_method(partitioner: Partitioner, method: str) -> Partitioner:
    """Listed sizes are those of the inputs of `forward`."""
    if method == "forward" or not listed_sizes(partitioner):
        return partitioner
    return without_listed_sizes(partitioner)


def as_coreai(partitioner: Partitioner) -> "CoreAIPartitioner | None":
    """Told by its id, so that another backend does not import Core AI."""
    return cast("CoreAIPartitioner", partitioner) if backend_id(partitioner) == COREAI else None


def off_neural_engine(partitioner: Partitioner, program: ExportedProgram) -> list[str]:
    """What the last lowering leaves to other units, by Apple's published rules. Empty if it was for another unit."""
    if not (coreai := as_coreai(partitioner)) or coreai.compute != Compute.NEURAL_ENGINE:
        return []
    found = [f"{counted(count, 'operator')}: {why}" for why, count in coreai.off_neural_engine_counts.items()]
    if any(is_tensor(node) and val(node).dtype in INDEX_DTYPES for node in user_inputs(program)):
        found.append("lookups, masks and positions, once before the first layer")
    return found or ["nothing"]


def listed_sizes(partitioner: Partitioner) -> Sequence[Mapping[int, list[int]]]:
    """For each input of `forward`, the only sizes that its dimensions take. Empty if they are dynamic."""
    return (coreai.input_enumerations or ()) if (coreai := as_coreai(partitioner)) else ()


def without_listed_sizes(partitioner: Partitioner) -> Partitioner:
    if coreai := as_coreai(other := copy.copy(partitioner)):
        coreai.input_enumerations = None
    return other


def save_pt2(program: ExportedProgram, path: Path) -> None:
    torch.export.save(program, data := io.BytesIO())  # Its own writer does not survive a failed write.
    with replacing(path) as file:
        file.write(data.getbuffer())


def require_arguments(function: str, program: Any, partitioner: Any) -> None:
    if not isinstance(program, ExportedProgram) or not isinstance(partitioner, Partitioner):
        raise PomonaError(
            f"{function} takes the result of torch.export.export and a partitioner such as pomona.MLXPartitioner(), "
            f"not {type(program).__name__} and {type(partitioner).__name__}."
        )


def backend_id(partitioner: Partitioner) -> str:
    is_ours = isinstance(partitioner, DelegatePartitioner)
    return partitioner.backend_id if is_ours else partitioner.delegation_spec.backend_id


def backend_name(partitioner: Partitioner) -> str:
    if isinstance(partitioner, DelegatePartitioner):
        return partitioner.table.name
    return "Core ML" if backend_id(partitioner) == COREML else backend_id(partitioner).removesuffix("Backend").upper()


def why_not_here(partitioner: Partitioner, program: ExportedProgram | None = None) -> str | None:
    """Why this process cannot run what `partitioner` lowers, or None if it can."""
    if program and collectives(program.graph_module):
        return "it has collectives, so it runs only together with the other ranks"
    pomona.register_backends()
    from executorch.runtime import Runtime

    if not Runtime.get().backend_registry.is_available(backend_id(partitioner)):
        return f"ExecuTorch's runtime on this machine has no {backend_name(partitioner)} backend"
    aot = coreai.options.aot if (coreai := as_coreai(partitioner)) else None
    if aot and not aot.keep_portable:
        return "with no portable asset, the file runs only on the chips that it was compiled for"
    return None
