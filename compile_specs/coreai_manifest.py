"""The Core AI payload: what a partition takes, which functions compute it, and the assets that hold them."""

import hashlib
import re
from dataclasses import asdict, dataclass, replace
from typing import Any

from pomona.compile_specs.envelope import COREAI_KEY_PREFIX, COREAI_PAYLOAD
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
        return COREAI_KEY_PREFIX + self.sha256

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
class HostValue:
    """A number that the host reads from an integer input or state before a call."""

    symbol: str
    source: int | str  # As in a RangeCheck.
    kind: str  # Its "first" or "last" element, or "is_consecutive": 1 if its elements count up in ones, and else 0.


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
    host_values: list[HostValue]
    preconditions: list[SizeCheck]  # The model's assertions that the host checks, as expressions of `host_values`.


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
        """Only builds the objects. runtime_bridge/native/coreai/manifest.cpp is what validates a payload."""
        body = COREAI_PAYLOAD.open(data)
        try:
            return cls(
                Signature.from_data(body["signature"]),
                [_variant(each) for each in body["variants"]],
                [State(**each | {"initial": each["initial"] and Blob(**each["initial"])}) for each in body["state"]],
                [_asset(each) for each in body["assets"]],
                body["min_deployment_version"],
                body["compute"],
            )
        except (TypeError, KeyError) as error:
            raise PomonaError(f"The Core AI payload is damaged: {error}.") from error


def _variant(data: dict[str, Any]) -> Variant:
    kinds = {"ranges": RangeCheck, "sizes": SizeCheck, "extents": Extent, "limits": Extent}
    kinds |= {"host_values": HostValue, "preconditions": SizeCheck}
    parts: dict[str, Any] = {key: [kind(**each) for each in data[key]] for key, kind in kinds.items()}
    return Variant(**data | parts)


def _asset(data: dict[str, Any]) -> Asset:
    return replace(Asset(**data), files={path: Blob(**blob) for path, blob in data["files"].items()})


def content_name(files: dict[str, Blob], architecture: str | None) -> str:
    """The name of the asset with these files. Equal names mean equal content, so any two builds can share a folder."""
    listing = repr(sorted((path, blob.size, blob.sha256) for path, blob in files.items()))
    digest = hashlib.sha256(listing.encode()).hexdigest()[:24]
    return f"{digest}.{architecture}.aimodelc" if architecture else f"{digest}.aimodel"
