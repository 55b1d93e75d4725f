"""Quantized and palettized weights, which stay packed in the asset."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torchao.quantization.quant_primitives  # noqa: F401  Defines torch.ops.torchao.
from torch import Tensor

from pomona.backends.coreai.ir.bindings import SIGNED, UNSIGNED, ops, unsigned
from pomona.backends.coreai.ir.graph import Graph
from pomona.backends.coreai.ir.values import Value
from pomona.backends.coreai.resolvers import resolve
from pomona.backends.coreai.table import decomposition, is_static, lowering
from pomona.compile_specs.options import Compute
from pomona.compile_specs.packed import DEQUANTIZE, PackedMatrix
from pomona.errors import PomonaError

apple = torch.ops.coreai
_BYTES = (torch.int8, torch.uint8)


def _packed(g: Graph, tensor: Tensor, dtype: torch.dtype, bits: int) -> Value:
    if bits == 8:
        return g.constant(tensor.to(dtype))
    return Value(g, ops.ConstantOp(value=g.weights.packed(tensor, dtype, bits)).result, dtype)


def _narrowest(g: Graph, codes: Value, zero: Value | None) -> tuple[Value, Value | None]:
    """Weights and their zero points in 4 bits, if that is all they use. PyTorch holds them in 8."""
    held = [each.stored for each in (codes, zero) if each is not None]
    if all(tensor is not None for tensor in held):
        low, high = min(int(t.min()) for t in held), max(int(t.max()) for t in held)  # type: ignore[union-attr]
        for dtype, first in ((SIGNED[4], -8), (UNSIGNED[4], 0)):
            if first <= low and high < first + 16:
                small = [_packed(g, tensor, dtype, 4) for tensor in held]  # type: ignore[arg-type]
                return small[0], small[1] if zero is not None else None
    return codes, zero if zero is None else zero.to(codes.dtype)


def _in_blocks_of_32(g: Graph, x: Value, codes: Value) -> Value:
    """One number for each output channel, once for each block. The GPU computes garbage from the shorter form."""
    shape = [x.shape[0], codes.shape[1] // 32 if codes.shape[1] % 32 == 0 else 1]
    return g.broadcast(x, shape) if x.stored is None else g.constant(x.stored.expand(shape).contiguous())


def _shift_and_scale(g: Graph, codes: Value, scale: Value, zero: Value | None) -> Value:
    if g.compute == Compute.GPU and codes.ndim == 2 and scale.shape[1:] == [1] and scale.shape[0] > 1:
        scale, zero = _in_blocks_of_32(g, scale, codes), zero and _in_blocks_of_32(g, zero, codes)
    codes, zero = _narrowest(g, codes, zero)
    op = apple.constexpr_blockwise_shift_scale.default
    return resolve(g, op, codes, scale, zero, dtype=scale.dtype)


def _in_blocks(
    codes: Tensor, block_size: Sequence[int], scale: Tensor, zero: Tensor | None, *rest: object, **options: object
) -> str | None:
    if codes.dtype not in _BYTES or not scale.dtype.is_floating_point or not is_static(list(codes.shape), block_size):
        return "Core AI's block-wise form takes static 8-bit integers with float scales"
    return None if zero is None or zero.dtype == codes.dtype else "its zero points have another type than its weights"


@lowering(torch.ops.torchao.dequantize_affine.default, when=_in_blocks)
def dequantize_affine(
    g: Graph,
    codes: Value,
    block_size: Sequence[int],
    scale: Value,
    zero: Value | None,
    *rest: object,
    **options: object,
) -> Value:
    blocks = [size // block for size, block in zip(codes.shape, block_size, strict=True)]

    def per_block(x: Value) -> Value:
        return g.reshape(x, blocks) if x.stored is None else g.constant(x.stored.reshape(blocks))

    is_zero = zero is None or (zero.stored is not None and not zero.stored.any())
    scale = per_block(scale).to(g.dtype)
    return _shift_and_scale(g, codes, scale, None if zero is None or is_zero else per_block(zero))


@decomposition(torch.ops.torchao.dequantize_affine.default)
def dequantize_plainly(
    codes: Tensor,
    block_size: Sequence[int],
    scale: Tensor,
    zero: Tensor | None,
    *rest: Any,
    output_dtype: torch.dtype = torch.float32,
    **options: object,
) -> Tensor:
    dtype = rest[3] if len(rest) > 3 else output_dtype
    split = [n for size, block in zip(codes.shape, block_size, strict=True) for n in (size // block, block)]
    per_block = [n if place % 2 == 0 else 1 for place, n in enumerate(split)]
    values = codes.reshape(split).to(dtype)
    values = values if zero is None else values - zero.reshape(per_block).to(dtype)
    return (values * scale.reshape(per_block)).reshape(codes.shape).to(dtype)


@lowering(DEQUANTIZE)
def dequantize(g: Graph, data: Value, scales: Value, offsets: Value | None, bits: int, dtype: torch.dtype) -> Value:
    """Up to 4 bits take 4, and more take 8. So does MXFP4, whose floats are small integers in another scale."""
    if data.stored is None or scales.stored is None or (offsets is not None and offsets.stored is None):
        raise PomonaError(
            "Core AI has to hold the weights of a quantized checkpoint. Leave take_over_constant_data on."
        )
    stored = None if offsets is None else offsets.stored
    codes, factors = PackedMatrix(data.stored, scales.stored, stored, bits).as_integers()
    scale = g.constant(factors.to(g.dtype))
    if offsets is None or not offsets.dtype.is_floating_point:
        return _shift_and_scale(g, _packed(g, codes, codes.dtype, 8), scale, offsets)
    kind, width = (UNSIGNED[4], 4) if bits <= 4 else (torch.uint8, 8)
    op = apple.constexpr_blockwise_shift_scale.default
    return resolve(g, op, _packed(g, codes, kind, width), scale, None, offsets, dtype=g.dtype)


def _bytes_only(codes: Tensor, *rest: object, **options: object) -> str | None:
    return None if codes.dtype in _BYTES else "its weights are not 8-bit integers"


def _zero_points_only(
    codes: Tensor, scale: Tensor, zero: object = None, minval: object = None, *rest: object
) -> str | None:
    return _bytes_only(codes) or (None if minval is None else "it has minimums in place of zero points")


@lowering(apple.constexpr_blockwise_shift_scale.default, when=_zero_points_only)
def blockwise_shift_scale(g: Graph, codes: Value, scale: Value, zero: Value | None = None, *types: object) -> Value:
    return _shift_and_scale(g, codes, scale.to(g.dtype), zero)


@lowering(apple.lut_to_dense.default, when=_bytes_only)
def lut_to_dense(g: Graph, indices: Value, lut: Value, axis: int) -> Value:
    bits = int(math.log2(lut.shape[-2]))
    if indices.stored is None or bits not in UNSIGNED:  # Unpacked, they need a table of 256 entries.
        indices, lut = indices.to(torch.uint8), g.pad(lut, [(0, 256 - lut.shape[-2]), (0, 0)])
    else:
        indices = _packed(g, indices.stored, UNSIGNED[bits], bits)
    return resolve(g, apple.lut_to_dense.default, indices, lut, axis, dtype=lut.dtype)


@lowering(apple.sparse_to_dense.default)
def sparse_to_dense(g: Graph, values: Value, mask: Value) -> Value:
    if mask.stored is not None:
        return resolve(g, apple.sparse_to_dense.default, values, _packed(g, mask.stored, UNSIGNED[1], 1))
    flat = mask.to(torch.bool).map(ops.reshape, [-1])
    places = flat.to(torch.int32).map(ops.scan, unsigned(0), False, "sum") - 1
    picked = values.map(ops.gather_along_axis, g.checks.index(places.maximum(0), values, 0), 0)
    return g.reshape(g.where(flat, picked, 0), g.sizes(mask))


def _whole_bytes(x: Tensor, scale: Tensor, *rest: object) -> str | None:
    named = [each for each in rest if isinstance(each, torch.dtype) and not each.is_floating_point]
    return None if all(each in _BYTES for each in named) else "it quantizes activations to less than 8 bits"


for _op in (apple.quantize.default, apple.dequantize.default):
    lowering(_op, when=_whole_bytes)(lambda g, *args, op=_op: resolve(g, op, *args, dtype=g.dtype))
