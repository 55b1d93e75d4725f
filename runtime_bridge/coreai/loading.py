"""Choose the asset that runs on this machine, get it onto the disk, and load it."""

import logging
import weakref
from functools import partial
from pathlib import Path
from typing import Any

from coreai.authoring import AIModelAsset
from coreai.runtime import AIModel

from pomona.compile_specs import coreai_assets, coreai_cache
from pomona.compile_specs.coreai_assets import Fetch, MissingSidecar
from pomona.compile_specs.coreai_manifest import Asset
from pomona.compile_specs.options import Platform
from pomona.errors import PomonaError
from pomona.runtime_bridge.coreai import loop

logger = logging.getLogger("pomona")


class LoadedAsset:
    """A model that stays loaded, and on disk, for as long as an engine refers to it. It holds no state."""

    def __init__(self, asset: Asset, path: Path, entry: coreai_cache.Entry | None) -> None:
        self.asset, self._entry = asset, entry
        self.model = loop.run(_load(asset, path))


async def _load(asset: Asset, path: Path) -> Any:
    if asset.architecture:
        return await AIModel.load(path)
    # Leaving the block only removes a temporary folder that the loaded model no longer needs. If kept, that copy of
    # the weights would stay on disk whenever the process is killed.
    async with AIModelAsset.load(path).executable() as model:
        return model


_loaded: weakref.WeakValueDictionary[str, LoadedAsset] = weakref.WeakValueDictionary()
_own_architecture: set[str] = set()  # Python cannot ask for it. It is the one that has loaded before.


def still_loaded(assets: list[Asset], kind: str | None) -> LoadedAsset | None:
    return next((_loaded.get(asset.name) for asset in assets if asset.kind == kind), None)


def load_best(assets: list[Asset], fetch: Fetch, sidecar_dir: Path | None) -> LoadedAsset:
    """The bundle that loads on this machine, or else the portable asset."""
    problems: dict[str, str] = {}
    missing: list[MissingSidecar] = []
    for asset in sorted(assets, key=lambda each: (not each.architecture, each.kind not in _own_architecture)):
        if asset.platform not in (None, Platform.MACOS):
            problems[asset.kind] = f"it is for {asset.platform}"
            continue
        try:
            loaded = _open(asset, fetch, sidecar_dir)
        except MissingSidecar as error:
            problems[asset.kind] = str(error)
            missing.append(error)
        except (RuntimeError, ValueError, OSError) as error:
            problems[asset.kind] = " ".join(str(error).split())[:200]
        else:
            if missing and not asset.architecture:
                logger.warning("Using the portable Core AI asset. %s", missing[0])
            _own_architecture.add(asset.kind)
            return loaded
    if missing and len(missing) == len(assets):
        raise missing[-1]
    held = "".join(f"\n  {kind}: {problem}" for kind, problem in problems.items()) or " nothing"
    advice = "Compile it for this machine's architecture, or with keep_portable=True."
    has_portable = any(not asset.architecture for asset in assets)
    raise PomonaError(
        f"No Core AI asset loads on this machine. The file holds:{held}" + f"\n{advice}" * (not has_portable)
    )


def _open(asset: Asset, fetch: Fetch, sidecar_dir: Path | None) -> LoadedAsset:
    """The .pte's own copy is checked even when the same asset is already loaded, so that damage always shows."""
    entry = None
    if asset.in_sidecar:
        path = coreai_assets.find_sidecar(asset, sidecar_dir)
    else:
        write = partial(coreai_assets.write_files, coreai_assets.inline_files(asset, fetch))
    if loaded := _loaded.get(asset.name):
        return loaded
    if not asset.in_sidecar:
        entry = coreai_cache.obtain(asset.name, lambda found: not coreai_assets.difference(asset, found), write)
        path = entry.path
    loaded = _loaded[asset.name] = LoadedAsset(asset, path, entry)
    return loaded
