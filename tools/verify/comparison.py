"""How far a result is from eager's, and how far it may be."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# What an output may be off by even where eager happens to be exact, by its own dtype.
_LEAST_ALLOWED = {torch.float64: 1e-8, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
_MOST_ALLOWED = 0.4  # Zeros in place of a result have an error of at least 0.5.
_SCALE_OF_ZERO = 1e-3
_NOISE_IN_SCALE = 16  # A result that is little but rounding is judged by the size of that, and not by its own.


@dataclass(frozen=True)
class Difference:
    """`error` is the largest |got - eager| / (|eager| + its root mean square), or infinite for a wrong kind."""

    error: float = 0.0
    detail: str = ""
    allowed: float = 0.0

    @property
    def ok(self) -> bool:
        return self.error <= self.allowed

    @property
    def excess(self) -> float:
        """The error in multiples of what is allowed."""
        return self.error / max(self.allowed, 1e-300)


def worst(differences: Iterable[Difference]) -> Difference:
    return max(differences, key=lambda each: (each.excess, each.allowed), default=Difference())


def compare(
    actual: Sequence[Any],
    expected: Sequence[Any],
    noun: str = "output",
    *,
    wide: Sequence[Any] | None = None,
    tolerance: float | None = None,
) -> Difference:
    """The worst difference between two lists of values. `wide` has the expected ones as float64 computes them."""
    if len(actual) != len(expected):
        return Difference(math.inf, f"there are {len(actual)} {noun}s, and eager has {len(expected)}")
    rows = enumerate(zip(*(map(_as_tensor, each) for each in (actual, expected, wide or expected)), strict=True))
    return worst(_compare(got, want, exact, f"{noun} {index}", tolerance) for index, (got, want, exact) in rows)


def _as_tensor(value: Any) -> Any:
    if isinstance(value, float):
        return torch.tensor(value, dtype=torch.float64)
    return value.detach().cpu() if isinstance(value, Tensor) else value


def _compare(got: Any, want: Any, wide: Any, name: str, tolerance: float | None) -> Difference:
    if _kind(got) != _kind(want):
        return Difference(math.inf, f"{name} is {_kind(got)}, and eager's is {_kind(want)}")
    if not isinstance(want, Tensor) or not want.numel():
        return Difference()
    if want.is_floating_point() or want.is_complex():
        errors, allowed = _errors(got, want, wide if wide.shape == want.shape else want, tolerance)
    else:
        errors, allowed = torch.where(got == want, 0.0, math.inf), 0.0
    at = int(errors.argmax())
    place = [int(index) for index in torch.unravel_index(torch.tensor(at), want.shape)]
    error, *values = (x.flatten()[at].item() for x in (errors, got, want))
    mine, eagers = (f"{value:.6g}" if isinstance(value, float) else value for value in values)
    return Difference(error, f"{name} is {mine} at {place}, and eager's is {eagers}" if error else "", allowed)


def _kind(value: Any) -> str:
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}" if isinstance(value, Tensor) else repr(value)


def _errors(got: Tensor, want: Tensor, wide: Tensor, tolerance: float | None) -> tuple[Tensor, float]:
    """The error of each element, and the limit for them."""
    limits, least = torch.finfo(want.dtype), _LEAST_ALLOWED.get(want.dtype.to_real(), _MOST_ALLOWED)
    got, want, wide = (x.to(torch.complex128 if want.is_complex() else torch.float64) for x in (got, want, wide))
    # A mask's "minus infinity" is often the least finite number, and it must not set the scale for the rest.
    is_ordinary = (want.abs() < limits.max / 2) & wide.isfinite()
    sizes, rounding = want.abs()[is_ordinary], (want - wide).abs()[is_ordinary]
    rms = float(sizes.square().mean().sqrt()) if sizes.any() else _SCALE_OF_ZERO
    if tolerance is None:
        scale = max(rms, _NOISE_IN_SCALE * _typical(rounding), limits.tiny)
        # A backend rounds otherwise, but not much worse. A few elements tell less of how eager rounds than many.
        margin = 8 + 24 / max(len(sizes), 1)
        tolerance = min(max(margin * _typical(rounding / (sizes + scale)), least), _MOST_ALLOWED)
    else:
        scale = max(rms, _SCALE_OF_ZERO)
    errors = ((got - want).abs() / (want.abs() + scale)).nan_to_num(math.inf, math.inf)
    return errors.masked_fill((got == want) | (got.isnan() & want.isnan()), 0), tolerance


def _typical(errors: Tensor) -> float:
    """The 99th percentile. The largest may be a jump, as of a `floor`, which says nothing of the other elements."""
    return float(errors.kthvalue(math.ceil(0.99 * len(errors))).values) if errors.any() else 0.0
