"""From the command line's flags to a model and a partitioner."""

import functools
import re
import runpy

import torch
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram

import pomona
from pomona.backends import passes  # noqa: F401  Defines the fused operators that a reproducer may hold.
from pomona.backends.fx.programs import user_inputs
from pomona.compile_specs.options import AOTCompileConfig
from pomona.errors import PomonaError
from pomona.frontends.failures import reported_as, require_file
from pomona.frontends.hub import Imported
from pomona.frontends.sources import Request, open_model
from pomona.tools.flags import Backend, DType, LoweringFlags, ModelFlags

NAMES = {Backend.COREAI: "Core AI", Backend.MLX: "MLX", Backend.COREML: "Core ML"}
_LACKS = {
    Backend.COREAI: (),
    Backend.MLX: ("min_deployment_version", "input_enumerations"),
    Backend.COREML: ("uses_sidecar", "input_enumerations"),
}


def load_model(name: str, flags: ModelFlags, backend: Backend | None) -> Imported:
    pomona.register_backends()  # Before transformers or a plugin imports mlx.
    if flags.group_size is not None and not flags.quantize:
        raise PomonaError("--group-size needs --quantize.")
    for plugin in flags.plugin or ():
        require_file(plugin)
        with reported_as(f"The plugin {plugin} failed"):
            runpy.run_path(str(plugin))
    dtype, compress = flags.dtype, None
    if flags.palettize is not None:
        if backend != Backend.COREAI or flags.quantize or dtype not in (None, DType.FLOAT16):
            raise PomonaError("--palettize needs --backend coreai and float16, and does not go with --quantize.")
        from pomona.backends.coreai import palettize

        dtype, compress = DType.FLOAT16, functools.partial(palettize, bits=flags.palettize)
    quantize, group_size = flags.quantize and flags.quantize.value, 32 if flags.group_size is None else flags.group_size
    torch_dtype = getattr(torch, dtype) if dtype else None
    request = Request(
        torch_dtype, flags.max_context, flags.max_batch, quantize, group_size, compress, flags.rank, flags.task
    )
    return open_model(name, request)


def check_flags(backend: Backend, flags: LoweringFlags) -> None:
    if unknown := [name for name in _LACKS[backend] if getattr(flags, name)]:
        raise PomonaError(f"--{unknown[0].replace('_', '-')} does not apply to --backend {backend}.")


def make_partitioner(
    backend: Backend, flags: LoweringFlags, program: ExportedProgram, aot: AOTCompileConfig | None = None
) -> Partitioner:
    check_flags(backend, flags)
    shared = {name: getattr(flags, name) for name in ("take_over_constant_data", "take_over_mutable_buffer")}
    if backend == Backend.COREML:
        from pomona.tools.flags.coreml import coreml_partitioner

        return coreml_partitioner(flags, program, shared)
    shared |= {"uses_sidecar": flags.uses_sidecar, "exclude": flags.exclude or ()}
    if backend == Backend.MLX:
        return pomona.MLXPartitioner(**shared)
    return pomona.CoreAIPartitioner(
        aot_compile_config=aot,
        min_deployment_version=flags.min_deployment_version,
        input_enumerations=_enumerations(flags.input_enumerations, program) if flags.input_enumerations else None,
        **shared,
    )


def contenders(backends: list[Backend] | None, program: ExportedProgram) -> dict[str, Partitioner]:
    """For a benchmark: those that are named, or else every backend and XNNPACK."""
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    found = {NAMES[backend]: make_partitioner(backend, LoweringFlags(), program) for backend in backends or Backend}
    return found if backends else {**found, "XNNPACK": XnnpackPartitioner()}


def _enumerations(entries: list[str], program: ExportedProgram) -> list[dict[int, list[int]]]:
    found: dict[str, dict[int, list[int]]] = {node.name: {} for node in user_inputs(program)}
    for entry in entries:
        parts = re.fullmatch(r"(\w+):(-?\d+)=(\d+(?:,\d+)*)", entry.replace(" ", ""))
        if not parts or parts[1] not in found:
            raise PomonaError(
                f"--input-enumerations takes INPUT:DIMENSION=SIZE,SIZE, not {entry!r}. "
                f"The inputs are {', '.join(found)}."
            )
        found[parts[1]].setdefault(int(parts[2]), []).extend(map(int, parts[3].split(",")))
    return list(found.values())
