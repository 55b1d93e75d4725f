"""Core AI assets as folders on disk: describe one, check one, and put one in place without harming what is there."""

import hashlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pomona.compile_specs.coreai_manifest import Asset, Blob, content_name
from pomona.compile_specs.envelope import piece_keys
from pomona.errors import PomonaError

SIDECAR_VARIABLE = "COREAI_SIDECAR_DIR"
Fetch = Callable[[str], Any]  # Gives the .pte's named data for a key, or None.


def _blob_at(path: Path) -> Blob:
    with path.open("rb") as file:
        return Blob(os.fstat(file.fileno()).st_size, hashlib.file_digest(file, "sha256").hexdigest())


def describe(folder: Path, architecture: str | None = None, **details: Any) -> Asset:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    files = {path.relative_to(folder).as_posix(): _blob_at(path) for path in paths}
    return Asset(content_name(files, architecture), files, architecture, **details)


def difference(asset: Asset, folder: Path) -> str | None:
    """How `folder` differs from `asset`, or None if it has all of its files."""
    for name, blob in asset.files.items():
        path = folder / name
        if not path.is_file():
            return f"{name} is missing"
        if (size := path.stat().st_size) != blob.size:
            return f"{name} has {size} bytes in place of {blob.size}"
        if _blob_at(path) != blob:
            return f"the checksum of {name} does not match"
    return None


def _write_checked(blob: Blob, fetch: Fetch, what: str, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.writelines(itertools.takewhile(bool, map(fetch, piece_keys(blob.key))))
    found = _blob_at(path)
    if blob.size and not found.size:
        raise PomonaError(f"The .pte is damaged: it does not hold {what}.")
    if found.size != blob.size:
        raise PomonaError(f"The .pte is damaged: {what} is truncated, with {found.size} of {blob.size} bytes.")
    if found != blob:
        raise PomonaError(f"The .pte is damaged: the checksum of {what} does not match.")


def write_inline(asset: Asset, fetch: Fetch, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for name, blob in asset.files.items():
        _write_checked(blob, fetch, f"{name} of {asset.name}", folder / name)


def find_sidecar(asset: Asset, folder: Path) -> Path:
    """The checked sidecar."""
    path = folder / asset.name
    try:
        if not path.is_dir():
            raise PomonaError(
                f'The sidecar "{asset.name}" is not in {folder}. Copy it beside the .pte, or pass sidecar_dir=.'
            )
        wrong = difference(asset, path)
    except OSError as error:
        raise PomonaError(f"The sidecar {path} cannot be read: {error.strerror}.") from error
    if wrong:
        raise PomonaError(f"The sidecar {path} has been changed, or belongs to another model: {wrong}.")
    return path


def publish(asset: Asset, fill: Callable[[Path], object], folder: Path) -> Path:
    """Have `fill` write the asset beside its place in `folder`, and rename it. One that is already there is kept."""
    target = folder / asset.name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not os.path.lexists(target):
            with tempfile.TemporaryDirectory(dir=folder, prefix=".pomona-") as scratch:
                fill(Path(scratch) / asset.name)
                try:
                    return (Path(scratch) / asset.name).rename(target)
                except OSError:
                    if not target.is_dir():  # Or else another process has just put the same asset there.
                        raise
        wrong = difference(asset, target)
    except OSError as error:
        raise PomonaError(f"{asset.name} cannot be written to {folder}: {error.strerror or error}.") from error
    if wrong:
        raise PomonaError(f"{target} is already there, but {wrong}. Remove it, or choose another folder.")
    return target


def publish_copy(asset: Asset, source: Path, folder: Path) -> Path:
    def copy(target: Path) -> None:  # shutil.copytree would hide the cause of a failure in a list.
        target.mkdir(mode=source.stat().st_mode | 0o700)
        for name in asset.files:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, target / name)

    return publish(asset, copy, folder)
