"""Quantized matrices at their own bit width, and `pomona::dequantize`, the operator that stands for them in a graph."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

MXFP4_GROUP = 32
_UNPACKED_AT_ONCE = 2**18  # Elements, so that the steps stay in the processor's cache.
_E2M1_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # Twice each 4-bit float, by its code.


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    """A matrix, or one for each expert. A row of `data` is a stream of bits, with the first code in the lowest.

    Each group of codes along a row has a scale and an offset. The offsets' dtype gives the formula:

    - float: `code * scale + offset`, as in MLX
    - uint8: `(code - offset) * scale`, as in GPTQ
    - no offsets: MXFP4, in which a code is a 4-bit float and a scale is a biased exponent of 2
    """

    data: Tensor  # uint8
    scales: Tensor
    offsets: Tensor | None
    bits: int

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.data.shape[:-1], self.data.shape[-1] * 8 // self.bits

    @property
    def group_size(self) -> int:
        return self.shape[-1] // self.scales.shape[-1]

    def map(self, function: Callable[[Tensor], Tensor]) -> "PackedMatrix":
        """Apply a function that selects or arranges whole rows."""
        offsets = None if self.offsets is None else function(self.offsets)
        return replace(self, data=function(self.data), scales=function(self.scales), offsets=offsets)

    def columns(self, start: int, stop: int) -> "PackedMatrix":
        """Both ends have to lie between groups."""
        width = self.shape[-1]
        return self.map(lambda x: x[..., start * x.shape[-1] // width : stop * x.shape[-1] // width])

    def as_integers(self) -> tuple[Tensor, Tensor]:
        """The codes, one to a byte, and float scales. MXFP4's floats become int8 multiples of half their scale."""
        codes = unpack(self.data, self.bits)
        if self.offsets is not None:
            return codes, self.scales
        return torch.tensor(_E2M1_DOUBLED, dtype=torch.int8)[codes.int()], torch.exp2(self.scales.float() - 128)

    def values(self) -> Tensor:
        """In float32, all at once."""
        codes, scales = self.as_integers()
        groups, scales = codes.unflatten(-1, (scales.shape[-1], -1)).float(), scales[..., None].float()
        if self.offsets is None:
            return groups.mul_(scales).flatten(-2)
        offsets = self.offsets[..., None].float()
        if self.offsets.is_floating_point():
            return groups.mul_(scales).add_(offsets).flatten(-2)
        return groups.sub_(offsets).mul_(scales).flatten(-2)

    def blocks(self) -> Iterator[tuple[slice, Tensor]]:
        """The float32 values of a few rows at a time, with their place among the rows of all matrices."""
        flat, height = self.map(lambda x: x.flatten(0, -2)), max(_UNPACKED_AT_ONCE // self.shape[-1], 1)
        for start in range(0, len(flat.data), height):
            rows = slice(start, start + height)
            yield rows, flat.map(lambda x, rows=rows: x[rows]).values()  # type: ignore[misc]


def _spans(bits: int) -> Sequence[tuple[int, int]]:
    """The byte and the bit at which each code starts, in the shortest run of codes that fills whole bytes."""
    count = next(count for count in (1, 2, 4, 8) if count * bits % 8 == 0)
    return [divmod(place * bits, 8) for place in range(count)]


def unpack(data: Tensor, bits: int) -> Tensor:
    """One code to a byte."""
    if bits == 4:  # The usual width. Spreading each byte over two is four times as fast as the general way.
        wide = data.to(torch.int16, memory_format=torch.contiguous_format)
        return wide.bitwise_or_(wide << 4).bitwise_and_(0x0F0F).view(torch.uint8)
    spans, codes = _spans(bits), []
    runs = data.unflatten(-1, (-1, len(spans) * bits // 8))
    for byte, bit in spans:
        code = runs[..., byte] >> bit
        if bit + bits > 8:
            code = code | runs[..., byte + 1] << 8 - bit
        codes.append(code & 2**bits - 1)
    return torch.stack(codes, -1).flatten(-2)


def pack(codes: Tensor, bits: int) -> Tensor:
    spans = _spans(bits)
    runs = codes.unflatten(-1, (-1, len(spans)))
    data = runs.new_zeros(*runs.shape[:-1], len(spans) * bits // 8)
    for place, (byte, bit) in enumerate(spans):
        data[..., byte] |= runs[..., place] << bit
        if bit + bits > 8:
            data[..., byte + 1] |= runs[..., place] >> 8 - bit
    return data.flatten(-2)


def dequantize(data: Tensor, scales: Tensor, offsets: Tensor | None, bits: int, dtype: torch.dtype) -> Tensor:
    matrix = PackedMatrix(data, scales, offsets, bits)
    result = torch.empty(matrix.shape, dtype=dtype)
    for rows, values in matrix.blocks():
        result.flatten(0, -2)[rows] = values
    return result


_LIBRARY = torch.library.Library("pomona", "FRAGMENT")
_LIBRARY.define("dequantize(Tensor data, Tensor scales, Tensor? offsets, int bits, ScalarType dtype) -> Tensor")
_LIBRARY.impl("dequantize", dequantize, "CPU")
DEQUANTIZE = torch.ops.pomona.dequantize.default


@torch.library.register_fake(DEQUANTIZE, lib=_LIBRARY)
def _(data: Tensor, scales: Tensor, offsets: Tensor | None, bits: int, dtype: torch.dtype) -> Tensor:
    return data.new_empty(PackedMatrix(data, scales, offsets, bits).shape, dtype=dtype)
