"""The frame around every payload: a kind, a format version, a checksum and a MessagePack body."""

import itertools
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgpack

from pomona.errors import PomonaError

_HEADER = struct.Struct("<4sIII")  # Magic, version, length of the body, CRC-32 of the body.


@dataclass(frozen=True)
class Format:
    """One kind of payload. runtime_bridge/native/core/envelope.cpp reads the same frame."""

    name: str
    magic: bytes
    version: int
    upgrades: Sequence[Callable[[Any], None]] = ()  # Each edits a body in place: from version 1 to 2, and so on.

    def seal(self, body: Any) -> bytes:
        packed = msgpack.packb(body)
        return _HEADER.pack(self.magic, self.version, len(packed), zlib.crc32(packed)) + packed

    def open(self, data: bytes) -> Any:
        """The body, in the newest version."""
        if len(data) < _HEADER.size:
            raise PomonaError(f"The {self.name} is truncated: it has {len(data)} bytes.")
        magic, version, length, checksum = _HEADER.unpack_from(data)
        body = data[_HEADER.size :]
        if magic != self.magic:
            raise PomonaError(f"The {self.name} is damaged: it does not start with {self.magic.decode()}.")
        if version > self.version:
            raise PomonaError(
                f"The {self.name} has format version {version}, newer than {self.version}. Upgrade pomona."
            )
        if len(body) < length:
            raise PomonaError(f"The {self.name} is truncated: it has {len(body)} of {length} bytes.")
        if version == 0 or len(body) != length or zlib.crc32(body) != checksum:
            raise PomonaError(f"The {self.name} is damaged: its header or checksum does not match.")
        try:
            opened = msgpack.unpackb(body)
            for upgrade in self.upgrades[version - 1 :]:
                upgrade(opened)
            return opened
        except (ValueError, TypeError, KeyError, msgpack.UnpackException) as error:
            raise PomonaError(f"The {self.name} is damaged: {error}.") from error


def _add_extents(body: Any) -> None:
    for variant in body["variants"]:
        variant["extents"] = []


def _add_guards(signature: Any) -> None:
    del signature["buffers"]
    signature.update(guards=[], tied_inputs=[], optional_inputs=[])


def _add_compute(body: Any) -> None:
    _add_guards(body["signature"])
    preferred = {asset["preferred_compute"] for asset in body["assets"]}
    body["compute"] = "neural-engine" if "neural-engine" in preferred else "gpu"
    for variant in body["variants"]:
        variant.update(limits=[], runs=[])


def _add_preconditions(body: Any) -> None:
    for variant in body["variants"]:
        variant.update(host_values=[], preconditions=[])


MLX_PAYLOAD = Format("MLX payload", b"PMLX", 3)  # Each version only adds to the one before.
COREAI_PAYLOAD = Format("Core AI payload", b"PCAI", 4, (_add_extents, _add_compute, _add_preconditions))
SIGNATURE = Format("method signature", b"PSIG", 2, (_add_guards,))
CHECKSUM_TABLE = Format("checksum table", b"PSUM", 1)

# The named data under these keys has its checksums in the backends' payloads.
WEIGHT_KEY_PREFIXES = MLX_KEY_PREFIX, COREAI_KEY_PREFIX = "pomona.mlx.", "pomona.coreai."


def piece_keys(key: str) -> Iterator[str]:
    """Where the pieces of a large weight or file are in a .pte's named data. A reader takes them until it has all."""
    yield key
    yield from (f"{key}.{number}" for number in itertools.count(1))
