"""From the options of a command to a model and a partitioner."""

import functools
import re
import runpy
from dataclasses import replace
from typing import Any, TypeAlias

from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

import pomona
from pomona.backends import passes  # noqa: F401  Defines the fused operators that a reproducer may hold.
from pomona.backends.fx.programs import private_copy, user_inputs
from pomona.backends.partition.signatures import partition_signature
from pomona.compile_specs.options import AOTCompileConfig, Compute
from pomona.compile_specs.task import Decoding
from pomona.errors import PomonaError
from pomona.frontends.failures import reported_as, require_file
from pomona.frontends.hub import Imported
from pomona.frontends.locations import is_pretrained
from pomona.frontends.progress import Progress
from pomona.frontends.quantization.tables import Tables
from pomona.frontends.sources import open_model
from pomona.runtime_bridge.method import bind
from pomona.tools.flags.options import Backend, LoweringOptions, ModelOptions

Enumerations: TypeAlias = list[dict[int, list[int]]]

_CHUNKS = (1, 8, 64)  # The tokens of one call of a language model. Apple prefills 64 at a time.
_SIGNALS = ("pixel_", "input_values", "input_features")  # A picture or a sound keeps the size of its example.
NAMES = {Backend.COREAI: "Core AI", Backend.MLX: "MLX", Backend.COREML: "Core ML"}


def load_model(
    model: str | ExportedProgram, options: ModelOptions, backend: Backend | None, progress: Progress, shards: int = 1
) -> Imported:
    pomona.register_backends()  # Before transformers or a plugin imports mlx.
    for plugin in options.plugin or ():
        require_file(plugin)
        with reported_as(f"The plugin {plugin} failed"):
            runpy.run_path(str(plugin))
    compress, tables = None, None
    if options.palettize is not None:
        if backend != Backend.COREAI or options.quantize or options.dtype not in (None, "float16"):
            raise PomonaError("--palettize needs --backend coreai and float16, and does not go with --quantize.")
        from pomona.backends.coreai import palettes

        bits, options = palettes.checked_bits(options.palettize), replace(options, dtype="float16")
        compress = functools.partial(palettes.palettize, bits=bits)
        tables = Tables(functools.partial(palettes.best_values, bits), palettes.ROWS, palettes.LEAST)
    is_for_neural_engine = isinstance(options, LoweringOptions) and options.compute == Compute.NEURAL_ENGINE
    if is_for_neural_engine and isinstance(model, str) and is_pretrained(model):  # It runs nothing but float16.
        options = replace(options, dtype=options.dtype or "float16")
    # Core ML has no bfloat16, which most checkpoints are in.
    if backend == Backend.COREML and isinstance(model, str) and is_pretrained(model):
        options = replace(options, dtype=options.dtype or "float32")
    if isinstance(model, ExportedProgram) and options.quantize:
        model = private_copy(model)
    return open_model(
        model,
        options,
        progress,
        compress=compress,
        tables=tables,
        shards=shards,
        rank=options.rank,
        ring_buffers=not is_for_neural_engine,
    )


def make_partitioner(
    options: LoweringOptions, program: ExportedProgram, aot: AOTCompileConfig | None = None
) -> Partitioner:
    shared: dict[str, Any] = {
        "take_over_constant_data": options.take_over_constant_data,
        "take_over_mutable_buffer": options.take_over_mutable_buffer,
    }
    if options.target == Backend.COREML:
        from pomona.tools.flags.coreml import coreml_partitioner

        return coreml_partitioner(options, program, shared)
    shared |= {"uses_sidecar": options.uses_sidecar, "exclude": options.exclude or ()}
    if options.target == Backend.MLX:
        return pomona.MLXPartitioner(**shared)
    listed = _enumerations(options.input_enumerations, program) if options.input_enumerations else None
    if options.compute == Compute.NEURAL_ENGINE:
        listed = _with_picked_sizes(program, listed)
    return pomona.CoreAIPartitioner(
        compute=options.compute,
        aot_compile_config=aot,
        min_deployment_version=options.min_deployment_version,
        input_enumerations=listed,
        **shared,
    )


def _with_picked_sizes(program: ExportedProgram, given: Enumerations | None) -> Enumerations | None:
    """The Neural Engine takes only static shapes, so each dynamic size that the user has not listed gets a few."""
    from pomona.backends.coreai.shapes.enumerations import by_symbol

    signature, listed = partition_signature(program), by_symbol(program, given)
    found = given or [{} for _ in signature.inputs]
    for symbol in signature.symbols:
        if symbol.name not in listed and symbol.axis is not None:
            ladder = [1, symbol.max] if symbol.axis == 0 else [32, 128, 512, 2048, symbol.max]
            wanted = _CHUNKS if Decoding.implied_by(signature) else ladder
            if symbol.axis and signature.inputs[symbol.input].name.startswith(_SIGNALS):
                wanted = [bind(signature, tree_leaves(program.example_inputs))[symbol.name]]
            values = {min(max(n, symbol.min), symbol.max) for n in wanted}
            found[symbol.input][symbol.axis] = sorted(symbol.scale * n + symbol.offset for n in values)
    return found if any(found) else None


def contenders(backends: list[Backend] | None, program: ExportedProgram) -> dict[str, Partitioner]:
    """For a benchmark: those that are named, or else every backend and XNNPACK."""
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    found = {
        NAMES[backend]: make_partitioner(LoweringOptions(backend=backend), program) for backend in backends or Backend
    }
    return found if backends else {**found, "XNNPACK": XnnpackPartitioner()}


def _enumerations(entries: list[str], program: ExportedProgram) -> Enumerations:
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
