"""Attention whose scores and mask are functions of the positions."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pomona.backends.decompositions.registry import aten, widened

Modifier = Callable[..., Tensor]  # Of single elements: some operands, then a batch, a head, a query and a key.


def _at_every_place(
    modifier: Modifier, operands: Sequence[Tensor], captured: Sequence[object], shape: Sequence[int]
) -> Tensor:
    def mapped(*args: Tensor) -> Tensor:
        return modifier(*args, *captured)

    for axis in reversed(range(4)):
        mapped = torch.vmap(mapped, (*[0] * len(operands), *(0 if each == axis else None for each in range(4))))
    return mapped(*operands, *map(torch.arange, shape))


def flex_attention(
    score_mod: Modifier,
    mask_mod: Modifier,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    in_score_mod: Sequence[object] = (),
    in_mask_mod: Sequence[object] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and each row's log-sum-exp and largest score in base 2. A row that is all masked gives zeros."""
    if (group := query.shape[1] // key.shape[1]) != 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    scores = widened(query) @ widened(key).mT * scale
    shown = _at_every_place(mask_mod, [], in_mask_mod, scores.shape)
    scores = _at_every_place(score_mod, [scores], in_score_mod, scores.shape).to(scores.dtype).where(shown, -math.inf)
    result = aten._safe_softmax(scores, -1).to(query.dtype) @ value
    return result, scores.logsumexp(-1) / math.log(2), scores.amax(-1) / math.log(2)
