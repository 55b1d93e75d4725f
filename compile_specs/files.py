"""Write a file so that a failure leaves what was there."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from pomona.errors import PomonaError


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file beside `path`, renamed to it once the block has ended well."""
    scratch = path.parent / f".pomona-{uuid.uuid4().hex}.tmp"
    try:
        with scratch.open("x+b") as file:
            try:
                yield file
                file.flush()
                os.fsync(file.fileno())
                scratch.replace(path)
            finally:
                scratch.unlink(missing_ok=True)
    except OSError as error:
        cause = error.strerror if path.parent.is_dir() else f"the folder {path.parent} does not exist"
        raise PomonaError(f"Cannot write {path}: {cause}.") from error
