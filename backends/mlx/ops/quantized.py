"""Quantized weights, kept packed for MLX's quantized matmul and embedding."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torchao.quantization.quant_primitives  # noqa: F401  Defines torch.ops.torchao.

from pomona.backends.mlx.ir.graph import Graph, floor_div
from pomona.backends.mlx.ir.values import Number, Value
from pomona.backends.mlx.table import lowering
from pomona.compile_specs.packed import DEQUANTIZE, MXFP4_GROUP, pack

_GROUPS = (128, 64, 32)  # What MLX's kernels take. A larger block is several groups with one scale.
_WIDTHS = (2, 3, 4, 5, 6, 8)
_MOST_RECOVERED = 6  # Bits. With more, a bias may have been rounded by half a step.
_PACKED_AT_ONCE = 2**20  # Codes.


@lowering(torch.ops.torchao.dequantize_affine.default)
def dequantize_affine(
    g: Graph,
    x: Value,
    block_size: Sequence[int],
    scale: Value,
    zero_point: Value | None,
    input_dtype: torch.dtype,
    quant_min: Number | None = None,
    quant_max: Number | None = None,
    output_dtype: torch.dtype = torch.float32,
) -> Value:
    operands = x, block_size, scale, zero_point, output_dtype
    if packed := g.once(("packed", *operands), lambda: _packed(g, *operands)):
        return g.emit("dequantize", *packed, dtype=output_dtype, shape=x.shape)
    counts = [floor_div(size, block) for size, block in zip(x.shape, block_size, strict=True)]
    per_block = [n for count in counts for n in (count, 1)]
    values = g.reshape(g.cast(x, output_dtype), [n for pair in zip(counts, block_size, strict=True) for n in pair])
    if zero_point is not None:
        values = values - g.reshape(zero_point, per_block)
    values = g.cast(values, torch.promote_types(output_dtype, scale.dtype)) * g.reshape(scale, per_block)
    return g.reshape(values, x.shape)


@lowering(DEQUANTIZE)
def dequantize(g: Graph, data: Value, scales: Value, offsets: Value | None, bits: int, dtype: torch.dtype) -> Value:
    """A checkpoint's bits are in MLX's order already. Without biases, the kernels read them as MXFP4."""
    shape = (*data.shape[:-1], data.shape[-1] * 8 // bits)
    words = _folded(g, lambda x: x.contiguous().view(torch.uint32), data)
    if words is None:
        words = g.emit("view", data, torch.uint32, dtype=torch.uint32, shape=(*shape[:-1], data.shape[-1] // 4))
    if offsets is None:
        return g.emit("dequantize", words, scales, None, MXFP4_GROUP, bits, dtype=torch.bfloat16, shape=shape).to(dtype)
    if not offsets.dtype.is_floating_point:
        biases = _folded(g, lambda zero, scale: (zero * -scale.float()).to(dtype), offsets, scales)
        offsets = (offsets.to(torch.float32) * scales.to(torch.float32) * -1).to(dtype) if biases is None else biases
    block = shape[-1] // scales.shape[-1]
    group = next(size for size in _GROUPS if block % size == 0)

    def per_group(x: Value) -> Value:
        if block == group:
            return x
        places = torch.arange(shape[-1] // group, dtype=torch.int32) // (block // group)
        repeated = _folded(g, lambda each: each[..., places], x)
        return g.take(x, g.constant(places), x.ndim - 1) if repeated is None else repeated

    return g.emit("dequantize", words, per_group(scales), per_group(offsets), group, bits, dtype=dtype, shape=shape)


def _folded(g: Graph, function: Callable[..., torch.Tensor], *values: Value) -> Value | None:
    """Computed now, unless ExecuTorch holds the weights."""
    constants = [value.constant for value in values]
    return None if any(each is None for each in constants) else g.constant(function(*constants))


def _packed(
    g: Graph, x: Value, block_size: Sequence[int], scale: Value, zero_point: Value | None, dtype: torch.dtype
) -> tuple[Value, Value, Value, int, int] | None:
    """(words, scales, biases, group, bits) for constant matrices in blocks along their rows, as MLX stores them."""
    zero = torch.zeros(()) if zero_point is None else zero_point.constant
    if x.constant is None or scale.constant is None or zero is None or x.ndim < 2 or x.dtype.itemsize != 1:
        return None
    group = next((size for size in _GROUPS if block_size[-1] % size == 0), None)
    if group is None or set(block_size[:-1]) != {1} or x.dtype.is_floating_point or not x.constant.numel():
        return None
    lowest, highest = (int(end) for end in x.constant.aminmax())
    bits = next(n for n in _WIDTHS if highest - lowest < 2**n)
    lowest = max(min(lowest, -(2 ** (bits - 1))), highest - 2**bits + 1) if lowest < 0 else lowest

    def per_group(values: torch.Tensor) -> Value:
        return g.constant(values.to(dtype).view(*x.shape[:-1], -1).repeat_interleave(block_size[-1] // group, -1))

    scales = scale.constant.flatten().float()
    return (
        g.constant(_words(x.constant, lowest, bits)),
        per_group(scales),
        per_group((lowest - zero.flatten().float()) * scales),
        group,
        bits,
    )


def _words(codes: torch.Tensor, lowest: int, bits: int) -> torch.Tensor:
    """Each row as one stream of bits, with the first code in the lowest."""
    rows = codes.reshape(-1, codes.shape[-1])
    data, height = (
        torch.empty(len(rows), rows.shape[1] * bits // 8, dtype=torch.uint8),
        max(_PACKED_AT_ONCE // rows.shape[1], 1),
    )
    for part, into in zip(rows.split(height), data.split(height), strict=True):
        into.copy_(pack(part.view(torch.uint8) - lowest % 256, bits))
    return data.view(*codes.shape[:-1], -1).view(torch.uint32)


def packed_parts(weight: Value) -> Sequence[Any] | None:
    """(words, scales, biases, group, bits), if the weight is packed. MXFP4's values are the same in any dtype."""
    if (cast := weight.made_by("astype")) and (packed := cast[0].made_by("dequantize")) and packed[2] is None:
        return packed
    return weight.made_by("dequantize")


def quantized_matmul(g: Graph, x: Value, weight: Value) -> Value | None:
    """x @ weight.T, if the weight is packed."""
    if (packed := packed_parts(weight)) is None:
        return None
    return g.emit("quantized_matmul", x, *packed, dtype=x.dtype, shape=(*x.shape[:-1], weight.shape[0]))


def quantized_rows(g: Graph, weight: Value, indices: Value) -> Value | None:
    """weight[indices], if the weight is packed. Only those rows are unpacked."""
    if (packed := packed_parts(weight)) is None:
        return None
    words, scales, biases = (None if part is None else g.take(part, g.with_rank(indices, 1), 0) for part in packed[:3])
    assert words is not None and scales is not None
    if biases is not None and _has_rounded_biases(packed[1], packed[2], packed[4]):
        scales, biases = scales.to(torch.float32), biases.to(torch.float32)
        biases = (biases / scales).round() * scales
    shape = (*words.shape[:-1], weight.shape[-1])
    dtype = torch.bfloat16 if biases is None else scales.dtype
    rows = g.emit("dequantize", words, scales, biases, *packed[3:], dtype=dtype, shape=shape)
    return g.reshape(rows.to(weight.dtype), (*indices.shape, *weight.shape[1:]))


def _has_rounded_biases(scales: Value, biases: Value, bits: int) -> bool:
    """Whether each is a whole number of steps, rounded to a bfloat16. Rows would then be three times as far off."""
    if scales.dtype != torch.bfloat16 or bits > _MOST_RECOVERED or scales.constant is None or biases.constant is None:
        return False
    steps = (biases.constant.float() / scales.constant).round()
    return torch.equal((steps * scales.constant).bfloat16(), biases.constant) and bool(steps.abs().max() <= 2**bits)
