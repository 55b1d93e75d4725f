"""`pomona export`, as the command and as a function."""

import os
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from pomona.errors import PomonaError
from pomona.frontends.progress import Progress, silent
from pomona.tools import export as files
from pomona.tools.flags import partitioners
from pomona.tools.flags.options import ExportOptions
from pomona.tools.models.guards import cleanup_on_termination, model_sources, require_writable


class MismatchError(PomonaError):
    """The lowered model differs from eager, so no file was written."""

    def __init__(self, report: files.Export) -> None:
        super().__init__(str(report))
        self.report = report


def export(
    model: str | os.PathLike[str] | ExportedProgram,
    path: str | os.PathLike[str],
    backend: str | None = None,
    *,
    progress: Progress = silent,
    **options: Any,
) -> files.Export:
    """Lower a model to the .pte `path`, check it against eager, and return the report that the command prints.

    `model` is a Hugging Face id or folder, a .pt2, an HLO file or an `ExportedProgram`. The options are the flags of
    `pomona export`, as in `quantize="int4"` or `check=False`. A mismatch raises an error that has the `report`.
    """
    if not isinstance(model, str | os.PathLike | ExportedProgram) or not isinstance(path, str | os.PathLike):
        raise PomonaError(
            "export takes a model's id or path, or the result of torch.export.export, and the path to write, "
            f"not {type(model).__name__} and {type(path).__name__}."
        )
    source = model if isinstance(model, ExportedProgram) else os.fspath(model)
    with cleanup_on_termination():
        report = export_with(source, Path(path), ExportOptions.of({**options, "backend": backend}), progress)
    if not report.ok:
        raise MismatchError(report)
    return report


def export_with(model: str | ExportedProgram, path: Path, options: ExportOptions, progress: Progress) -> files.Export:
    require_writable(path, *(model_sources(model, options) if isinstance(model, str) else options.files))
    imported = partitioners.load_model(model, options, options.target, progress, options.shards or 1)
    return files.export(
        imported,
        partitioners.make_partitioner(options, imported.program, options.aot_config),
        path,
        check=options.check,
        tolerance=options.tolerance,
        speculate=options.speculate,
        tokens_per_call=options.tokens_per_call,
        progress=progress,
    )
