"""Run a module in eager PyTorch while its weights are quantized, or as if they had been."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from pomona.frontends.progress import Progress, silent
from pomona.frontends.quantization.rounding import Packed, Sensitivity
from pomona.frontends.quantization.selection import Weight, place
from pomona.frontends.quantization.tables import PalettizedMatrix

_WIDENED_AT_ONCE = 2**20  # Elements.
_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)

Function = Callable[..., Any]


class _DoneError(Exception):
    """The last weight has been seen. Its result, such as the logits of every token, would only take memory."""


class WideMatmuls(TorchFunctionMode):
    """Computes linears in float32, for which every CPU has fast kernels."""

    def __torch_function__(self, func: Function, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if func is linear and len(args) > 1 and args[1].ndim == 2:
            return self.matmul(*args, **kwargs or {})
        if func in _MATMULS and len(args) == 2 and args[1].ndim == 2:
            return self.matmul(args[0], args[1].T)
        return func(*args, **kwargs or {})

    def matmul(self, x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
        if x.dtype not in (torch.float16, torch.bfloat16) or not matrix.numel():
            return linear(x, matrix, bias)
        wide, result = x.float(), x.new_empty(*x.shape[:-1], len(matrix))
        height = max(_WIDENED_AT_ONCE // matrix.shape[1], 1)
        for start in range(0, len(matrix), height):
            rows = slice(start, start + height)
            result[..., rows] = linear(wide, matrix[rows].float(), None if bias is None else bias[rows].float())
        return result


class _Calibrating(WideMatmuls):
    """Quantizes each matrix as its inputs arrive, and goes on with the result. So only one layer's are ever held."""

    def __init__(self, packed: Mapping[Weight, Packed | PalettizedMatrix], report: Callable[[float], object]) -> None:
        super().__init__()
        self.pending: dict[object, tuple[Weight, Tensor, Packed | PalettizedMatrix]] = {}
        for weight, whole in packed.items():
            for index in range(len(weight.rows)) if weight.rows.ndim == 3 else [...]:
                self.pending[place(weight.rows[index])] = weight, weight.rows[index], whole[index]
        self._known = dict(self.pending)
        self._last: tuple[Tensor, Sensitivity | None] | None = None
        self._report, self._done, self._total = report, 0, sum(weight.tensor.numel() for weight in packed)

    def pack(self, matrix: Tensor, into: Packed | PalettizedMatrix, sensitivity: Sensitivity | None = None) -> None:
        into.pack(matrix, sensitivity)
        self._done += matrix.numel()
        self._report(self._done / self._total)

    def matmul(self, x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
        if place(matrix) not in self._known or not x.numel():
            return super().matmul(x, matrix, bias)
        weight, _, packed = self._known[place(matrix)]
        if self.pending.pop(place(matrix), None):
            if not self._last or self._last[0] is not x or weight.is_looked_up:  # Q, K and V share theirs.
                self._last = x, Sensitivity.of(x.reshape(-1, x.shape[-1]), weight.is_looked_up)
            self.pack(matrix, packed, self._last[1])
        if weight is self.final and weight.rows.ndim == 2:
            raise _DoneError
        return super().matmul(x, packed.unpack(), bias)

    @functools.cached_property
    def final(self) -> Weight | None:
        return next((weight for weight, *_ in reversed(self._known.values()) if weight.is_multiplied), None)


def quantized(
    weights: Sequence[Weight], run: Callable[[], object] | None = None, progress: Progress = silent
) -> dict[Weight, Packed]:
    packed = {weight: Packed.empty(weight.rows, weight.bits, weight.group_size) for weight in weights}
    calibrate(packed, run, progress)
    return packed


def calibrate(
    packed: Mapping[Weight, Packed | PalettizedMatrix], run: Callable[[], object] | None, progress: Progress
) -> None:
    """`run` calls the module once, on all of the calibration data. What it never multiplies is rounded to nearest."""
    report = functools.partial(progress, "Calibrating" if run else "Quantizing")
    report(0.0)
    calibrating = _Calibrating(packed, report)
    if run:
        with torch.no_grad(), contextlib.suppress(_DoneError), calibrating:
            run()
    for _, matrix, into in calibrating.pending.values():
        calibrating.pack(matrix, into)


class AsQuantized(WideMatmuls):
    """Whatever reads one of these weights gets its quantized values. Only the last few are ever held unpacked."""

    def __init__(self, packed: Mapping[Weight, Packed]) -> None:
        super().__init__()
        self._packed, self._weights = packed, {place(weight.tensor): weight for weight in packed}
        self._unpacked = functools.lru_cache(2)(self._unpack)  # A loop over experts takes turns at two.

    def __torch_function__(self, func: Function, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ != "__get__":  # Such as a weight's dtype.
            args = [self._replaced(each) for each in args]
            kwargs = {name: self._replaced(each) for name, each in (kwargs or {}).items()}
        return super().__torch_function__(func, types, args, kwargs)

    def _replaced(self, value: object) -> object:
        weight = self._weights.get(place(value)) if isinstance(value, torch.nn.Parameter) else None
        return self._unpacked(weight) if weight else value

    def _unpack(self, weight: Weight) -> Tensor:
        rows = self._packed[weight].unpack()
        return rows.mT if weight.is_transposed else rows
