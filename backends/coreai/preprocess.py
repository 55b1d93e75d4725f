"""The lowering backend PomonaCoreAI: from partitions to assets and their manifests."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

import torch
from executorch.exir.backend.backend_details import BackendDetails
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node

from pomona.backends import passes
from pomona.backends.coreai.assets import aot, storage
from pomona.backends.coreai.assets.portable import Partition, build_asset, identifier
from pomona.backends.coreai.int64.narrowing import NarrowToCoreAIDtypesPass
from pomona.backends.coreai.ir.bindings import narrowed
from pomona.backends.coreai.shapes.variants import Boundary
from pomona.backends.fx import programs
from pomona.backends.fx.operators import to_functional
from pomona.backends.partition.backend import DelegateBackend, Part, get_default_passes
from pomona.backends.partition.buffers import drop_idle_writes
from pomona.backends.private.of_executorch import NamedDataStore
from pomona.backends.private.spool import Data
from pomona.compile_specs import coreai_assets
from pomona.compile_specs.coreai_manifest import Blob, Manifest, State
from pomona.compile_specs.files import scratch_folder
from pomona.compile_specs.options import OPTIONS_KEY, AssetOptions, CoreAIOptions
from pomona.compile_specs.signature import Signature
from pomona.errors import PomonaError


@dataclass(frozen=True)
class _Job:
    partition: Partition
    signature: Signature
    state: list[State]


class PomonaCoreAI(DelegateBackend, BackendDetails):
    @classmethod
    def convert(cls, parts: list[Part], named: NamedDataStore) -> list[bytes]:
        blobs: dict[str, Data] = {}
        groups: dict[AssetOptions, dict[int, _Job]] = defaultdict(dict)
        counts = Counter(part.method for part in parts)
        for place, part in enumerate(parts):
            given = part.options.get(OPTIONS_KEY)
            options = CoreAIOptions.from_bytes(given) if given else CoreAIOptions()
            name = "main" if part.method == "forward" else part.method  # What Apple's tools and samples look for.
            name += f"_part{part.index}" if counts[part.method] > 1 else ""
            groups[options.asset][place] = _job(name, part, options, blobs)
        manifests: dict[int, Manifest] = {}
        for asset_options, jobs in groups.items():
            manifests.update(zip(jobs, _manifests(list(jobs.values()), asset_options, blobs), strict=True))
        for key, data in blobs.items():
            named.add_named_data(key, data)
        return [manifests[place].to_bytes() for place in range(len(parts))]


def _state(program: ExportedProgram, names: dict[Node, str], blobs: dict[str, Data]) -> dict[Node, State]:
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


def _job(name: str, part: Part, options: CoreAIOptions, blobs: dict[str, Data]) -> _Job:
    program = part.program
    passes.PassGroup(get_default_passes())(program.graph_module)
    buffers = list(programs.mutated_buffers(program).values())
    drop_idle_writes(program)
    to_functional(program.graph_module)
    state = _state(program, part.state, blobs)
    NarrowToCoreAIDtypesPass(buffers).call(program)
    boundary, arguments = Boundary(program), {node: each.argument for node, each in state.items()}
    known = {symbol.name for symbol in boundary.signature.symbols}
    guards = [guard for condition, guard in part.guards.items() if known >= set(map(str, condition.free_symbols))]
    partition = Partition(name, program, arguments, boundary, options.enumerations)
    return _Job(partition, replace(boundary.signature, guards=guards), list(state.values()))


def _manifests(jobs: list[_Job], options: AssetOptions, blobs: dict[str, Data]) -> list[Manifest]:
    version = options.min_deployment_version
    folder = storage.sidecar_folder() if options.uses_sidecar else None
    with scratch_folder() as scratch:
        portable = scratch / "model.aimodel"
        variants = build_asset([job.partition for job in jobs], options, portable)
        pairs = zip(jobs, variants, strict=True)
        manifests = [
            Manifest(job.signature, each, job.state, [], version, options.compute.value) for job, each in pairs
        ]
        built = {portable: coreai_assets.describe(portable)} if portable.exists() else {}
        if built and options.aot:
            with aot.bundles(portable, built[portable], options.aot, manifests) as bundles:
                assets = storage.store(bundles | built if options.aot.keep_portable else bundles, folder, blobs)
        else:
            assets = storage.store(built, folder, blobs)
    return [replace(manifest, assets=assets) for manifest in manifests]
