"""The lowering backend PomonaCoreAI: from partitions to assets and their manifests."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node

from pomona.backends import passes
from pomona.backends.coreai.assets import aot, storage
from pomona.backends.coreai.assets.portable import Partition, build_asset, identifier
from pomona.backends.coreai.defaults import get_default_passes
from pomona.backends.coreai.int64.narrowing import NarrowToCoreAIDtypesPass
from pomona.backends.coreai.ir.bindings import narrowed
from pomona.backends.coreai.shapes.variants import Boundary
from pomona.backends.fx import programs
from pomona.backends.fx.operators import to_functional
from pomona.backends.partition.partitioner import require_shareable_state
from pomona.compile_specs import coreai_assets
from pomona.compile_specs.coreai_manifest import Blob, Manifest, State
from pomona.compile_specs.files import scratch_folder
from pomona.compile_specs.options import OPTIONS_KEY, AssetOptions, CoreAIOptions
from pomona.errors import PomonaError


@dataclass(frozen=True)
class _Job:
    method: str
    index: int
    partition: Partition
    state: list[State]


class PomonaCoreAI(BackendDetails):
    @classmethod
    def copy_exported_program_for_preprocess(
        cls, edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> ExportedProgram:
        return programs.private_copy(edge_program)

    @staticmethod
    def preprocess(edge_program: ExportedProgram, compile_specs: list[CompileSpec]) -> PreprocessResult:
        results = PomonaCoreAI.preprocess_multimethod({"forward": [edge_program]}, {"forward": [compile_specs]})
        return results["forward"][0]

    @classmethod
    def preprocess_multimethod(
        cls, edge_programs: dict[str, list[ExportedProgram]], compile_specs: dict[str, list[list[CompileSpec]]]
    ) -> dict[str, list[PreprocessResult]]:
        require_shareable_state(compile_specs)
        places = [(method, index) for method, parts in edge_programs.items() for index in range(len(parts))]
        shared_state = programs.state_names(edge_programs[method][index] for method, index in places)
        blobs: dict[str, bytes] = {}
        jobs: dict[AssetOptions, list[_Job]] = defaultdict(list)
        for (method, index), names in zip(places, shared_state, strict=True):
            program, options = edge_programs[method][index], _options(compile_specs[method][index])
            state = _state(program, names, blobs)
            # "main" is what Apple's tools and samples look for.
            name = ("main" if method == "forward" else method) + f"_part{index}" * (len(edge_programs[method]) > 1)
            jobs[options.asset].append(_Job(method, index, _prepared(name, program, state, options), [*state.values()]))

        payloads = {}
        for asset_options, group in jobs.items():
            for job, manifest in zip(group, _manifests(group, asset_options, blobs), strict=True):
                payloads[job.method, job.index] = PreprocessResult(manifest.to_bytes())
        if blobs:
            named = NamedDataStore()
            for key, data in blobs.items():
                named.add_named_data(key, data)
            payloads[places[0]].data_store_output = named.get_named_data_store_output()
        return {method: [payloads[method, i] for i in range(len(parts))] for method, parts in edge_programs.items()}


def _options(specs: list[CompileSpec]) -> CoreAIOptions:
    return next((CoreAIOptions.from_bytes(spec.value) for spec in specs if spec.key == OPTIONS_KEY), CoreAIOptions())


def _state(program: ExportedProgram, names: dict[Node, str], blobs: dict[str, bytes]) -> dict[Node, State]:
    targets, written = programs.placeholders(program, InputKind.BUFFER), programs.writers(program)
    found, taken = {}, set[str]()
    for node, name in names.items():
        tensor = programs.tensor_named(program, targets[node])
        held = tensor.to(narrowed(tensor.dtype))
        if tensor.dtype == torch.int64 and not torch.equal(held.long(), tensor):
            raise PomonaError(
                f"The buffer {name!r} serves as an index or a position, but starts beyond the 32 bits that Core AI "
                "has. Pass take_over_mutable_buffer=False, or exclude the module that uses it."
            )
        data = held.reshape(-1).contiguous().view(torch.uint8).numpy()
        initial = Blob.of(data) if data.any() else None
        if initial:
            blobs[initial.key] = data.tobytes()
        dtype, argument = str(tensor.dtype).removeprefix("torch."), identifier(f"state_{name}", taken)
        found[node] = State(name, argument, dtype, list(tensor.shape), initial, targets[node] in written)
    return found


def _prepared(name: str, program: ExportedProgram, state: dict[Node, State], options: CoreAIOptions) -> Partition:
    targets = programs.placeholders(program, InputKind.BUFFER)
    # As a bare graph, so that no pass takes a buffer that only another method writes for a constant.
    passes.PassGroup(get_default_passes())(program.graph_module)
    to_functional(program.graph_module)
    NarrowToCoreAIDtypesPass([targets[node] for node in state]).call(program)
    arguments = {node: each.argument for node, each in state.items()}
    return Partition(name, program, arguments, Boundary(program), options.enumerations)


def _manifests(jobs: list[_Job], options: AssetOptions, blobs: dict[str, bytes]) -> list[Manifest]:
    version = options.min_deployment_version
    folder = storage.sidecar_folder() if options.uses_sidecar else None
    with scratch_folder() as scratch:
        portable = scratch / "model.aimodel"
        variants = build_asset([job.partition for job in jobs], version, portable)
        built = {portable: coreai_assets.describe(portable)} if portable.exists() else {}
        if built and options.aot:
            with aot.bundles(portable, built[portable], options.aot, version) as bundles:
                assets = storage.store(bundles | built if options.aot.keep_portable else bundles, folder, blobs)
        else:
            assets = storage.store(built, folder, blobs)
    pairs = zip(jobs, variants, strict=True)
    return [Manifest(job.partition.boundary.signature, each, job.state, assets, version) for job, each in pairs]
