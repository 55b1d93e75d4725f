"""The tensors in a checkpoint's files, by their stored names. They are mapped into memory, and not yet read."""

import re
from dataclasses import dataclass
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from pomona.errors import PomonaError
from pomona.frontends.failures import refuse_gguf, reported_as
from pomona.frontends.hub.checkpoint import Config
from pomona.frontends.locations import ADAPTER_CONFIG, WEIGHTS, find_file, list_files, read_json

_OF_TENSORS = re.compile(r".*\.safetensors|adapter.*\.bin")


@dataclass
class Stored:
    tensors: dict[str, Tensor]
    is_from_mlx: bool
    other_files: list[str]  # Further files of tensors, and folders of adapters.


def read_stored(name: str, config: Config) -> Stored:
    present = list_files(name)
    own = getattr(config, "transformers_weights", None)
    first = own or next((each for each in WEIGHTS if each in present), None)
    if first is None:
        refuse_gguf(name, present)
        raise PomonaError(f"{name} has no weights: none of {', '.join(WEIGHTS)}.")
    files = [first]
    if first.endswith(".index.json"):
        with reported_as(f"{first} of {name} is no index of weights"):
            files = sorted(set(read_json(name, first)["weight_map"].values()))
    files += [each for each in type(config).extra_files if each in present]
    tensors, is_from_mlx = dict[str, Tensor](), isinstance(getattr(config, "quantization", None), dict)
    for file in files:
        if (path := find_file(name, file)) is None:
            raise PomonaError(f"{name} lacks {file}, which holds some of its weights. Download it again.")
        part, metadata = read_tensors(path, f"{file} of {name}")
        tensors |= part
        is_from_mlx |= metadata.get("format") == "mlx"
    others = [each for each in present if each not in files and _OF_TENSORS.fullmatch(each)]
    others += [f"{each.parent.name}/" for each in sorted(Path(name).glob(f"*/{ADAPTER_CONFIG}"))]
    return Stored(tensors, is_from_mlx, others)


def read_tensors(path: Path, label: str) -> tuple[dict[str, Tensor], dict[str, str]]:
    """With the file's metadata."""
    with reported_as(f"{label} is truncated or damaged"):
        with path.open("rb") as file:
            start = file.read(16)
        if start.startswith(b"version https://"):
            raise PomonaError(f"{label} is only a Git LFS pointer. Run `git lfs pull` in its folder.")
        if path.suffix != ".safetensors":
            return torch.load(path, "cpu", weights_only=True, mmap=start.startswith(b"PK")), {}
        with safetensors.safe_open(path, "pt") as opened:
            return {key: opened.get_tensor(key) for key in opened.offset_keys()}, opened.metadata() or {}
