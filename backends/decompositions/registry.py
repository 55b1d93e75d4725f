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

SHARED = OperatorTable("The shared table")
SHARED.decompositions.update(PLAIN_FORMS.items())
decomposition = SHARED.decomposition


def widened(x: Tensor) -> Tensor:
    """Eager computes on half precision in float32, and rounds once."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def promoted(x: Tensor | Number, y: Tensor | Number) -> list[Tensor]:
    dtype = torch.result_type(x, y)
    return [each.to(dtype) if isinstance(each, Tensor) else torch.full((), each, dtype=dtype) for each in (x, y)]


def along(values: Tensor, axis: int) -> Tensor:
    """A vector that broadcasts along `axis`, which counts from the end."""
    return values[(..., *[None] * (-axis - 1))]
