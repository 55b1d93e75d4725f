"""The one way to write a file: a failure is a clear error, and leaves what was there."""

import errno
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pomona.errors import PomonaError


@contextmanager
def writing(what: object) -> Iterator[None]:
    """Around a block whose errors of the system, such as a full disk, come from writing `what`."""
    try:
        yield
    except BrokenPipeError:  # A reader that has had enough is no failure.
        raise
    except OSError as error:
        raise PomonaError(f"Cannot write {what}: {error.strerror or error}.") from error


def destination(path: Path) -> Path:
    """Where writing to `path` lands, after any links. Only a file that may be written is ever replaced."""
    with writing(path):
        real = Path(os.path.realpath(path))
        if path.is_dir():
            raise OSError("it is a folder")
        if path.exists() and not path.is_file():
            raise OSError("it is a pipe or a device, and not a file")
        if real.is_symlink():
            raise OSError("its links form a loop")
        if not real.parent.is_dir():
            raise OSError(f"the folder {(real if path.is_symlink() else path).parent} does not exist")
        if real.exists() and not os.access(real, os.W_OK):
            raise OSError("it is read-only")
        return real


def names_of(path: Path) -> list[Path]:
    """The file that `path` leads to and, if `path` is a link, that too. Sidecars are looked up beside either."""
    return [destination(path), path] if path.is_symlink() else [path]


def copy_access(old: Path, new: Path) -> None:
    """If `old` exists, let exactly those read `new` who could read it."""
    if not old.exists():
        return
    status = old.stat()
    for owners in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(PermissionError):
            os.chown(new, *owners)
    mode = stat.S_IMODE(status.st_mode)
    new.chmod(mode | stat.S_IRWXU | (mode & 0o044) >> 2 if new.is_dir() else mode)


@contextmanager
def replacing(path: Path, like: Path | None = None) -> Iterator[BinaryIO]:
    """A file beside `path`, renamed to it once the block has ended well. If it is new, its mode is that of `like`."""
    real = destination(path)
    scratch = real.with_name(f".pomona-{uuid.uuid4().hex}.tmp")
    with writing(path):
        try:
            with scratch.open("x+b") as file:
                copy_access(real if real.exists() else like or real, scratch)
                yield file
                file.flush()
                os.fsync(file.fileno())
            scratch.replace(real)
        finally:
            scratch.unlink(missing_ok=True)


def folder_size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def require_room(folder: Path, size: int) -> None:
    """Raise what writing a file of `size` bytes would, ahead of a library that ends the process on a failed write."""
    with tempfile.TemporaryFile(dir=folder) as probe:
        probe.truncate(size)
    if shutil.disk_usage(folder).free < size:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@contextmanager
def scratch_folder(beside: Path | None = None) -> Iterator[Path]:
    """A private folder that lasts until the block ends: a temporary one, or one to rename files from to `beside`."""
    parent = destination(beside).parent if beside else None
    with (
        writing(beside or "in the temporary folder, which TMPDIR names"),
        tempfile.TemporaryDirectory(prefix=".pomona-", dir=parent) as folder,
    ):
        yield Path(folder)
