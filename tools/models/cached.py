"""Open a .pte, or a model by its id or folder, which is then exported once into pomona's cache."""

import hashlib
import importlib.metadata
import os
import weakref
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path

import pomona
from pomona.errors import PomonaError
from pomona.frontends.failures import require_extra, require_file
from pomona.frontends.locations import Source, is_pretrained
from pomona.frontends.progress import Progress, silent
from pomona.runtime_bridge import cache
from pomona.runtime_bridge.model import Model
from pomona.tools.calling import open_file
from pomona.tools.flags.options import Backend, ExportOptions, LoweringOptions
from pomona.tools.reports import Report

_FILE = "model.pte"
_LIBRARIES = ("torch", "executorch", "transformers", "coreai-torch", "mlx")  # They shape the file too.


def open_model(
    name: str,
    options: LoweringOptions,
    sidecar_dir: Path | None = None,
    progress: Progress = silent,
    exported: Callable[[Report], object] | None = None,
) -> Model:
    """A model is exported for MLX by default, and again when its files, the options or pomona change.

    `exported` then gets the export's report.
    """
    if not is_pretrained(name):
        if given := options.flags_given(*(each.name for each in fields(options))):
            raise PomonaError(f"{name} is already lowered, so {given[0]} does not apply.")
        return open_file(Path(name), sidecar_dir)
    if sidecar_dir:
        raise PomonaError(f"--sidecar-dir is for a .pte, and {name} is a model to export.")
    require_extra("hub", "transformers", f"Loading {name} as a Hugging Face model")
    if not options.compute:
        options = replace(options, backend=options.backend or Backend.MLX)
    settings = ExportOptions(**{**vars(options), "backend": options.target})

    def export(folder: Path) -> None:
        progress(f"Loading {name}")
        from pomona.tools.models.exporting import MismatchError, export_with

        if not (report := export_with(name, folder / _FILE, settings, progress)).ok:
            raise MismatchError(report)
        if exported:
            exported(replace(report, file=cache.root() / key / _FILE))

    key, opened = _key(name, settings), list[Model]()

    def loads(folder: Path) -> bool:
        """A file that was damaged in the cache is made again."""
        try:
            opened.append(open_file(folder / _FILE, None))
        except PomonaError:
            return False
        return True

    entry = cache.obtain(key, export, loads)
    model = opened[-1] if opened else open_file(entry.path / _FILE, None)
    weakref.finalize(model, lambda held: None, entry)  # Weights are read on demand, so the entry has to stay.
    return model


def _key(name: str, options: ExportOptions) -> str:
    digest = hashlib.sha256()
    versions = [pomona.__version__, *map(importlib.metadata.version, _LIBRARIES)]
    # Paths count by what they hold, and not by how they are spelled.
    plain = replace(options, adapter=None, plugin=None, calibration=None)
    sources = [Source.of(name, options.adapter), *([Source(options.drafter)] if options.drafter else [])]
    digest.update(repr(([each.fingerprint() for each in sources], plain, versions)).encode())
    for path in options.files:
        require_file(path)
    for path in (*options.files, *_own_sources()):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return f"{digest.hexdigest()[:32]}.export"


def _own_sources() -> list[Path]:
    """An installation from a checkout changes without its version."""
    folders = os.walk(Path(pomona.__file__).parent, followlinks=True)
    return sorted(Path(folder, name) for folder, _, names in folders for name in names if name.endswith(".py"))
