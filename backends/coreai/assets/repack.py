"""Add compiled bundles to a saved .pte, without the PyTorch model."""

import itertools
from dataclasses import replace
from pathlib import Path

from executorch.exir.schema import BackendDelegateInlineData

from pomona.backends.coreai.assets import aot, storage
from pomona.backends.private.of_executorch import NamedDataStore, PTEFile, serialize_pte_binary
from pomona.backends.private.spool import Data
from pomona.compile_specs import checksums, coreai_assets
from pomona.compile_specs.coreai_manifest import Asset, Manifest
from pomona.compile_specs.coreai_pte import PathLike, SavedProgram
from pomona.compile_specs.files import names_of, replacing, scratch_folder
from pomona.compile_specs.options import OPTIONS_KEY, AOTCompileConfig, CoreAIOptions
from pomona.errors import PomonaError


def compile_pte(
    path: PathLike, config: AOTCompileConfig, output: PathLike | None = None, sidecar_dir: PathLike | None = None
) -> list[Asset]:
    """Compile the portable assets of a .pte, and write it to `output`, or else in place. Return its assets.

    A new bundle replaces an old one of the same platform and architecture. Bundles of a sidecar become sidecars,
    in `sidecar_dir`, where the old ones are looked up too, or else beside the output.
    """
    if not isinstance(config, AOTCompileConfig):
        raise PomonaError(f"compile_pte takes a pomona.AOTCompileConfig, not {config!r}.")
    aot.find_xcrun()
    saved, target = SavedProgram(path, sidecar_dir), Path(path if output is None else output)
    if not saved.assets:
        raise PomonaError(f"{saved.path} has no Core AI asset to compile.")
    homes = [name.parent for name in names_of(target)] if sidecar_dir is None else [Path(sidecar_dir)]
    named = saved.file.named_data
    blobs: dict[str, Data] = {key: saved.fetch(key) or b"" for key in (named.pte_data if named else ())}
    compiled: dict[str, list[Asset]] = {}
    with replacing(target) as file:
        for each in saved.delegates:
            if each.manifest.assets:
                key = " ".join(asset.name for asset in each.manifest.assets)
                compiled[key] = compiled.get(key) or _compiled(saved, each.manifest, config, homes[0], blobs)
                payload = replace(each.manifest, assets=compiled[key]).to_bytes()
                saved.file.program.backend_delegate_data[each.record.processed.index] = BackendDelegateInlineData(
                    payload
                )
            for spec in each.record.compile_specs:
                if spec.key == OPTIONS_KEY:
                    options = CoreAIOptions.from_bytes(spec.value)
                    spec.value = replace(options, asset=replace(options.asset, aot=config)).to_bytes()
        assets = [asset for group in compiled.values() for asset in group]
        for home, asset in itertools.product(homes[1:], assets):
            if asset.in_sidecar:
                coreai_assets.publish_copy(asset, homes[0] / asset.name, home)
        unused = _keys(saved.assets) - _keys(assets)
        store = NamedDataStore()
        for key, data in blobs.items():
            if key not in unused and key.rpartition(".")[0] not in unused:
                store.add_named_data(key, data)
        contents = PTEFile(saved.file.program, saved.file.mutable_data, store.get_named_data_store_output())
        serialize_pte_binary(contents, extract_delegate_segments=True).write_to_file(file)
        checksums.append_to_pte(file)
    return assets


def _keys(assets: list[Asset]) -> set[str]:
    return {blob.key for asset in assets if not asset.in_sidecar for blob in asset.files.values()}


def _compiled(
    saved: SavedProgram, manifest: Manifest, config: AOTCompileConfig, folder: Path, blobs: dict[str, Data]
) -> list[Asset]:
    portable = next((asset for asset in manifest.assets if not asset.architecture), None)
    if portable is None:
        raise PomonaError(f"{saved.path} was made with keep_portable=False, so it has no asset left to compile.")
    with scratch_folder() as scratch:
        source = saved.extract(portable, scratch).rename(scratch / "model.aimodel")
        users = [each.manifest for each in saved.delegates if portable in each.manifest.assets]
        with aot.bundles(source, portable, config, users) as bundles:
            new = storage.store(bundles, folder if portable.in_sidecar else None, blobs)
    replaced = {(asset.platform, asset.architecture) for asset in new}
    kept = [asset for asset in manifest.assets if (asset.platform, asset.architecture) not in replaced]
    kept = [asset for asset in kept if asset.architecture or config.keep_portable]
    for asset in kept:
        if asset.in_sidecar and folder.absolute() != saved.sidecar_dir:
            coreai_assets.publish_copy(asset, coreai_assets.find_sidecar(asset, saved.sidecar_dir), folder)
    return new + kept
