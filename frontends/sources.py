"""Open whatever the user names as a model: a .pt2, an HLO or StableHLO file, or a Hugging Face id or folder."""

import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.pt2_archive._package import load_pt2
from torch.utils._pytree import tree_leaves, tree_map_only

from pomona.errors import PomonaError
from pomona.frontends import hlo
from pomona.frontends.failures import reported_as, require_file
from pomona.frontends.hub import Imported, import_pretrained
from pomona.frontends.quantization import affine
from pomona.frontends.quantization.calibration import quantized
from pomona.frontends.quantization.loss import Loss
from pomona.frontends.quantization.recipe import Calibration, Recipe
from pomona.frontends.quantization.selection import select
from pomona.frontends.quantization.tables import Tables

_FILE_SUFFIXES = (".pt2", ".pte", ".pt", ".pth", ".onnx", ".safetensors", *hlo.SUFFIXES)


@dataclass(frozen=True)
class Request:
    """How to read a model. None leaves an option at its default."""

    dtype: torch.dtype | None = None
    max_context: int | None = None
    max_batch: int | None = None
    quantize: str | None = None
    group_size: int = 32
    compress: Callable[[torch.nn.Module], Any] | None = None
    rank: int | None = None
    task: str | None = None
    bits: Mapping[str, int | str] | None = None
    calibration: Calibration = True
    image_size: tuple[int, int] | None = None
    max_seconds: float | None = None
    shards: int | None = None
    tables: Tables | None = None


def is_pretrained(name: str) -> bool:
    """Whether it names a Hugging Face model, and not a file."""
    path, has_slashes = Path(name), name.startswith(("/", ".", "~")) or name.count("/") > 1
    return path.is_dir() or not (path.exists() or path.suffix.lower() in _FILE_SUFFIXES or has_slashes)


def open_model(name: str, request: Request, progress: Callable[[str], object] = len) -> Imported:
    path, suffix = Path(name), Path(name).suffix.lower()
    if not name.strip():
        raise PomonaError("The model's name is empty.")
    if request.rank is not None and suffix not in hlo.SUFFIXES:
        raise PomonaError(f"--rank is for an HLO or StableHLO file, and {name} is none.")
    if is_pretrained(name):
        given = {key: value for key, value in vars(request).items() if value is not None}
        return import_pretrained(name, **given, progress=progress)
    require_file(path)
    if request.shards:
        raise PomonaError(f"--shards is for Hugging Face language models. {name} is already traced.")
    limits = request.max_context, request.max_batch, request.image_size, request.max_seconds
    if any(limits) or request.compress or request.task:
        raise PomonaError(
            "--task, --max-context, --max-batch, --image-size, --max-seconds and --palettize are for Hugging Face "
            f"models. {name} is already traced."
        )
    if suffix not in (".pt2", *hlo.SUFFIXES):
        raise PomonaError(
            f"{name} is not a model to lower. Give a .pt2 from torch.export.save, a Hugging Face id or folder, or an "
            f"HLO or StableHLO file ({', '.join(hlo.SUFFIXES)})."
        )
    recipe = Recipe.of(request.quantize, request.group_size, request.bits, request.calibration)
    if not isinstance(request.calibration, bool):
        raise PomonaError(f"--calibration is for Hugging Face models. {name} has no tokenizer to read a text with.")
    program = _read_pt2(path) if suffix == ".pt2" else hlo.import_hlo(path, rank=request.rank)
    if request.dtype:
        _require_dtype(name, program, request.dtype)
    if not recipe:
        return Imported(program)
    selection, before = select(program, recipe), _example_outputs(program)
    affine.replace_weights(program, quantized(selection.weights))
    loss = Loss.between([(before, _example_outputs(program), None)]) if before else None
    return Imported(program, loss=loss, quantized=selection.summary(None))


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
