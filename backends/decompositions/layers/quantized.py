"""The operators of graphs that PT2E or torchao has quantized. Weights keep their integers in the file."""

import functools
from typing import Any

import torch
import torchao.quantization.quant_primitives  # noqa: F401  Defines torch.ops.torchao.
from torch import Tensor

from pomona.backends.decompositions.registry import Number, aten, decomposition, optional
from pomona.backends.private.of_torch import decomposition_table

for _op in (torch.ops.torchao.choose_qparams_affine.default, torch.ops.torchao.quantize_affine.default):
    decomposition(_op)(decomposition_table[_op])


_EXACT_TERMS = 2**24 // 128**2  # float32 holds every sum of so many products of two int8.


@decomposition(aten._int_mm.default)
def int8_matmul(x: Tensor, y: Tensor) -> Tensor:
    """Neither backend has a fast matmul of integers."""
    if not isinstance(depth := y.shape[0], int):
        return x.int() @ y.int()
    terms = _EXACT_TERMS // (1 if x.dtype == torch.int8 else 2)
    parts = (x[:, at : at + terms].float() @ y[at : at + terms].float() for at in range(0, max(depth, 1), terms))
    return functools.reduce(torch.add, (part.int() for part in parts))


def _pt2e(*names: str) -> Any:
    return optional(*(f"quantized_decomposed.{name if '.' in name else name + '.default'}" for name in names))


def _single(x: Tensor | Number) -> Tensor | Number:
    """PT2E holds in 64 bits what it has computed in float32."""
    return x.float().reshape(()) if isinstance(x, Tensor) else x


def _along(values: Tensor, x: Tensor, axis: int) -> Tensor:
    return values.float().reshape([-1 if each == axis % x.dim() else 1 for each in range(x.dim())])


def _codes(rounded: Tensor, low: int, high: int, dtype: torch.dtype) -> Tensor:
    return rounded.clamp(low, high).to(dtype)


@_pt2e("quantize_per_tensor", "quantize_per_tensor.tensor")
def quantize(x: Tensor, scale: Tensor | float, zero: Tensor | int, *limits: Any) -> Tensor:
    return _codes((x.float() * (1 / _single(scale))).round() + _single(zero), *limits)


@_pt2e("dequantize_per_tensor", "dequantize_per_tensor.tensor")
def dequantize(x: Tensor, scale: Tensor | float, zero: Tensor | int, *limits: object, out_dtype: Any = None) -> Tensor:
    return ((x.float() - _single(zero)) * _single(scale)).to(out_dtype or torch.float32)


@_pt2e("quantize_per_channel")
def quantize_channels(x: Tensor, scales: Tensor, zeros: Tensor, axis: int, *limits: Any) -> Tensor:
    return _codes((x.float() * (1 / _along(scales, x, axis))).round() + _along(zeros, x, axis), *limits)


@_pt2e("quantize_per_token")
def quantize_tokens(x: Tensor, scales: Tensor, zeros: Tensor, *limits: Any) -> Tensor:
    return _codes((x * (1 / scales.float()) + zeros.float()).round(), *limits)


@_pt2e("dequantize_per_token")
def dequantize_tokens(x: Tensor, scales: Tensor, zeros: Tensor, *limits: Any) -> Tensor:
    return ((x.float() - zeros.float()) * scales.float()).to(limits[3])


def _in_blocks(x: Tensor, block: list[int], scales: Tensor, zeros: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Through the operator that each backend keeps packed."""
    counts = [size // each for size, each in zip(x.shape, block, strict=True)]
    zeros = None if zeros is None else zeros.to(x.dtype).reshape(counts)
    return torch.ops.torchao.dequantize_affine(x, block, scales.float().reshape(counts), zeros, x.dtype).to(dtype)


@_pt2e("dequantize_per_channel")
def dequantize_channels(
    x: Tensor, scales: Tensor, zeros: Tensor | None, axis: int, *limits: object, out_dtype: Any = None
) -> Tensor:
    block = [1 if each == axis % x.dim() else size for each, size in enumerate(x.shape)]
    return _in_blocks(x, block, scales, zeros, out_dtype or torch.float32)


@_pt2e("dequantize_per_channel_group")
def dequantize_groups(x: Tensor, scales: Tensor, zeros: Tensor | None, *options: Any) -> Tensor:
    return _in_blocks(x, [1, min(options[3], x.shape[1])], scales, zeros, options[4])


def _parameters(
    is_symmetric: bool, x: Tensor, low: int, high: int, eps: float, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    least, most = x.min().clamp(max=0), x.max().clamp(min=0)
    if is_symmetric:
        scale = (most.maximum(-least) / ((high - low) / 2)).float().clamp(min=eps)
        zero = torch.full_like(scale, 128 if dtype == torch.uint8 else 0)
    else:
        scale = ((most - least) / (high - low)).float().clamp(min=eps)
        zero = (low - (least / scale).round()).clamp(low, high)
    return scale[None].double(), zero[None].long()


_pt2e("choose_qparams.tensor")(functools.partial(_parameters, False))
_pt2e("choose_qparams_symmetric.tensor")(functools.partial(_parameters, True))


@_pt2e("choose_qparams_per_token_asymmetric")
def token_parameters(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return torch.ops.quantized_decomposed._choose_qparams_per_token_asymmetric_impl(x, dtype)
