"""The Core AI payload: what a partition takes, which functions compute it, and the assets that hold them."""

import hashlib
import math
import re
import types
import typing
from dataclasses import asdict, dataclass, fields, is_dataclass
from functools import cache
from typing import Any

from pomona.compile_specs.envelope import COREAI_PAYLOAD
from pomona.compile_specs.expressions import OPERATORS
from pomona.compile_specs.options import Compute
from pomona.compile_specs.signature import Signature, Slot
from pomona.errors import PomonaError

FAILED = "failed"  # The output that says which check inside the graph did not hold.
PORTABLE = "portable"
DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32")
_DEEPEST = 64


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
        manifest = _read(cls, COREAI_PAYLOAD.open(data), "manifest")
        _check_signature(manifest)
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


def _is_expression(data: Any, depth: int = 0) -> bool:
    if not isinstance(data, list):
        return isinstance(data, int | float | str)
    if depth > _DEEPEST or len(data) not in (2, 3) or not isinstance(data[0], str) or data[0] not in OPERATORS:
        return False
    # Python would raise an integer to any power, however long that takes.
    tame = data[0] != "pow" or (isinstance(data[-1], int | float) and abs(data[-1]) <= 8)
    return tame and all(_is_expression(each, depth + 1 + 15 * (data[0] == "pow")) for each in data[1:])


def _check_signature(manifest: Manifest) -> None:
    signature, inputs = manifest.signature, manifest.signature.inputs

    def has_axis(index: int, axis: int | None) -> bool:
        if not 0 <= index < len(inputs):
            return False
        return inputs[index].dtype is None if axis is None else 0 <= axis < len(inputs[index].shape)

    tensors: list[Slot | State] = [*(slot for slot in inputs if slot.dtype), *signature.outputs, *manifest.state]
    sources = {index for index, slot in enumerate(inputs) if slot.dtype} | {each.argument for each in manifest.state}
    expressions = [size for each in tensors for size in each.shape] + [slot.value for slot in inputs if slot.symbolic]
    expressions += [guard.holds for guard in signature.guards]
    dtypes: dict[int | str, str | None] = {index: slot.dtype for index, slot in enumerate(inputs)}
    dtypes |= {each.argument: each.dtype for each in manifest.state}
    positions = {source for source, dtype in dtypes.items() if dtype in ("int32", "int64")}
    longest = max((math.prod(each.shape) for each in manifest.state), default=0)
    for variant in manifest.variants:
        expressions += [end for check in variant.ranges for end in (check.start, check.stop)]
        expressions += [check.holds for check in variant.sizes] + [x.offset for x in variant.extents + variant.limits]
        expressions += [size for shape in variant.empty_outputs.values() for size in shape]
        if not all(len(dim) == 3 and has_axis(*dim[:2]) for dim in variant.dims):
            raise _damaged("a variant names a dimension that no input has")
        if not all(check.source in sources for check in variant.ranges):
            raise _damaged("a check names an input that does not exist")
        if not all(each.source in positions and 0 < each.most <= longest for each in variant.extents + variant.limits):
            raise _damaged("an extent names no integer input, or is longer than any state")
        if not positions.issuperset(variant.runs):
            raise _damaged("a run of positions is no integer input")
    if manifest.compute not in list(Compute):
        raise _damaged("it names an unknown compute unit")
    if not all(each.dtype in DTYPES for each in tensors):
        raise _damaged("it names an unknown dtype")
    if not all(symbol.scale and has_axis(symbol.input, symbol.axis) for symbol in signature.symbols):
        raise _damaged("a size comes from a dimension that no input has")
    if not all(map(_is_expression, expressions)) or any(size < 0 for each in manifest.state for size in each.shape):
        raise _damaged("a size is malformed")
    if not manifest.variants:
        raise _damaged("it has no function")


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
