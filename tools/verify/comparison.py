"""How far a result is from eager's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

TOLERANCES = {torch.float64: 1e-8, torch.float32: 3e-4, torch.float16: 3e-2, torch.bfloat16: 2e-1}
_SMALLEST_SCALE = 1e-3  # So that a result of pure rounding noise is not judged by its own size.


@dataclass(frozen=True, order=True)
class Difference:
    """`error` is the largest |got - eager| / (|eager| + its root mean square), or infinite for a wrong kind."""

    error: float = 0.0
    detail: str = ""


def tolerance_for(program: ExportedProgram) -> float:
    """That of the coarsest float in the program, since its rounding reaches every later value."""
    fakes = tree_leaves([node.meta.get("val") for node in program.graph.nodes])
    found = [TOLERANCES[fake.dtype] for fake in fakes if isinstance(fake, Tensor) and fake.dtype in TOLERANCES]
    return max(found, default=TOLERANCES[torch.float32])


def compare(actual: Sequence[Any], expected: Sequence[Any], noun: str = "output") -> Difference:
    """The worst difference between two lists of values."""
    if len(actual) != len(expected):
        return Difference(math.inf, f"there are {len(actual)} {noun}s, and eager has {len(expected)}")
    pairs = enumerate(zip(actual, expected, strict=True))
    return max((_compare(got, want, f"{noun} {index}") for index, (got, want) in pairs), default=Difference())


def _compare(got: Any, want: Any, name: str) -> Difference:
    if isinstance(got, float) and isinstance(want, float):
        got, want = torch.tensor(got, dtype=torch.float64), torch.tensor(want, dtype=torch.float64)
    if _kind(got) != _kind(want):
        return Difference(math.inf, f"{name} is {_kind(got)}, and eager's is {_kind(want)}")
    if not isinstance(want, Tensor) or not want.numel():
        return Difference()
    got, want = got.cpu(), want.detach().cpu()
    errors = _errors(got, want).flatten()
    worst = int(errors.argmax())
    if not errors[worst]:
        return Difference()
    place = [int(index) for index in torch.unravel_index(torch.tensor(worst), want.shape)]
    mine, eagers = (x.flatten()[worst].item() for x in (got, want))
    shown = [f"{value:.6g}" if isinstance(value, float) else value for value in (mine, eagers)]
    return Difference(float(errors[worst]), f"{name} is {shown[0]} at {place}, and eager's is {shown[1]}")


def _kind(value: Any) -> str:
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}" if isinstance(value, Tensor) else repr(value)


def _errors(got: Tensor, want: Tensor) -> Tensor:
    if not (want.is_floating_point() or want.is_complex()):
        return torch.where(got == want, 0.0, math.inf)
    wide = torch.complex128 if want.is_complex() else torch.float64
    # A mask's "minus infinity" is often the least finite number, and it must not set the scale for the rest.
    huge = torch.finfo(want.dtype).max / 2
    got, want = got.to(wide), want.to(wide)
    ordinary = want.abs()[want.abs() < huge]
    scale = max(float(ordinary.square().mean().sqrt()) if len(ordinary) else 0, _SMALLEST_SCALE)
    errors = ((got - want).abs() / (want.abs() + scale)).nan_to_num(math.inf, math.inf)
    return errors.masked_fill((got == want) | (got.isnan() & want.isnan()), 0)
