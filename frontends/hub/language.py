"""A transformers causal language model as `forward(input_ids, cache_position)`, with its KV cache in buffers."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.cache_utils import get_layer_types_and_kwargs
from transformers.pytorch_utils import Conv1D

from pomona.errors import PomonaError

_ATTENTION = "pomona_cached"
_CHECKED_TOKENS = 4


@dataclass(frozen=True)
class _Step:
    """What the layers of one call share. transformers hands it down to them as a keyword."""

    positions: Tensor
    masks: list[Tensor]  # By layer.


class CachedLanguageModel(nn.Module):
    """Takes int64 [1, n] and [n], and returns the last position's logits as [1, 1, vocabulary].

    There is no length counter: a call writes at its positions and sees nothing after them, so a call at an earlier
    position rolls the cache back. It takes `model` over.
    """

    def __init__(self, model: Any, max_context: int) -> None:
        super().__init__()
        self.model, self.max_context = model, max_context
        self.windows = _windows(model, max_context)
        ids = torch.arange(1, 1 + min(_CHECKED_TOKENS, max_context))[None]
        with torch.no_grad():
            expected = model(ids, use_cache=False).logits[:, -1:]
            _use_linears(model)
            model.set_attn_implementation(_ATTENTION)
            for position in range(ids.shape[1]):  # This also makes the buffers, in the shapes that the layers use.
                actual = self(ids[:, position, None], torch.tensor([position]))
        slack = max(1e-3, 16 * torch.finfo(model.dtype).eps) * expected.abs().max()
        if not (actual - expected).abs().max() <= slack:
            raise PomonaError(f"{type(model).__name__} gives other logits with a plain KV cache than without one.")
        self.reset()

    def forward(self, input_ids: Tensor, cache_position: Tensor) -> Tensor:
        return self.logits(input_ids, cache_position, keep=1)

    def logits(self, input_ids: Tensor, positions: Tensor, keep: int) -> Tensor:
        """The logits of the last `keep` positions, or of all for 0."""
        slots, column = torch.arange(self.max_context), positions[:, None]
        causal = slots <= column
        masks = {size: causal & (slots > column - size) if size else causal for size in dict.fromkeys(self.windows)}
        step = _Step(positions, [masks[size] for size in self.windows])
        options = {"use_cache": False, "logits_to_keep": keep, "pomona_step": step}
        return self.model(input_ids, position_ids=positions[None], **options).logits

    def reset(self) -> None:
        for name, buffer in self.named_buffers():
            if name.endswith((".key_cache", ".value_cache")):
                buffer.zero_()


def _windows(model: Any, max_context: int) -> list[int | None]:
    """For each layer, how far back it sees, or None if that is the whole context."""
    kinds, options = get_layer_types_and_kwargs(model.config.get_text_config(decoder=True))
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        raise PomonaError(f"{type(model).__name__} has layers of the kind {min(others)}, which have no plain KV cache.")
    if not model.is_backend_compatible():
        raise PomonaError(f"{type(model).__name__} does not use transformers' attention interface.")
    sizes = [each.get("sliding_window") for each in options]
    return [size if size and size < max_context else None for size in sizes]


def _use_linears(model: nn.Module) -> None:
    """GPT-2 keeps its weights transposed, where neither the quantizer nor the fusions would find them."""
    for name, old in list(model.named_modules()):
        if isinstance(old, Conv1D):
            new = nn.Linear(old.nx, old.nf, device="meta")
            new.weight, new.bias = nn.Parameter(old.weight.T.contiguous()), old.bias
            model.set_submodule(name, new)


def _written(layer: nn.Module, name: str, new: Tensor, positions: Tensor, length: int) -> Tensor:
    if not hasattr(layer, name):
        layer.register_buffer(name, new.new_zeros(1, new.shape[1], length, new.shape[3]))
    return getattr(layer, name).index_copy_(2, positions, new)


def _attend(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    pomona_step: _Step,
    scaling: float | None = None,
    softcap: float | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    mask = pomona_step.masks[layer.layer_idx]
    key = _written(layer, "key_cache", key, pomona_step.positions, mask.shape[1])
    value = _written(layer, "value_cache", value, pomona_step.positions, mask.shape[1])
    if softcap is None:
        grouped = query.shape[1] != key.shape[1]
        result = nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scaling, enable_gqa=grouped)
    else:  # No fused kernel caps the scores.
        scale = query.shape[-1] ** -0.5 if scaling is None else scaling
        scores = query.unflatten(1, (key.shape[1], -1)) @ key[:, :, None].mT * (scale / softcap)
        weights = (scores.tanh() * softcap).masked_fill(~mask, -torch.inf).softmax(-1, dtype=torch.float32)
        result = (weights.to(value.dtype) @ value[:, :, None]).flatten(1, 2)
    return result.transpose(1, 2).contiguous(), None


transformers.AttentionInterface.register(_ATTENTION, _attend)
