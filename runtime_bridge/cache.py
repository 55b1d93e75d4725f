"""The user's cache of folders: exported models, compiled bundles and extracted assets. Processes may share it.

native/core/storage/cache.cpp implements it, since an app uses it too.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from pomona.runtime_bridge.registry import native


class Entry(Protocol):
    """A folder of the cache. Nothing evicts it while this object lives."""

    @property
    def path(self) -> Path: ...


def root() -> Path:
    return native().cache.root()


def find(name: str, is_intact: Callable[[Path], bool] = Path.is_dir) -> Entry | None:
    return native().cache.find(name, is_intact)


def obtain(name: str, fill: Callable[[Path], object], is_intact: Callable[[Path], bool] = Path.is_dir) -> Entry:
    """The entry `name`. If it is missing or damaged, `fill` writes it into an empty folder, which is then renamed.

    `fill` may take long and use the cache itself. Only those who ask for the same name wait for it.
    """
    return native().cache.obtain(name, is_intact, fill)
