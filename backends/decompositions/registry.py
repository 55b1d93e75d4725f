"""The table that holds the shared decompositions, and what they all need."""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from pomona.backends.fx.fused_ops import PLAIN_FORMS
from pomona.backends.fx.nodes import aten as aten
from pomona.backends.table import OperatorTable

Number: TypeAlias = int | float  # While a graph is traced, it may be symbolic.
Dims: TypeAlias = int | Sequence[int] | None  # None, or an empty list, means all of them.
PerAxis: TypeAlias = int | Sequence[int]  # A window's option: one value for all its axes, or one for each.

SHARED = OperatorTable("The shared table")
SHARED.decompositions.update(PLAIN_FORMS.items())
decomposition = SHARED.decomposition

# By name, such as "torchvision.nms.default": these operators exist only once the model has imported their package.
OPTIONAL = OperatorTable("The table of other packages' operators")
optional = OPTIONAL.decomposition


def fail_unless(holds: Tensor, message: str) -> None:
    """Make a call raise `message`, unless all of `holds` is true."""
    aten._assert_async.msg(holds.all(), message)


def wide(dtype: torch.dtype) -> torch.dtype:
    """Eager computes on half precision in float32, and rounds once."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def widened(x: Tensor) -> Tensor:
    return x if x.dtype == wide(x.dtype) else x.float()


def axes_of(rank: int, dim: Dims) -> list[int]:
    """The axes that a reduction's `dim` names, with none negative."""
    return [axis % rank for axis in ([dim] if isinstance(dim, int) else dim or range(rank))] if rank else []


def each_axis(option: PerAxis, rank: int) -> list[int]:
    values = [option] if isinstance(option, int) else list(option)
    return values * (rank // len(values))


def promoted(x: Tensor | Number, y: Tensor | Number) -> list[Tensor]:
    dtype = torch.result_type(x, y)
    return [each.to(dtype) if isinstance(each, Tensor) else torch.full((), each, dtype=dtype) for each in (x, y)]


def along(values: Tensor, axis: int) -> Tensor:
    """A vector that broadcasts along `axis`, which counts from the end."""
    return values[(..., *[None] * (-axis - 1))]
