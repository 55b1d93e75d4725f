"""Convert partitions into the functions of one portable asset, with the same bytes every time."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from torch.export import ExportedProgram
from torch.fx import Node

from pomona.backends.coreai.emitter import emit_function, sources_of
from pomona.backends.coreai.ir.bindings import authoring, ir, operations, register_should_const_folding_hook, save_asset
from pomona.backends.coreai.ir.duplicates import merge_duplicates
from pomona.backends.coreai.ir.graph import Graph, Shared
from pomona.backends.coreai.ir.hiding import hide_constant_arithmetic, reveal
from pomona.backends.coreai.ir.weights import should_fold
from pomona.backends.coreai.neural_engine.prologue import hoist_prologue
from pomona.backends.coreai.shapes.caches import CacheUse, cache_uses, distinct
from pomona.backends.coreai.shapes.variants import Boundary, Shapes
from pomona.backends.fx.programs import user_outputs
from pomona.backends.table import Unsupported
from pomona.compile_specs.coreai_manifest import Variant, output_name
from pomona.compile_specs.files import require_room
from pomona.compile_specs.options import AssetOptions, Compute
from pomona.errors import PomonaError

# Ours, the compiler's, and those of eager PyTorch, which computes what reads only empty tensors.
_CANNOT_CONVERT = (Unsupported, ir.MLIRError, RuntimeError, ValueError, IndexError, ZeroDivisionError)
# A bound on an asset's size, from that of plain bytecode. Core AI's writer aborts if the disk is full.
_GROWTH, _BESIDES = 1.05, 2**16


@dataclass(frozen=True)
class Partition:
    name: str  # What its function is called, if no other has that name.
    program: ExportedProgram
    state: Mapping[Node, str]  # The name of the argument for each placeholder of state.
    boundary: Boundary
    enumerations: dict[str, list[int]]


def identifier(text: str, taken: set[str]) -> str:
    """`text` as a name that Core AI takes and that is not yet `taken`, which it joins."""
    name = base = re.sub(r"^(?![A-Za-z])|\W", "_", text, flags=re.ASCII)
    while name in taken:
        name = f"{base}_{len(taken)}_{len(name)}"
    taken.add(name)
    return name


def build_asset(partitions: Sequence[Partition], options: AssetOptions, path: Path) -> list[list[Variant]]:
    """Write the `.aimodel` at `path`, unless no partition has anything to compute. Return each one's variants."""
    taken: set[str] = set()
    try:
        # With no location, nothing in the asset tells of the machine that built it.
        with authoring.Context(), ir.Location.unknown():
            ir.Context.current.allow_unregistered_dialects = True
            register_should_const_folding_hook(callable=should_fold, context=ir.Context.current)
            shared = Shared(ir.Module.create(), options.compute)
            program = authoring.AIProgram._from_mlir_module(shared.module)
            with program._module, ir.Location.unknown():  # Leaving this runs Core AI's own optimizations.
                variants = [_variants(shared, partition, taken) for partition in partitions]
                _name_composites(shared.module, taken)
                hide_constant_arithmetic(shared.module)
            reveal(shared.module)
            merge_duplicates(shared.module)
            shared.weights.lay_out(shared.module)
            shared.weights.rename_folded(shared.module)
            if options.compute == Compute.NEURAL_ENGINE:
                hoist_prologue(shared.module)
        if any(variant.function for each in variants for variant in each):
            _save(program, shared.module, options.min_deployment_version, path)
    except _CANNOT_CONVERT as error:
        cause = " ".join(str(error.__cause__ or error).split())[:600]
        raise PomonaError(f"Core AI could not convert the model: {cause}") from error
    return variants


def _variants(shared: Shared, partition: Partition, taken: set[str]) -> list[Variant]:
    found, sources = [], sources_of(partition.program, partition.state)
    for shapes in partition.boundary.variants(partition.enumerations):
        sizes = {(index, axis): size for index, axis, size in shapes.dims}
        for use in cache_uses(partition.program.graph, sources, partition.boundary, shapes, shared.compute):
            name = identifier("_".join([partition.name, *map(str, sizes.values())]) + use.suffix, taken)
            try:
                found.append(_variant(shared, partition, shapes, use, name))
            except _CANNOT_CONVERT:
                if shapes.is_required:
                    raise
                _erase(shared.module, name)
    return found


def _variant(shared: Shared, partition: Partition, shapes: Shapes, use: CacheUse, name: str) -> Variant:
    g = Graph(shared, shapes.fixed, partition.boundary.on_host)
    computes = emit_function(g, name, partition.program, partition.state, use)
    if not computes:
        _erase(shared.module, name)
    outputs = [g.scalars.shape(node.meta["val"]) for node in user_outputs(partition.program)]
    empty = {output_name(i): list(map(g.checks.on_host, shape)) for i, shape in enumerate(outputs) if 0 in shape}
    checks = g.checks.ranges, g.checks.sizes, g.checks.failures
    return Variant(
        name if computes else None,
        shapes.dims,
        *checks,
        empty,
        distinct(use.extents),
        distinct(use.limits),
        list(use.runs),
        list(use.preconditions.values.values()),
        list(use.preconditions.checks.values()),
    )


def _erase(module: ir.Module, name: str) -> None:
    for function in list(module.body.operations):
        if function.sym_name.value == name:
            function.operation.erase()


def _name_composites(module: ir.Module, taken: set[str]) -> None:
    """coreai-torch gives each of its composites a random name."""
    callees = {}
    for number, function in enumerate(module.body.operations):
        if function.template_op:
            name = identifier(f"{function.template_op}_{number}", taken)
            callees[str(_callee(function.sym_name.value))] = _callee(name)
            function.sym_name = ir.StringAttr.get(name)
    for call in operations(module, "coreai.invoke") if callees else ():
        call.attributes["callee"] = callees[str(call.attributes["callee"])]


def _callee(name: str) -> ir.Attribute:
    return ir.Attribute.parse(f"#param.constant<@{name}> : !param.symbol")


def _save(program: authoring.AIProgram, module: ir.Module, version: str, path: Path) -> None:
    known = {int(each.value.removeprefix("v")): each for each in authoring.OSVersion}
    floor = max(major for major in known if major <= int(version.partition(".")[0]))
    sizes: list[int] = []
    module.operation.write_bytecode(SimpleNamespace(write=lambda data: sizes.append(len(data))))
    require_room(path.parent, int(_GROWTH * sum(sizes)) + _BESIDES)
    save_asset(program, path, known[floor])
    metadata = json.loads((path / "metadata.json").read_text())
    (path / "metadata.json").write_text(json.dumps(metadata, indent=2, sort_keys=True))
