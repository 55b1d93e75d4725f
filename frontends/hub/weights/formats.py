"""A reader for each format of quantized checkpoints. It takes a weight's stored parts, and puts back one tensor.

A reader removes each part that it has used. What it does not know stays, and the loader then refuses it.
"""

import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor

from pomona.compile_specs.packed import MXFP4_GROUP, PackedMatrix, pack, unpack
from pomona.errors import PomonaError
from pomona.frontends.hub.weights.files import Stored
from pomona.frontends.locations import read_json
from pomona.frontends.quantization.packed_tensor import PackedTensor

Tensors: TypeAlias = dict[str, Tensor]
Settings: TypeAlias = Mapping[str, Any]

_WIDTHS = (2, 3, 4, 5, 6, 8)
_LEAST_GROUP = 32  # That both backends keep packed.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # Where in its 32 bits AWQ puts each of eight neighbouring codes.
_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
# Activations and the KV cache stay in floats, so their scales are not needed.
_FOR_ACTIVATIONS = re.compile(r".*[._]((input|output|activation|k|v|kv|q|prob)_(scale(_ub)?|zero_point))")
_GPT2_TRANSPOSED = re.compile(r".*\.(c_attn|c_proj|c_fc)\.weight")


@dataclass
class Decoded:
    description: str | None = None
    dtype: torch.dtype | None = None  # In which the weights are exact.
    left_out: list[str] = field(default_factory=list)


def decode(name: str, stored: Stored, config: Settings, dtype: torch.dtype | None) -> Decoded:
    """Change `stored` in place. `config` is the whole of config.json. With no `dtype`, nothing is rounded."""
    tensors, (method, settings) = stored.tensors, _method(name, config)
    if method is None:
        return Decoded()
    if method not in _READERS:
        raise PomonaError(
            f"{name} is quantized with {method}, which pomona does not read. It reads {', '.join(_READERS)}. "
            "Export the original checkpoint, with --quantize for small weights."
        )
    left_out = list(filter(_FOR_ACTIVATIONS.fullmatch, tensors))
    for key in left_out:
        del tensors[key]
    try:
        _READERS[method](tensors, settings)
    except KeyError as error:
        raise PomonaError(f"{name} is quantized with {method}, but lacks {error.args[0]}.") from error
    except _Unsupported as error:
        raise PomonaError(f"{name} is quantized with {method} and {error}, which pomona does not read.") from error
    widened = _widen_floats(tensors, settings, dtype)
    packed = {key: each for key, each in tensors.items() if isinstance(each, PackedTensor)}
    if config.get("model_type") == "gpt2":  # Its layers hold [inputs, outputs].
        tensors |= {key: each.T for key, each in packed.items() if _GPT2_TRANSPOSED.fullmatch(key)}
    counts = Counter[str]()
    for each in packed.values():
        kind = (
            "MXFP4" if each.matrix.offsets is None else f"{each.matrix.bits} bits in groups of {each.matrix.group_size}"
        )
        counts[kind] += each.numel()
    parts = [f"{count:,} parameters in {kind}" for kind, count in counts.most_common()]
    parts += [f"{sum(each.numel() for each in widened):,} parameters widened from FP8"] if widened else []
    exact = {each.dtype for each in (*widened, *(x for x in packed.values() if x.matrix.offsets is not None))}
    description = f"{method}: {', '.join(parts) or 'no quantized weight'}"
    return Decoded(description, functools.reduce(torch.promote_types, exact) if exact else None, left_out)


class _Unsupported(Exception):
    """A variant of a format, in words that follow "quantized with gptq and"."""


def _method(name: str, config: Settings) -> tuple[str | None, Settings]:
    if isinstance(config.get("quantization"), dict) and "bits" in config["quantization"]:
        return "mlx-lm", config["quantization"]
    if settings := config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config"):
        return str(settings.get("quant_method", "a method that it does not name")).lower(), settings
    if settings := read_json(name, "hf_quant_config.json"):
        return "modelopt", settings.get("quantization", settings)
    return None, {}


def _layers(tensors: Tensors, suffix: str) -> Iterator[tuple[str, Tensor]]:
    """Take out each tensor whose name has this end, and give it with the rest of its name."""
    for key in [key for key in tensors if key.endswith(suffix)]:
        yield key.removesuffix(suffix), tensors.pop(key)


def _as_bytes(words: Tensor) -> Tensor:
    return words.contiguous().view(-1).view(torch.uint8).view(*words.shape[:-1], -1)


def _affine(data: Tensor, scales: Tensor, offsets: Tensor, bits: int, order: Tensor | None = None) -> Tensor:
    matrix = PackedMatrix(data, scales.contiguous(), offsets.contiguous(), bits)
    if bits not in _WIDTHS:
        raise _Unsupported(f"{bits} bits")
    if scales.shape != offsets.shape or scales.shape[:-1] != data.shape[:-1] or matrix.shape[-1] % scales.shape[-1]:
        raise _Unsupported(f"scales of {list(scales.shape)} for a weight of {list(matrix.shape)}")
    if matrix.group_size % _LEAST_GROUP:
        raise _Unsupported(f"groups of {matrix.group_size}, where a multiple of {_LEAST_GROUP} is needed")
    return PackedTensor(matrix, scales.dtype, order=order)


def _mxfp4(data: Tensor, scales: Tensor) -> Tensor:
    matrix = PackedMatrix(data, scales.view(torch.uint8), None, 4)
    if matrix.shape != (*scales.shape[:-1], scales.shape[-1] * MXFP4_GROUP):
        raise _Unsupported(f"MXFP4 scales of {list(scales.shape)} for a weight of {list(matrix.shape)}")
    return PackedTensor(matrix, torch.bfloat16)


def _in_groups(data: Tensor, scales: Tensor, zeros: Tensor, bits: int, groups: Tensor | None) -> Tensor:
    """`groups` has each column's group. With activation order they are scattered, so the columns are sorted."""
    if groups is None or bool((groups < 0).all()):
        return _affine(data, scales, zeros, bits)
    ordered, order = groups.long().sort(stable=True)
    if not torch.equal(ordered, torch.arange(len(groups)) // max(len(groups) // scales.shape[-1], 1)):
        raise _Unsupported("groups of unequal sizes")
    if torch.equal(order, torch.arange(len(order))):
        return _affine(data, scales, zeros, bits)
    return _affine(pack(unpack(data, bits)[:, order], bits), scales, zeros, bits, order)


def _read_mlx(tensors: Tensors, settings: Settings) -> None:
    for layer, scales in _layers(tensors, ".scales"):
        own = settings[layer] if isinstance(settings.get(layer), dict) else settings
        data, mode = _as_bytes(tensors[f"{layer}.weight"]), own.get("mode", "affine")
        if mode == "mxfp4":
            tensors[f"{layer}.weight"] = _mxfp4(data, scales)
        elif mode == "affine":
            if data.shape[-1] * 8 != scales.shape[-1] * own["group_size"] * own["bits"]:
                raise _Unsupported(f"a {layer} that is not in the {own['bits']} bits that config.json states")
            tensors[f"{layer}.weight"] = _affine(data, scales, tensors.pop(f"{layer}.biases"), own["bits"])
        else:
            raise _Unsupported(f"the mode {mode}")


def _read_gptq(tensors: Tensors, settings: Settings) -> None:
    """Codes are packed along the inputs, and zero points along the outputs. Each layer has its own width."""
    layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    if layout not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
        raise _Unsupported(f"the layout {'marlin' if settings.get('is_marlin_format') else layout}")
    for layer, words in _layers(tensors, ".qweight"):
        scales, packed_zeros = tensors.pop(f"{layer}.scales"), _as_bytes(tensors.pop(f"{layer}.qzeros"))
        bits = packed_zeros.shape[1] * 8 // scales.shape[1]
        zeros = unpack(packed_zeros, bits)
        if layout == "gptq":  # It stores each zero point less one.
            zeros = zeros + 1 & 2**bits - 1
        data, groups = _as_bytes(words.T), tensors.pop(f"{layer}.g_idx", None)
        tensors[f"{layer}.weight"] = _in_groups(data, scales.T, zeros.T, bits, groups)


def _read_awq(tensors: Tensors, settings: Settings) -> None:
    """Codes and zero points are both packed along the outputs."""
    layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if layout != "gemm" or settings.get("bits", 4) != 4:
        raise _Unsupported(f"the layout {layout} in {settings.get('bits', 4)} bits")

    def codes(words: Tensor) -> Tensor:
        return unpack(_as_bytes(words), 4).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T

    for layer, words in _layers(tensors, ".qweight"):
        scales, zeros = tensors.pop(f"{layer}.scales").T, codes(tensors.pop(f"{layer}.qzeros"))
        tensors[f"{layer}.weight"] = _affine(pack(codes(words), 4), scales, zeros, 4)


def _read_compressed_tensors(tensors: Tensors, settings: Settings) -> None:
    """Integers are signed. Packed ones are stored with half their range added, which their zero points get too."""
    if settings.get("transform_config") or (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise _Unsupported("transforms" if settings.get("transform_config") else "compressed sparsity")
    for layer, words in _layers(tensors, ".weight_packed"):
        scales = tensors.pop(f"{layer}.weight_scale")
        if words.dtype != torch.int32:
            if scales.dtype != torch.uint8:
                raise _Unsupported(f"the format {settings.get('format')}")
            tensors[f"{layer}.weight"] = _mxfp4(words, scales)
            continue
        rows, columns = tensors.pop(f"{layer}.weight_shape").tolist()
        bits, padding = divmod(words.shape[-1] * 32, columns)
        if padding:
            raise _Unsupported(f"padded words in {layer}")
        scales = scales.reshape(-1, 1).expand(rows, 1) if scales.ndim < 2 else scales
        zeros = torch.full(scales.shape, 2 ** (bits - 1), dtype=torch.uint8)
        if (stored := tensors.pop(f"{layer}.weight_zero_point", None)) is not None:
            if stored.dtype == torch.int32:  # Packed along the outputs.
                stored = torch.nn.functional.pad(stored.T, (0, -len(stored) % bits))
                zeros = unpack(_as_bytes(stored), bits)[:, :rows].T
            else:
                zeros += stored.view(torch.uint8)
        groups = tensors.pop(f"{layer}.weight_g_idx", None)
        tensors[f"{layer}.weight"] = _in_groups(_as_bytes(words), scales, zeros, bits, groups)
    for key in [key for key, each in tensors.items() if each.dtype == torch.int8 and key.endswith(".weight")]:
        codes, scales = tensors[key].view(torch.uint8) + 128, tensors.pop(f"{key}_scale")
        scales = scales.reshape(-1, 1).expand(len(codes), 1) if scales.ndim < 2 else scales
        zeros = torch.full(scales.shape, 128, dtype=torch.uint8)
        zeros += tensors.pop(f"{key}_zero_point", torch.zeros((), dtype=torch.int8)).view(torch.uint8)
        tensors[key] = _in_groups(codes, scales, zeros, 8, tensors.pop(f"{key}_g_idx", None))


def _read_mxfp4(tensors: Tensors, settings: Settings) -> None:
    """gpt-oss's experts, which transformers holds as [experts, inputs, outputs]."""
    for key, blocks in _layers(tensors, "_blocks"):
        tensors[key] = _mxfp4(blocks.flatten(-2), tensors.pop(f"{key}_scales")).mT


def _read_fp8(tensors: Tensors, settings: Settings) -> None:
    """`_widen_floats` does the rest, as it does for the FP8 layers of other formats."""
    if not (algorithm := str(settings.get("quant_algo") or "FP8")).startswith("FP8"):
        raise _Unsupported(f"the algorithm {algorithm}")


def _widen_floats(tensors: Tensors, settings: Settings, dtype: torch.dtype | None) -> list[Tensor]:
    """Multiply each FP8 weight by its scales: one in all, one for each row, or one for each block."""
    widened = []
    for key in [key for key, each in tensors.items() if each.dtype in _FLOAT8]:
        weight = tensors[key]
        scales = tensors.pop(f"{key}_scale_inv", None)  # Despite its name, it is a factor too.
        scales = tensors.pop(f"{key}_scale", None) if scales is None else scales
        if scales is None or not scales.is_floating_point():
            raise PomonaError(f"{key} is stored in FP8, but with no {key}_scale in floats.")
        scales = scales.float().reshape(*scales.shape, *[1] * (weight.ndim - scales.ndim))
        block = settings.get("weight_block_size") or _block_structure(settings)
        for axis in (-2, -1):
            size, count = weight.shape[axis], scales.shape[axis]
            if count not in (1, size):
                step = block[axis] if block else size // count
                if math.ceil(size / step) != count:
                    raise PomonaError(f"The scales of {key} are {list(scales.shape)}, which fits no size of block.")
                scales = scales.repeat_interleave(step, axis).narrow(axis, 0, size)
        # A power of 2 only moves the exponent, and bfloat16 has more digits than FP8.
        exact = torch.bfloat16 if bool((scales.frexp().mantissa == 0.5).all()) else torch.float32
        tensors[key] = weight.float().mul_(scales).to(dtype or exact)
        widened.append(tensors[key])
    return widened


def _block_structure(settings: Settings) -> list[int] | None:
    groups = (settings.get("config_groups") or {}).values()
    return next(filter(None, ((each.get("weights") or {}).get("block_structure") for each in groups)), None)


_READERS: dict[str, Callable[[Tensors, Settings], None]] = {
    "mlx-lm": _read_mlx,
    "gptq": _read_gptq,
    "awq": _read_awq,
    "compressed-tensors": _read_compressed_tensors,
    "mxfp4": _read_mxfp4,
    "fp8": _read_fp8,
    "fbgemm_fp8": _read_fp8,
    "modelopt": _read_fp8,
}
