"""Choose the asset that runs on this machine, get it onto the disk, and load it."""

import logging
import weakref
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import coreai.runtime
from coreai.authoring import AIModelAsset
from coreai.runtime import AIModel, SpecializationOptions

from pomona.compile_specs import coreai_assets, coreai_cache
from pomona.compile_specs.coreai_assets import Fetch, MissingSidecar
from pomona.compile_specs.coreai_manifest import Asset
from pomona.compile_specs.files import scratch_folder
from pomona.compile_specs.options import Compute, Platform
from pomona.errors import PomonaError
from pomona.runtime_bridge.coreai import loop
from pomona.runtime_bridge.coreai.widening import widened
from pomona.runtime_bridge.placement import Placement

logger = logging.getLogger("pomona")


def place(compute: Compute) -> Placement:
    """Where this machine runs a model that asks for `compute`."""
    is_system = SpecializationOptions.is_supported()
    return Placement(is_system, compute if is_system else Compute.CPU)


def _options(where: Placement) -> SpecializationOptions | None:
    """The system's runtime fails on bundles, and crashes on some assets, if it gets none. The other takes none."""
    if not where.is_system:
        return None
    if where.compute == Compute.CPU:
        return SpecializationOptions.cpu_only()
    kinds = coreai.runtime.ComputeUnitKind  # Only the Mac's wheel has it.
    preferred = kinds.gpu() if where.compute == Compute.GPU else kinds.neural_engine()
    return SpecializationOptions.from_preferred_compute_unit_kind(preferred)


class LoadedAsset:
    """A model that stays loaded, and on disk, for as long as an engine refers to it. It holds no state."""

    def __init__(self, asset: Asset, path: Path, entry: coreai_cache.Entry | None, where: Placement) -> None:
        self.asset, self._entry = asset, entry
        with ExitStack() as scratch:
            if where.compute == Compute.CPU and not asset.architecture:
                path = widened(path, scratch.enter_context(scratch_folder()) / asset.name)
            self.model = loop.run(_load(asset, path, _options(where)))
            if where.is_system:  # It may read the asset again. The other runtime has compiled a copy by now.
                weakref.finalize(self, scratch.pop_all().close)


async def _load(asset: Asset, path: Path, options: SpecializationOptions | None) -> Any:
    if asset.architecture or options:
        return await AIModel.load(path, options)
    # Leaving the block only removes a temporary folder that the loaded model no longer needs. If kept, that copy of
    # the weights would stay on disk whenever the process is killed.
    async with AIModelAsset.load(path).executable() as model:
        return model


_loaded: weakref.WeakValueDictionary[tuple[str, Placement], LoadedAsset] = weakref.WeakValueDictionary()
_own_architecture: set[str] = set()  # Python cannot ask for it. It is the one that has loaded before.


def still_loaded(assets: list[Asset], kind: str | None, where: Placement) -> LoadedAsset | None:
    return next((_loaded.get((asset.name, where)) for asset in assets if asset.kind == kind), None)


def load_best(assets: list[Asset], fetch: Fetch, sidecar_dir: Path | None, where: Placement) -> LoadedAsset:
    """The bundle that loads on this machine, or else the portable asset."""
    problems: dict[str, str] = {}
    missing: list[MissingSidecar] = []
    for asset in sorted(assets, key=lambda each: (not each.architecture, each.kind not in _own_architecture)):
        if asset.platform not in (None, Platform.MACOS):
            problems[asset.kind] = f"it is for {asset.platform}"
            continue
        try:
            loaded = _open(asset, fetch, sidecar_dir, where)
        except MissingSidecar as error:
            problems[asset.kind] = str(error)
            missing.append(error)
        except (RuntimeError, ValueError, OSError) as error:
            problems[asset.kind] = " ".join(str(error).split())[:200]
        else:
            if missing and not asset.architecture:
                logger.warning("Using the portable Core AI asset. %s", missing[0])
            elif not asset.architecture and (tried := [x.kind for x in assets if x.platform == Platform.MACOS]):
                advice = "Compile it for this chip." if where.is_system else "Bundles need macOS 27."
                logger.warning(
                    "Using the portable Core AI asset: no bundle loads here (%s). %s", ", ".join(tried), advice
                )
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


def _open(asset: Asset, fetch: Fetch, sidecar_dir: Path | None, where: Placement) -> LoadedAsset:
    """The .pte's own copy is checked even when the same asset is already loaded, so that damage always shows."""
    entry = None
    if asset.in_sidecar:
        path = coreai_assets.find_sidecar(asset, sidecar_dir)
    else:
        write = partial(coreai_assets.write_files, coreai_assets.inline_files(asset, fetch))
    if loaded := _loaded.get((asset.name, where)):
        return loaded
    if not asset.in_sidecar:
        entry = coreai_cache.obtain(asset.name, lambda found: not coreai_assets.difference(asset, found), write)
        path = entry.path
    loaded = _loaded[asset.name, where] = LoadedAsset(asset, path, entry, where)
    return loaded
