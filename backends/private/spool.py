"""Data that waits on disk between lowering and saving, in the private form that ExecuTorch streams into a file."""

import hashlib
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from executorch.exir._serialize._cord import FileBackedData

from pomona.compile_specs.envelope import piece_keys
from pomona.compile_specs.files import writing

CHUNK = 2**20  # Bytes. Less than this is not worth a file.
PIECE = 2**24  # Bytes. ExecuTorch reads an entry of named data whole, so a load holds that much beside the weights.

Data: TypeAlias = bytes | FileBackedData


class Spool:
    """One temporary file with no name, so nothing is left behind however the process ends."""

    def __init__(self) -> None:
        self.descriptor: int | None = None
        self._size = 0

    def _add(self, data: bytes | memoryview) -> Data:
        """A copy, which later changes to the model do not reach."""
        if (size := len(data)) < CHUNK:
            return bytes(data)
        with writing("the weights to the temporary folder, which TMPDIR names"):
            if self.descriptor is None:
                with tempfile.TemporaryFile() as file:
                    self.descriptor = os.dup(file.fileno())
                weakref.finalize(self, os.close, self.descriptor)
            with open(self.descriptor, "ab", closefd=False) as file:
                file.write(data)
        self._size += size
        return _Stretch(self, self._size - size, size)

    def entries(self, key: str, pieces: Iterable[bytes | memoryview]) -> dict[str, Data]:
        """Named data for one long run of bytes."""
        return {name: self._add(piece) for name, piece in zip(piece_keys(key), pieces, strict=False)}


class _Stretch(FileBackedData):
    """Its base class wants a named file for each blob, which the first of its copies to go would delete."""

    def __init__(self, spool: Spool, start: int, size: int) -> None:
        self._spool, self._start, self._size, self._finalizer = spool, start, size, None

    def __reduce__(self) -> tuple[type[bytes], tuple[bytes]]:
        return bytes, (self.to_bytes(),)

    def __deepcopy__(self, memo: object) -> "_Stretch":
        return self

    def prefix(self, size: int) -> bytes:
        return b"".join(self._chunks(min(size, self._size)))

    def to_bytes(self) -> bytes:
        return self.prefix(self._size)

    def sha256(self) -> bytes:
        digest = hashlib.sha256()
        for chunk in self._chunks(self._size):
            digest.update(chunk)
        return digest.digest()

    def write_to_file(self, outfile: Any) -> None:
        outfile.writelines(self._chunks(self._size))

    def _chunks(self, size: int) -> Iterator[bytes]:
        assert self._spool.descriptor is not None
        for done in range(0, size, CHUNK):
            yield os.pread(self._spool.descriptor, min(CHUNK, size - done), self._start + done)
