"""Write the checksum table at the end of a .pte or a .ptd. runtime_bridge/native/core/storage verifies it."""

import mmap
import os
import struct
import zlib
from collections.abc import Iterable
from typing import BinaryIO

from executorch.exir._serialize._flatbuffer_program import _patch_generated_flatbuffer_aliases
from executorch.exir._serialize._program import _get_extended_header
from executorch.exir._serialize.generated.executorch_flatbuffer.Program import Program
from executorch.extension.flat_tensor.serialize.serialize import FlatTensorHeader

from pomona.compile_specs.envelope import CHECKSUM_TABLE, WEIGHT_KEY_PREFIXES

_LONGEST_RANGE = 2**22  # Bytes. A reader verifies ranges in parallel.


def append_to_pte(file: BinaryIO) -> None:
    """Cover all of the file but the backends' weights, which have checksums of their own and are read only once."""
    file.flush()
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        header = _get_extended_header(data[:64])
        if not header:
            return _append(file, [(0, len(data))])
        _patch_generated_flatbuffer_aliases()  # ExecuTorch's generated reader works only after this.
        program = Program.GetRootAs(data)
        named = map(program.NamedData, range(program.NamedDataLength()))
        weights = {each.SegmentIndex() for each in named if each.Key().decode().startswith(WEIGHT_KEY_PREFIXES)}
        segments = [program.Segments(index) for index in range(program.SegmentsLength()) if index not in weights]
        base = header.segment_base_offset
        _append(file, [(0, base), *((base + each.Offset(), each.Size()) for each in segments)])


def append_to_ptd(file: BinaryIO, weights_have_checksums: bool) -> None:
    file.flush()
    header = FlatTensorHeader.from_bytes(os.pread(file.fileno(), FlatTensorHeader.EXPECTED_LENGTH, 8))
    _append(file, [(0, header.segment_base_offset if weights_have_checksums else file.tell())])


def _append(file: BinaryIO, covered: Iterable[tuple[int, int]]) -> None:
    ranges = []
    for start, size in covered:
        for offset in range(start, start + size, _LONGEST_RANGE):
            data = os.pread(file.fileno(), min(_LONGEST_RANGE, start + size - offset), offset)
            ranges.append((offset, len(data), zlib.crc32(data)))
    table = CHECKSUM_TABLE.seal(ranges)
    file.write(table + struct.pack("<I4s", len(table), CHECKSUM_TABLE.magic))
    file.flush()
