"""Read a method's inputs from .npy, .npz and .safetensors files, and write its outputs to them."""

import io
import re
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from pomona.compile_specs.files import replacing
from pomona.compile_specs.signature import Signature, Slot, Tree
from pomona.errors import PomonaError
from pomona.frontends.failures import reported_as, require_file

SUFFIXES = (".npy", ".npz", ".safetensors")


def suffix_of(path: Path) -> str:
    if path.suffix.lower() not in SUFFIXES:
        raise PomonaError(f"{path} must end in {', '.join(SUFFIXES[:-1])} or {SUFFIXES[-1]}.")
    return path.suffix.lower()


def read_inputs(paths: Sequence[Path], signature: Signature) -> list[Any]:
    """A named array goes to the input of that name, and the others fill the rest in order."""
    arrays = [(path, name, tensor) for path in paths for name, tensor in _read(path)]
    slots = [slot for slot in signature.inputs if slot.dtype or slot.symbolic]  # Constants need not be given.
    wanted = ", ".join(f"{slot.name}: {signature.describe(slot)}" for slot in slots) or "none"
    left_out = [signature.inputs[index] for index in signature.optional_inputs if len(arrays) < len(slots)]
    if len(arrays) != len(slots) - len(left_out):
        raise PomonaError(f"The model takes {len(slots)} input(s) ({wanted}), and the files hold {len(arrays)}.")
    slots = [slot for slot in slots if slot not in left_out]
    given: dict[str, Tensor] = {}
    for path, name, tensor in arrays:
        if name is not None and (name in given or name not in [slot.name for slot in slots]):
            raise PomonaError(f"{path} holds {name!r}, which is given twice or is none of the inputs ({wanted}).")
        if name is not None:
            given[name] = tensor
    rest = [slot.name for slot in slots if slot.name not in given]
    given.update(zip(rest, (tensor for _, name, tensor in arrays if name is None), strict=True))
    given |= {slot.name: torch.zeros_like(given[slots[0].name]) for slot in left_out}

    def value(name: str, is_tensor: bool) -> Any:
        return given[name] if is_tensor or given[name].ndim else given[name].item()

    return [value(slot.name, bool(slot.dtype)) if slot.name in given else slot.value for slot in signature.inputs]


def _read(path: Path) -> list[tuple[str | None, Tensor]]:
    require_file(path)
    suffix = suffix_of(path)
    with reported_as(f"{path} cannot be read as a {suffix} file"):
        if suffix == ".safetensors":
            found: dict[str, Tensor] = safetensors.torch.load_file(path)
        elif suffix == ".npy":
            with path.open("rb") as file:
                found = {"": _tensor(np.lib.format.read_array(file, allow_pickle=False))}
        else:
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                found = {name: _tensor(archive[name]) for name in archive}
    # np.savez calls its positional arguments arr_0, arr_1 and so on.
    return [(None if re.fullmatch(r"(arr_\d+)?", name) else name, tensor) for name, tensor in found.items()]


def _tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))


def named_outputs(signature: Signature) -> list[Slot]:
    """An output in a dict or a dataclass is named by its path there, as in `logits` or `feature_maps.0`."""

    def paths(tree: Tree) -> list[tuple[object, ...]]:
        if tree is None:
            return [()]
        _, keys, children = tree
        pairs = zip(keys or range(len(children)), children, strict=True)
        return [(key, *rest) for key, child in pairs for rest in paths(child)]

    found = paths(signature.output_tree)
    if len(found) != len(signature.outputs):  # The signature of a foreign file has no tree.
        return signature.outputs
    named = [
        replace(slot, name=".".join(map(str, path))) if any(isinstance(key, str) for key in path) else slot
        for slot, path in zip(signature.outputs, found, strict=True)
    ]
    return named if len({slot.name for slot in named}) == len(named) else signature.outputs


def write_outputs(path: Path, outputs: dict[str, Tensor]) -> None:
    """NumPy has no bfloat16, so its formats get float32 for that."""
    suffix, data = suffix_of(path), io.BytesIO()
    if suffix == ".safetensors":
        data.write(safetensors.torch.save({name: tensor.contiguous() for name, tensor in outputs.items()}))
    elif suffix == ".npz":
        with zipfile.ZipFile(data, "w") as archive:  # np.savez would take an output named "file" for its own keyword.
            for name, tensor in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, to_numpy(tensor))
    elif len(outputs) == 1:
        np.save(data, to_numpy(*outputs.values()))
    else:
        raise PomonaError(f"A .npy holds one array, and there are {len(outputs)} outputs. Use .npz or .safetensors.")
    with replacing(path) as file:
        file.write(data.getbuffer())


def to_numpy(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
