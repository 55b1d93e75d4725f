"""Write a lowered program, and its .ptd files, to disk."""

import itertools
import os
import struct
import zlib
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

from pomona.compile_specs.files import names_of, replacing
from pomona.errors import PomonaError

_OURS = "pomona-"  # The MLX backend names its sidecar by content, and finds it by that name.


def save(program: Any, path: str | os.PathLike[str]) -> None:
    """Write the result of `to_executorch()` to `path`, with any .ptd beside it. A failure leaves the old files."""
    if not hasattr(program, "write_to_file"):
        raise PomonaError(f"save() takes the result of to_executorch(), not {type(program).__name__}.")
    path = Path(path)
    with ExitStack() as files:  # Renamed in reverse order, so the .pte comes last.
        program.write_to_file(pte := files.enter_context(replacing(path)))
        pte.flush()  # A full disk has to show before any .ptd is replaced.
        for home, (tag, data) in itertools.product(names_of(path), (program._tensor_data or {}).items()):
            name = tag.removesuffix(".ptd")
            if Path(name).name != name:
                raise PomonaError(f"The external data {tag!r} would be written outside {path.parent}.")
            stem = name if name.startswith(_OURS) else f"{home.name}.{name}"
            file = files.enter_context(replacing(home.with_name(f"{stem}.ptd"), like=path))
            data.write_to_file(file)
            file.write(_index_trailer(file))
            file.flush()


def _index_trailer(file: BinaryIO) -> bytes:
    """The length and checksum of a .ptd's index, which ExecuTorch would trust even when it is damaged."""
    from executorch.extension.flat_tensor.serialize.serialize import FlatTensorHeader  # Loading needs no exir.

    file.flush()
    header = FlatTensorHeader.from_bytes(os.pread(file.fileno(), FlatTensorHeader.EXPECTED_LENGTH, 8))
    index = os.pread(file.fileno(), header.segment_base_offset, 0)
    return struct.pack("<4sII", b"PIDX", len(index), zlib.crc32(index))
