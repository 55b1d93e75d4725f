"""A transformers causal language model as `forward(input_ids, cache_position)`, with its KV cache in buffers."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.export import Dim
from transformers.cache_utils import get_layer_types_and_kwargs
from transformers.pytorch_utils import Conv1D

from pomona.compile_specs.tokenizer import Tokenizer
from pomona.errors import PomonaError
from pomona.frontends.hub import rotary
from pomona.frontends.hub.checkpoint import Pretrained, read_tokenizer
from pomona.frontends.hub.traceable import Limits, Traceable, Trial, random_ids
from pomona.frontends.quantization.loss import SAMPLE

_ATTENTION = "pomona_cached"
_EXAMPLE_TOKENS = 8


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

    def __init__(self, model: Pretrained, max_context: int) -> None:
        super().__init__()
        self.model, self.max_context = model, max_context
        self.windows = _windows(model, max_context)
        rotary.fix_frequencies(model, max_context)
        self.long_from = rotary.rotate_both_ways(model)
        _use_linears(model)
        model.set_attn_implementation(_ATTENTION)
        self(torch.zeros(1, 1, dtype=torch.int64), torch.arange(1))  # This makes the buffers, in the layers' shapes.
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
        if self.long_from is None:
            return self.model(input_ids, position_ids=positions[None], **options).logits
        both = self.model(input_ids.expand(2, -1), position_ids=positions[None], **options).logits
        return torch.where(positions[-1:] < self.long_from, both[:1], both[1:])

    def reset(self) -> None:
        for name, buffer in self.named_buffers():
            if name.endswith((".key_cache", ".value_cache")):
                buffer.zero_()


class EveryPosition(nn.Module):
    """A language model's logits for a whole text. Its weights have the names that they have in the program."""

    def __init__(self, cached: CachedLanguageModel) -> None:
        super().__init__()
        self.model, self.logits, self.reset = cached.model, cached.logits, cached.reset

    def forward(self, ids: Tensor) -> Tensor:
        result = self.logits(ids, torch.arange(ids.shape[1]), keep=0)
        self.reset()
        return result


def prepare(name: str, model: Pretrained, limits: Limits) -> Traceable:
    context = limits.context(getattr(model.config.get_text_config(), "max_position_embeddings", None))
    theirs = read_tokenizer(name)
    tokenizer = Tokenizer.of(theirs, model.generation_config) if theirs else None
    ids = random_ids(model, 1, context)
    if theirs:
        ids = torch.tensor([list(itertools.islice(itertools.cycle(theirs(SAMPLE).input_ids), context))])
    count, length = min(_EXAMPLE_TOKENS, context), Dim("tokens", min=1, max=context)
    trials = _trials(model, ids, {count, *filter(None, _windows(model, context)), *rotary.thresholds(model)})
    module, example = CachedLanguageModel(model, context).eval(), (ids[:, :count].clone(), torch.arange(count))
    return Traceable(module, example, ({1: length}, {0: length}), trials, tokenizer)


def _trials(model: Pretrained, ids: Tensor, lengths: set[int]) -> list[Trial]:
    """Read up to each of the lengths, and then one token past it. The model itself reads all anew, with no cache."""
    stops = sorted({0, 1, *(stop for length in lengths for stop in (length, length + 1) if stop <= ids.shape[1])})
    return [
        Trial(
            f"token {stop} of a text",
            (ids[:, start:stop], torch.arange(start, stop)),
            model(ids[:, :stop], use_cache=False, logits_to_keep=1).logits[:, -1:],
        )
        for start, stop in itertools.pairwise(stops)
    ]


def _windows(model: Pretrained, max_context: int) -> list[int | None]:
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
        layer.register_buffer(name, new.new_zeros(*new.shape[:2], length, new.shape[3]))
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
