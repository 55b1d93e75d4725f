"""From the command line's flags to a model and a partitioner."""

import functools
import re
import runpy
from collections.abc import Callable
from typing import TypeAlias

import torch
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

import pomona
from pomona.backends import passes  # noqa: F401  Defines the fused operators that a reproducer may hold.
from pomona.backends.fx.programs import user_inputs
from pomona.backends.partition.signatures import partition_signature
from pomona.compile_specs.options import AOTCompileConfig, Compute
from pomona.compile_specs.task import Decoding
from pomona.errors import PomonaError
from pomona.frontends.failures import reported_as, require_file
from pomona.frontends.hub import Imported
from pomona.frontends.quantization.tables import Tables
from pomona.frontends.sources import Request, is_pretrained, open_model
from pomona.runtime_bridge.method import bind
from pomona.tools.flags import Backend, DType, LoweringFlags, ModelFlags

Enumerations: TypeAlias = list[dict[int, list[int]]]

_CHUNKS = (1, 8, 64)  # The tokens of one call of a language model. Apple reads a prompt 64 at a time.
_SIGNALS = ("pixel_", "input_values", "input_features")  # A picture or a sound keeps the size of its example.
NAMES = {Backend.COREAI: "Core AI", Backend.MLX: "MLX", Backend.COREML: "Core ML"}
_LACKS = {
    Backend.COREAI: (),
    Backend.MLX: ("compute", "min_deployment_version", "input_enumerations"),
    Backend.COREML: ("compute", "uses_sidecar", "input_enumerations"),
}


def load_model(
    name: str,
    flags: ModelFlags,
    backend: Backend | None,
    progress: Callable[[str], object] = len,
    shards: int | None = None,
) -> Imported:
    pomona.register_backends()  # Before transformers or a plugin imports mlx.
    if flags.group_size is not None and not flags.quantize:
        raise PomonaError("--group-size needs --quantize.")
    if shards and backend != Backend.MLX:
        raise PomonaError("--shards needs --backend mlx, which alone has collectives.")
    if flags.calibration and not flags.calibrate:
        raise PomonaError("--calibration does not go with --no-calibrate.")
    for plugin in flags.plugin or ():
        require_file(plugin)
        with reported_as(f"The plugin {plugin} failed"):
            runpy.run_path(str(plugin))
    dtype, compress, tables = flags.dtype, None, None
    if flags.palettize is not None:
        if backend != Backend.COREAI or flags.quantize or dtype not in (None, DType.FLOAT16):
            raise PomonaError("--palettize needs --backend coreai and float16, and does not go with --quantize.")
        from pomona.backends.coreai import palettes

        dtype, compress = DType.FLOAT16, functools.partial(palettes.palettize, bits=flags.palettize)
        tables = Tables(
            functools.partial(palettes.best_values, palettes.checked_bits(flags.palettize)),
            palettes.ROWS,
            palettes.LEAST,
        )
    if backend == Backend.COREML and is_pretrained(name):  # It has no bfloat16, which most checkpoints are in.
        dtype = dtype or DType.FLOAT32
    quantize, group_size = flags.quantize and flags.quantize.value, 32 if flags.group_size is None else flags.group_size
    torch_dtype = getattr(torch, dtype) if dtype else None
    request = Request(
        torch_dtype,
        flags.max_context,
        flags.max_batch,
        quantize,
        group_size,
        compress,
        flags.rank,
        flags.task,
        _bits(flags.bits or []),
        flags.calibration or flags.calibrate,
        None if flags.image_size is None else _image_size(flags.image_size),
        flags.max_seconds,
        shards,
        tables,
    )
    return open_model(name, request, progress)


def _image_size(text: str) -> tuple[int, int]:
    if not (sides := re.fullmatch(r"(\d{1,4})(?:x(\d{1,4}))?", text.replace(" ", "").lower())):
        raise PomonaError(f"--image-size takes a side or HEIGHTxWIDTH, as in 224 or 480x640, not {text!r}.")
    return int(sides[1]), int(sides[2] or sides[1])


def _bits(entries: list[str]) -> dict[str, int | str]:
    found: dict[str, int | str] = {}
    for entry in entries:
        module, _, width = (part.strip() for part in entry.rpartition("="))
        if not module:
            raise PomonaError(f"--bits takes MODULE=BITS, as in lm_head=8, not {entry!r}.")
        width = width.lower().removeprefix("int")
        found.pop(module, None)  # The last entry decides, so its place counts.
        found[module] = int(width) if width.isdecimal() else width
    return found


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
    listed = _enumerations(flags.input_enumerations, program) if flags.input_enumerations else None
    if flags.compute == Compute.NEURAL_ENGINE:
        listed = _with_picked_sizes(program, listed)
    return pomona.CoreAIPartitioner(
        compute=flags.compute,
        aot_compile_config=aot,
        min_deployment_version=flags.min_deployment_version,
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

    found = {NAMES[backend]: make_partitioner(backend, LoweringFlags(), program) for backend in backends or Backend}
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
