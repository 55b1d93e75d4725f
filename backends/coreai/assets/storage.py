"""Put built assets where the options say: into the .pte's named data, or into the sidecar folder."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path

from pomona.backends.private.spool import PIECE, Data, Spool
from pomona.compile_specs import coreai_assets
from pomona.compile_specs.coreai_assets import SIDECAR_VARIABLE
from pomona.compile_specs.coreai_manifest import Asset
from pomona.errors import PomonaError

_folder: ContextVar[Path | None] = ContextVar("coreai_sidecar_dir", default=None)


@contextmanager
def coreai_sidecar_dir(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Within this block, and in this thread, lowering writes Core AI's sidecars to `path`."""
    if not isinstance(path, str | os.PathLike):
        raise PomonaError(f"coreai_sidecar_dir takes the path of a folder, not {path!r}.")
    folder = Path(path).absolute()
    token = _folder.set(folder)
    try:
        yield folder
    finally:
        _folder.reset(token)


def sidecar_folder() -> Path:
    named = _folder.get() or os.environ.get(SIDECAR_VARIABLE)
    if not named:
        raise PomonaError(
            "uses_sidecar=True needs a folder for Core AI's assets. Lower inside "
            f"`with pomona.coreai_sidecar_dir(folder):`, or set {SIDECAR_VARIABLE}."
        )
    if Path(named).exists() and not Path(named).is_dir():
        raise PomonaError(f"The sidecar folder {named} is a file.")
    return Path(named)


def store(built: dict[Path, Asset], folder: Path | None, blobs: dict[str, Data]) -> list[Asset]:
    """Copy each asset into `folder`, or with no folder add its files to `blobs`."""
    spool = Spool()
    for source, asset in built.items():
        if folder:
            coreai_assets.publish_copy(asset, source, folder)
        else:
            for name, blob in asset.files.items():
                with (source / name).open("rb") as file:
                    blobs |= spool.entries(blob.key, iter(functools.partial(file.read, PIECE), b""))
    return [replace(asset, in_sidecar=folder is not None) for asset in built.values()]
