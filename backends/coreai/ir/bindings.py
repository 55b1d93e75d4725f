"""Apple's compiler bindings, and torch's dtypes in their terms. The private names are imported only here."""

import hashlib
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import coreai.authoring as authoring  # First: the dialect and this package import each other.
import ml_dtypes
import numpy as np
import torch
from coreai._compiler import ir as _ir
from coreai._compiler._mlir_libs._coreaiIR._bindings.mlir.dialects.coreai import register_should_const_folding_hook
from coreai._compiler.dialects import coreai as _ops
from coreai._compiler.ir import Attribute, Module
from coreai.authoring.asset import _COREAI_PRODUCER, _AIModelAsset

with warnings.catch_warnings():
    # It warns about any torch newer than its own tests. Ours hold each resolver that we use to eager.
    warnings.filterwarnings("ignore", "coreai-torch has only been validated")
    from coreai_torch import generate_composite_decl
    from coreai_torch._aten_to_core import _aten_to_core_resolver as ATEN_RESOLVERS
    from coreai_torch._compression import custom_layers  # Defines torch.ops.coreai.
    from coreai_torch._custom_to_core import _custom_to_core_resolver as CUSTOM_RESOLVERS
    from coreai_torch._type_mapping import TORCH_TO_COREAI_DTYPE

# Their stubs leave out much of what they have.
ir: Any = _ir
ops: Any = _ops
Raw: TypeAlias = _ir.Value  # The result of an operation, as Apple's builders take it.

# Types narrower than a byte, by their bits. PyTorch only names them, and holds their values in 8 bits.
SIGNED = {bits: getattr(torch, f"int{bits}") for bits in (2, 4)}
UNSIGNED = {bits: getattr(torch, f"uint{bits}") for bits in (1, 2, 3, 4, 6, 8)}
HALVES = (torch.float16, torch.bfloat16)
INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1


def narrowed(dtype: torch.dtype) -> torch.dtype:
    """The type that holds a tensor of `dtype` inside a Core AI graph."""
    return torch.int32 if dtype == torch.int64 else dtype


def element_type(dtype: torch.dtype) -> Any:
    return TORCH_TO_COREAI_DTYPE[narrowed(dtype)]()


def tensor_type(shape: Sequence[object], dtype: torch.dtype) -> Any:
    """A size that is not an int is dynamic."""
    dynamic = ir.ShapedType.get_dynamic_size()
    return ir.RankedTensorType.get([size if isinstance(size, int) else dynamic for size in shape], element_type(dtype))


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().to(narrowed(tensor.dtype)).contiguous()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def unsigned(numbers: int | Sequence[int]) -> Raw:
    """A constant of the type that Core AI wants for strides, paddings and permutations."""
    return ops.constant(np.array(numbers, np.uint32))


def operations(module: Module, name: str) -> list[Any]:
    """All those of one kind, at any depth."""
    found = []

    def visit(operation: Any) -> Any:
        if operation.name == name:
            found.append(operation)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


def save_asset(program: authoring.AIProgram, path: Path, minimum_os: authoring.OSVersion) -> None:
    """As `program.save_asset`, but with no date, and without reading all the weights back into memory for a hash."""
    path.mkdir(parents=True)
    asset: Any = _AIModelAsset._create(path=str(path), metadata=None)
    program._save_bytecode(asset._program_bytecode_path, minimum_os=minimum_os)
    asset.update_metadata(updates=lambda metadata: setattr(metadata, "_producer", _COREAI_PRODUCER))
    with asset._program_bytecode_path.open("rb") as file:
        asset._program_hash_path.write_bytes(hashlib.file_digest(file, "sha256").digest())
