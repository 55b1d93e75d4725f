"""Open whatever the user names as a model: a .pt2, an HLO or StableHLO file, or a Hugging Face id or folder."""

import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.pt2_archive._package import load_pt2
from torch.utils._pytree import tree_leaves, tree_map_only

from pomona.errors import PomonaError
from pomona.frontends import hlo
from pomona.frontends.failures import refuse_gguf, reported_as, require_file
from pomona.frontends.hub import Imported, import_with
from pomona.frontends.locations import is_pretrained
from pomona.frontends.options import AUTO, NONE, ImportOptions
from pomona.frontends.progress import Progress, silent
from pomona.frontends.quantization import affine
from pomona.frontends.quantization.calibration import quantized
from pomona.frontends.quantization.loss import Loss
from pomona.frontends.quantization.recipe import Recipe
from pomona.frontends.quantization.selection import select
from pomona.frontends.quantization.tables import Tables


def open_model(
    model: str | ExportedProgram,
    options: ImportOptions,
    progress: Progress = silent,
    *,
    compress: Callable[[torch.nn.Module], Any] | None = None,
    tables: Tables | None = None,
    shards: int = 1,
    rank: int | None = None,
    ring_buffers: bool = True,
) -> Imported:
    """A program that is passed in is quantized in place."""
    name = model if isinstance(model, str) else "The program"
    if not name.strip():
        raise PomonaError("The model's name is empty.")
    if rank is not None and Path(name).suffix.lower() not in hlo.SUFFIXES:
        raise PomonaError(f"--rank is for an HLO or StableHLO file, and {name} is none.")
    if isinstance(model, str) and is_pretrained(model):
        return import_with(
            model, options, progress, compress=compress, tables=tables, shards=shards, ring_buffers=ring_buffers
        )
    unused = options.flags_given(
        "task", "max_context", "max_batch", "image_size", "max_seconds", "calibration", "adapter"
    )
    unused += [flag for flag, is_given in (("--palettize", compress), ("--shards", shards > 1)) if is_given]
    unused += ["--draft-head"] if options.draft_head not in (AUTO, NONE) else []
    progress(f"Loading {name}")
    program = _read(Path(model), rank) if isinstance(model, str) else model
    if unused:
        raise PomonaError(f"{unused[0]} is for Hugging Face models. {name} is already traced.")
    if options.dtype:
        _require_dtype(name, program, getattr(torch, options.dtype))
    if not (recipe := Recipe.of(options)):
        return Imported(program)
    selection, before = select(program, recipe), _example_outputs(program)
    affine.replace_weights(program, quantized(selection.weights, progress=progress))
    loss = Loss.between([(before, _example_outputs(program), None)]) if before else None
    return Imported(program, loss=loss, quantized=selection.summary(None))


def _read(path: Path, rank: int | None) -> ExportedProgram:
    require_file(path)
    if path.suffix.lower() == ".pt2":
        return _read_pt2(path)
    if path.suffix.lower() in hlo.SUFFIXES:
        return hlo.import_hlo(path, rank=rank)
    refuse_gguf(str(path), [path.name])
    raise PomonaError(
        f"{path} is not a model to lower. Give a .pt2 from torch.export.save, a Hugging Face id or folder, or an "
        f"HLO or StableHLO file ({', '.join(hlo.SUFFIXES)})."
    )


def _read_pt2(path: Path) -> ExportedProgram:
    if not zipfile.is_zipfile(path):
        raise PomonaError(f"{path} is truncated, or is not a .pt2 from torch.export.save.")
    # torch.export.load only logs why it failed, and wants the suffix in lower case.
    with reported_as(f"{path} cannot be loaded as a .pt2 from torch.export.save"), path.open("rb") as file:
        programs = load_pt2(file).exported_programs
    if len(programs) != 1:
        raise PomonaError(f"{path} holds {len(programs)} exported programs, where one is needed.")
    return next(iter(programs.values()))


def _require_dtype(name: str, program: ExportedProgram, dtype: torch.dtype) -> None:
    fakes = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    if not any(isinstance(fake, torch.Tensor) and fake.dtype == dtype for fake in fakes):
        wanted = str(dtype).removeprefix("torch.")
        raise PomonaError(f"{name} is already traced, and not in {wanted}. Convert the model before you export it.")


def _example_outputs(program: ExportedProgram) -> list[torch.Tensor]:
    """The float outputs for the example. The program's state and its example stay as they are."""
    if not program.example_inputs:
        return []
    module = program.module()
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    with torch.no_grad():
        result = torch.func.functional_call(
            module, buffers, *tree_map_only(torch.Tensor, torch.clone, program.example_inputs)
        )
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]
