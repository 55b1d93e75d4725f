"""Read the Core AI manifests of a saved .pte, and copy its assets out. Nothing is run."""

import mmap
import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from executorch.exir._serialize._named_data_store import NamedDataStoreOutput
from executorch.exir._serialize._program import PTEFile, _flatbuffer_to_program, _get_extended_header, _restore_segments
from executorch.exir._serialize.data_serializer import DataEntry

from pomona.compile_specs import coreai_assets
from pomona.compile_specs.coreai_manifest import Asset, Manifest
from pomona.errors import PomonaError
from pomona.runtime_bridge.registry import native

BACKEND_ID = "PomonaCoreAI"
PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Delegate:
    method: str
    manifest: Manifest
    record: Any  # ExecuTorch's BackendDelegate.


class SavedProgram:
    """A .pte, with its Core AI delegates in order. Its named data stays on disk until it is fetched."""

    def __init__(self, path: PathLike, sidecar_dir: PathLike | None = None) -> None:
        self.path = Path(path)
        self.sidecar_dir = Path(self.path.parent if sidecar_dir is None else sidecar_dir).absolute()
        self.file = _parse(self.path)
        program = self.file.program
        self.delegates = [
            Delegate(plan.name, _manifest(program.backend_delegate_data[each.processed.index].data), each)
            for plan in program.execution_plan
            for each in plan.delegates
            if each.id == BACKEND_ID
        ]

    @property
    def assets(self) -> list[Asset]:
        """Each asset once, though several delegates share it."""
        return list({asset.name: asset for each in self.delegates for asset in each.manifest.assets}.values())

    def fetch(self, key: str) -> bytes | None:
        named = self.file.named_data
        return bytes(named.buffers[named.pte_data[key].buffer_index]) if named and key in named.pte_data else None

    def extract(self, asset: Asset, folder: Path) -> Path:
        if asset.in_sidecar:
            return coreai_assets.publish_copy(asset, coreai_assets.find_sidecar(asset, self.sidecar_dir), folder)
        return coreai_assets.publish(asset, partial(coreai_assets.write_inline, asset, self.fetch), folder)


def _manifest(payload: bytes) -> Manifest:
    native().validate_manifest(payload)
    return Manifest.from_bytes(payload)


def _parse(path: Path) -> PTEFile:
    try:
        with path.open("rb") as file:
            if file.read(6)[4:] != b"ET":
                raise PomonaError(f"{path} is not a .pte file.")
            data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        raise PomonaError(f"{path}: {error.strerror}.") from error
    native().verify_checksum(path, str(path))
    try:
        return _deserialized(data)
    except Exception as error:  # ExecuTorch's reader has no error type of its own.
        raise PomonaError(f"{path} is truncated or damaged: {str(error)[:200]}") from error


def _deserialized(data: memoryview) -> PTEFile:
    """As ExecuTorch's `deserialize_pte_binary` gives it, but with views of the weights where that has copies."""
    header = _get_extended_header(data)
    program = _flatbuffer_to_program(bytes(data[: header.program_size] if header else data))
    if not (header and header.segment_base_offset):
        return PTEFile(program)
    segments, places, entries = data[header.segment_base_offset :], {}, {}
    views: list[memoryview] = []
    for each in program.named_data or ():
        if each.segment_index not in places:
            segment = program.segments[each.segment_index]
            if segment.offset + segment.size > len(segments):
                raise ValueError(f"the data {each.key} overflows the file")
            places[each.segment_index] = len(views)
            views.append(segments[segment.offset : segment.offset + segment.size])
            program.segments[each.segment_index] = replace(segment, size=0)
        entries[each.key] = DataEntry(places[each.segment_index], 1, None)
    program.named_data = []
    named = NamedDataStoreOutput(views, entries, {}) if entries else None
    return replace(_restore_segments(program, segments), named_data=named)


def read_manifests(path: PathLike) -> dict[str, list[Manifest]]:
    """The manifest of each Core AI partition, by method."""
    found: dict[str, list[Manifest]] = {}
    for each in SavedProgram(path).delegates:
        found.setdefault(each.method, []).append(each.manifest)
    return found


def extract_assets(path: PathLike, folder: PathLike, sidecar_dir: PathLike | None = None) -> list[Path]:
    """Write each `.aimodel` and `.aimodelc` of a .pte, inline or in a sidecar, into `folder`."""
    saved = SavedProgram(path, sidecar_dir)
    if not saved.assets:
        raise PomonaError(f"{path} has no Core AI asset.")
    return [saved.extract(asset, Path(folder)) for asset in saved.assets]
