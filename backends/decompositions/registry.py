"""The table that holds the shared decompositions, and what they all need."""

import torch
from torch import Tensor

from pomona.backends.fx.fused_ops import PLAIN_FORMS
from pomona.backends.table import OperatorTable

SHARED = OperatorTable("shared", set())
SHARED.decompositions.update(PLAIN_FORMS)
decomposition = SHARED.decomposition


def widened(x: Tensor) -> Tensor:
    """Eager computes on half precision in float32, and rounds once."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def along(values: Tensor, axis: int) -> Tensor:
    """A vector that broadcasts along `axis`, which counts from the end."""
    return values[(..., *[None] * (-axis - 1))]
