"""The user's own cache of folders, for compiled bundles. Any number of processes may share it.

runtime_bridge/native/coreai/cache.cpp keeps extracted assets in the same folder, under the same locks.
"""

import fcntl
import os
import re
import shutil
import stat
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pomona.errors import PomonaError

FOLDER_VARIABLE, SIZE_VARIABLE = "POMONA_CACHE_DIR", "POMONA_CACHE_SIZE"
_DEFAULT_SIZE = "8G"
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30}
_STAGING = ".staging"


class Entry:
    """A folder of the cache. Nothing evicts it while this object lives."""

    def __init__(self, path: Path) -> None:
        self.path = path
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        os.utime(path)


def root() -> Path:
    if os.environ.get(FOLDER_VARIABLE):
        return Path(os.environ[FOLDER_VARIABLE]).absolute() / "coreai"
    usual = Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")
    return Path(os.environ.get("XDG_CACHE_HOME") or usual).absolute() / "pomona" / "coreai"


def size_limit() -> int:
    text = os.environ.get(SIZE_VARIABLE) or _DEFAULT_SIZE
    found = re.fullmatch("([0-9]+)([KMG]?)B?", text.strip().upper())
    if not found:
        raise PomonaError(f"{SIZE_VARIABLE} must be a size such as 500M or 8G, not {text!r}.")
    return int(found[1]) * _UNITS[found[2]]


@contextmanager
def _locked() -> Iterator[Path]:
    """The cache's folder, to this thread alone. The system drops the lock of a process that is killed."""
    folder = root()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            status = os.fstat(descriptor)
            if status.st_uid != os.getuid():
                raise PomonaError(f"The cache {folder} belongs to another user. Set {FOLDER_VARIABLE} to your own.")
            if stat.S_IMODE(status.st_mode) & 0o077:
                os.fchmod(descriptor, 0o700)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield folder
        finally:
            os.close(descriptor)
    except OSError as error:
        advice = f"Set {FOLDER_VARIABLE} to another folder."
        raise PomonaError(f"The cache {folder} cannot be used: {error.strerror or error}. {advice}") from error


def find(name: str, is_intact: Callable[[Path], bool]) -> Entry | None:
    with _locked() as folder:
        return _found(folder / name, is_intact)


def obtain(name: str, is_intact: Callable[[Path], bool], fill: Callable[[Path], object]) -> Entry:
    """The entry `name`. If it is missing or damaged, `fill` makes the folder that it is given."""
    limit = size_limit()
    with _locked() as folder:
        if entry := _found(folder / name, is_intact):
            return entry
        staging = folder / _STAGING
        shutil.rmtree(staging, ignore_errors=True)  # What a process left that was killed half-way.
        staging.mkdir()
        try:
            fill(staging / name)
            if os.path.lexists(folder / name):
                (folder / name).rename(staging / "damaged")
            entry = Entry((staging / name).rename(folder / name))
            _evict(folder, limit)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        return entry


def _found(path: Path, is_intact: Callable[[Path], bool]) -> Entry | None:
    return Entry(path) if path.is_dir() and is_intact(path) else None


def _evict(folder: Path, limit: int) -> None:
    """Drop the entries that were used longest ago, and are not in use, until the rest fit."""
    entries = [path for path in folder.iterdir() if path.is_dir() and path.name != _STAGING]
    sizes = {path: sum(file.lstat().st_size for file in path.rglob("*") if file.is_file()) for path in entries}
    total = sum(sizes.values())
    for path in sorted(entries, key=lambda each: each.stat().st_mtime_ns):
        if total <= limit:
            return
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            continue
        else:
            path.rename(folder / _STAGING / f"old-{path.name}")
            total -= sizes[path]
        finally:
            os.close(descriptor)
