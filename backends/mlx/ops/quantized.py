"""torchao's affine weights, kept packed for MLX's quantized product and embedding."""

import math
from collections.abc import Sequence

import torch
import torchao.quantization.quant_primitives  # noqa: F401  Defines torch.ops.torchao.

from pomona.backends.mlx.ir.graph import Graph, floor_div
from pomona.backends.mlx.ir.values import Number, Value
from pomona.backends.mlx.table import lowering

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
    count = 8 // math.gcd(bits, 8)  # So many codes fill a whole number of bytes.
    runs = codes.reshape(-1, count)
    data = torch.empty(len(runs), count * bits // 8, dtype=torch.uint8)
    for part, into in zip(runs.split(_PACKED_AT_ONCE // count), data.split(_PACKED_AT_ONCE // count), strict=True):
        joined = torch.zeros(len(part), dtype=torch.int64)
        for place in range(count):
            joined.add_(part[:, place].long() - lowest, alpha=1 << place * bits)
        into.copy_(joined.view(torch.uint8).view(-1, 8)[:, : into.shape[1]])
    return data.view(*codes.shape[:-1], -1).view(torch.uint32)


def quantized_product(g: Graph, x: Value, weight: Value) -> Value | None:
    """x @ weight.T, if the weight is packed."""
    if (packed := weight.made_by("dequantize")) is None:
        return None
    return g.emit("quantized_matmul", x, *packed, dtype=x.dtype, shape=(*x.shape[:-1], weight.shape[0]))


def quantized_rows(g: Graph, weight: Value, indices: Value) -> Value | None:
    """weight[indices], if the weight is packed. Only those rows are unpacked."""
    if (packed := weight.made_by("dequantize")) is None:
        return None
    words, scales, biases = (g.take(part, g.with_rank(indices, 1), 0) for part in packed[:3])
    if _has_rounded_biases(packed[1], packed[2], packed[4]):
        scales, biases = scales.to(torch.float32), biases.to(torch.float32)
        biases = (biases / scales).round() * scales
    shape = (*words.shape[:-1], weight.shape[-1])
    rows = g.emit("dequantize", words, scales, biases, *packed[3:], dtype=scales.dtype, shape=shape)
    return g.reshape(rows.to(weight.dtype), (*indices.shape, *weight.shape[1:]))


def _has_rounded_biases(scales: Value, biases: Value, bits: int) -> bool:
    """Whether each is a whole number of steps, rounded to a bfloat16. Rows would then be three times as far off."""
    if scales.dtype != torch.bfloat16 or bits > _MOST_RECOVERED or scales.constant is None or biases.constant is None:
        return False
    steps = (biases.constant.float() / scales.constant).round()
    return torch.equal((steps * scales.constant).bfloat16(), biases.constant) and bool(steps.abs().max() <= 2**bits)
