"""The Core AI payload: what a partition takes, which functions compute it, and the assets that hold them."""

import hashlib
import re
import types
import typing
from dataclasses import asdict, dataclass, fields, is_dataclass
from functools import cache
from typing import Any

from pomona.compile_specs.envelope import COREAI_PAYLOAD
from pomona.compile_specs.signature import Signature
from pomona.errors import PomonaError

FAILED = "failed"  # The output that says which check inside the graph did not hold.
PORTABLE = "portable"


def input_name(index: int) -> str:
    return f"input_{index}"


def output_name(index: int) -> str:
    return f"output_{index}"


def extent_name(index: int) -> str:
    return f"extent_{index}"


@dataclass(frozen=True)
class Blob:
    """Bytes in the .pte's named data, or a file of a sidecar."""

    size: int
    sha256: str

    @property
    def key(self) -> str:
        return f"pomona.coreai.{self.sha256}"

    @classmethod
    def of(cls, data: Any) -> "Blob":
        return cls(len(data), hashlib.sha256(data).hexdigest())


@dataclass(frozen=True)
class Asset:
    """A portable `.aimodel` folder, or the compiled `.aimodelc` of one architecture."""

    name: str
    files: dict[str, Blob]  # By their paths inside the folder.
    architecture: str | None = None
    platform: str | None = None
    preferred_compute: str | None = None
    in_sidecar: bool = False

    @property
    def kind(self) -> str:
        return self.architecture or PORTABLE

    @property
    def size(self) -> int:
        return sum(blob.size for blob in self.files.values())

    @property
    def neural_engine_regions(self) -> int:
        return sum(bool(re.search(r"ANE_region_[^/]*\.mlir\.bc$", path)) for path in self.files)


@dataclass(frozen=True)
class State:
    """A buffer that lives in the delegate."""

    name: str  # The same in every method of the file.
    argument: str  # What this partition's functions call it.
    dtype: str
    shape: list[int]
    initial: Blob | None  # None for zeros.
    written: bool


@dataclass(frozen=True)
class RangeCheck:
    """Each element of an input, by its place, or of state, by its argument's name, is in [start, stop)."""

    source: int | str
    start: Any  # Expressions of the signature's symbols.
    stop: Any
    purpose: str  # "index" or "narrowing".


@dataclass(frozen=True)
class SizeCheck:
    holds: Any  # An expression of the signature's symbols.
    message: str


@dataclass(frozen=True)
class Extent:
    """An int32 vector whose length is how much of a KV cache to attend over. Its elements are not read.

    That is at least 1 and at most `most`. It may be less than `most` only if the integer input or state `source` has
    no negative element, and then it is at least the largest element plus `offset`.
    """

    source: int | str  # As in a RangeCheck.
    offset: Any  # An expression of the signature's symbols.
    most: int


@dataclass(frozen=True)
class Variant:
    """One function. The first variant whose `dims`, `limits` and `runs` all hold serves a call."""

    function: str | None  # None if every output is empty.
    dims: list[list[int]]  # [input, axis, size].
    ranges: list[RangeCheck]
    sizes: list[SizeCheck]
    failures: list[str]  # What the output FAILED means, from 1.
    empty_outputs: dict[str, list[Any]]  # The shapes, as expressions, of the outputs that the function leaves out.
    extents: list[Extent]
    limits: list[Extent]  # No arguments: the function reads `most` slots, so the call must not need more.
    runs: list[int]  # The inputs whose elements have to count up in ones, from 0 or more.


@dataclass(frozen=True)
class Manifest:
    signature: Signature
    variants: list[Variant]
    state: list[State]
    assets: list[Asset]
    min_deployment_version: str
    compute: str  # What the functions are shaped for, and are to be loaded on.

    @property
    def listed_sizes(self) -> dict[str, list[int]]:
        """The values of each symbol that all variants fix."""
        fixed = [{(index, axis): size for index, axis, size in variant.dims} for variant in self.variants]
        return {
            symbol.name: sorted({(dims[symbol.input, symbol.axis] - symbol.offset) // symbol.scale for dims in fixed})
            for symbol in self.signature.symbols
            if symbol.axis is not None and all((symbol.input, symbol.axis) in dims for dims in fixed)
        }

    @property
    def is_dynamic(self) -> bool:
        return len(self.listed_sizes) < len(self.signature.symbols)

    def to_bytes(self) -> bytes:
        return COREAI_PAYLOAD.seal(asdict(self))

    @classmethod
    def from_bytes(cls, data: bytes) -> "Manifest":
        """For tools that read a file. runtime_bridge/native/coreai/manifest.cpp reads one to run it."""
        manifest = _read(cls, COREAI_PAYLOAD.open(data), "manifest")
        for asset in manifest.assets:
            _check_names(asset)
        return manifest


def _damaged(what: str) -> PomonaError:
    return PomonaError(f"The Core AI payload is damaged: {what}.")


@cache
def _fields(kind: Any) -> dict[str, Any] | None:
    if not isinstance(kind, type) or not is_dataclass(kind):
        return None
    hints = typing.get_type_hints(kind)
    return {each.name: hints[each.name] for each in fields(kind)}


def _read(kind: Any, data: Any, place: str) -> Any:
    """`data` as an instance of the annotation `kind`."""
    origin, parts = typing.get_origin(kind) or kind, typing.get_args(kind)
    if kind is Any:
        return data
    if origin in (types.UnionType, typing.Union):
        matching = [part for part in parts if (typing.get_origin(part) or part) is type(data)]
        return _read((matching or parts)[0], data, place)
    if (inner := _fields(kind)) and isinstance(data, dict) and data.keys() == inner.keys():
        return kind(**{name: _read(each, data[name], name) for name, each in inner.items()})
    if type(data) is not origin:
        raise _damaged(f"its {place} has the wrong form")
    if origin is list:
        return [_read(parts[0], each, place) for each in data]
    if origin is dict:
        return {_read(parts[0], key, place): _read(parts[1], each, place) for key, each in data.items()}
    return data


def _check_names(asset: Asset) -> None:
    if not re.fullmatch(r"\w[\w.]{0,127}\.aimodelc?", asset.name, re.ASCII):
        raise _damaged(f"the asset name {asset.name!r} is not the name of one folder, and may leave its own")
    for path, blob in asset.files.items():
        if any(part in ("", ".", "..") or "\0" in part for part in path.split("/")):
            raise _damaged(f"the file name {path!r} leaves the folder of {asset.name}")
        if not re.fullmatch("[0-9a-f]{64}", blob.sha256):
            raise _damaged(f"the checksum of {path!r} is malformed")
    if asset.name != content_name(asset.files, asset.architecture):
        raise _damaged(f"the asset name {asset.name!r} does not come from its files")


def content_name(files: dict[str, Blob], architecture: str | None) -> str:
    """The name of the asset with these files. Equal names mean equal content, so any two builds can share a folder."""
    listing = repr(sorted((path, blob.size, blob.sha256) for path, blob in files.items()))
    digest = hashlib.sha256(listing.encode()).hexdigest()[:24]
    return f"{digest}.{architecture}.aimodelc" if architecture else f"{digest}.aimodel"
