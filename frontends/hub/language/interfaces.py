"""Our state behind transformers' interfaces for caches, masks and attention."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

import torch
import transformers
from torch import Tensor, nn
from transformers.masking_utils import causal_mask_function

from pomona.errors import PomonaError
from pomona.frontends.hub.checkpoint import Config
from pomona.frontends.hub.language.state import Call, Span

ATTENTION = "pomona"
# Each of these has an entry for every key, in the order of a cache of transformers' own.
_BY_KEY = ("position_bias", "indices", "block_indices")
_OTHER_MASK = object()  # Models make masks that they never use, as for cross-attention.


class NeedsOwnAttentionError(Exception):
    """The model does more with its keys or its mask than to hand them to attention."""


@dataclass(frozen=True)
class _Mask:
    """It stands in for a tensor, whose form depends on how the keys are stored."""

    span: Span
    first_query: int = 0

    def __getitem__(self, index: tuple[slice, ...]) -> "_Mask":
        """Layers that only read another's keys may be run on the last tokens alone."""
        batches, heads, rows, keys = index if len(index) == 4 else (None,) * 4
        if rows is None or self.first_query or any(each != slice(None) for each in (batches, heads, keys)) or rows.stop:
            raise NeedsOwnAttentionError
        return _Mask(self.span, rows.start or 0)


def _shifted(window: Tensor, new: Tensor) -> Tensor:
    """A convolution's last inputs."""
    return torch.cat([window, new.movedim(0, -1)], -1)[..., -window.shape[-1] :]


class Cache(transformers.DynamicCache):
    """For one call. Keys and values pass through, and `attend` stores them as attention gets them.

    So latent keys are expanded once and not in every call, and a layer that shares another's keys shares its buffers.
    """

    is_compileable = True  # Or transformers would leave out the mask of a single token.

    def __init__(self, config: Config, call: Call) -> None:
        super().__init__(config=config)
        self.call, self.is_used = call, False
        self.stored: list[tuple[Tensor, Tensor, Span, tuple[Tensor, Tensor]]] = []

    def update(self, key: Tensor, value: Tensor, layer_idx: int, *args: object, **kwargs: object) -> tuple[Tensor, ...]:  # type: ignore[override]
        self.is_used = True
        return key, value

    def store(self, key: Tensor, value: Tensor, span: Span) -> tuple[Tensor, Tensor]:
        for old_key, old_value, old_span, written in self.stored:
            if old_key is key and old_value is value and old_span == span:
                return written
        layer, store = self.call.state.layer(len(self.stored)), self.call.store(span)
        if not hasattr(layer, "key_cache"):
            self.call.state.token_bytes[span] += (key.nbytes + value.nbytes) // key.shape[-2]
        written = store.write(layer, "key_cache", key), store.write(layer, "value_cache", value)
        self.stored.append((key, value, span, written))
        self.call.state.last_layers[span] = layer
        return written

    def update_compressed_states(self, *args: object, **kwargs: object) -> Tensor:
        raise NeedsOwnAttentionError

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:  # type: ignore[override]
        return self.call.positions[0]

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.call.state.context, 0

    def is_recording_past(self, layer_idx: int) -> bool:
        return True  # So that a layer hands us its new state, and does not write over the old one.

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return 0

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> None:
        return None  # A layer gets it from `update_conv_state`, in front of its new inputs.

    def update_conv_state(self, new: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int) -> Tensor:  # type: ignore[override]
        layer, name = self.call.state.layer(f"mixer{layer_idx}"), f"convolution{state_idx}"
        earlier = self.call.recall(layer, name)
        inputs = torch.cat([new.new_zeros(*new.shape[:-1], conv_kernel_size) if earlier is None else earlier, new], -1)
        self.call.announce(_shifted, new.movedim(-1, 0))
        self.call.remember(layer, name, inputs[..., -conv_kernel_size:])
        return inputs

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.call.recall(self.call.state.layer(f"mixer{layer_idx}"), f"recurrence{state_idx}")

    def update_recurrent_state(self, new: Tensor, layer_idx: int, state_idx: int = 0, **kwargs: object) -> Tensor:  # type: ignore[override]
        self.call.remember(self.call.state.layer(f"mixer{layer_idx}"), f"recurrence{state_idx}", new)
        return new


class WholeCache(Cache):
    """For a model that attends in its own way. Each layer gets the whole context, and transformers makes the masks."""

    def update(self, key: Tensor, value: Tensor, layer_idx: int, *args: object, **kwargs: object) -> tuple[Tensor, ...]:  # type: ignore[override]
        return self.store(key, value, Span())

    def update_compressed_states(  # type: ignore[override]
        self,
        new: Tensor,
        layer_idx: int,
        mask: Tensor,
        count: int,
        group_size: int = 1,
        name: str = "indexer",
        **more: object,
    ) -> Tensor:
        """The keys by which sparse attention picks what a query sees."""
        if group_size != 1 or any(each is not None for each in more.values()):
            raise PomonaError("The model compresses groups of tokens into one key, which pomona has no state for.")
        return self.call.store(Span()).write(self.call.state.layer(f"{name}{layer_idx}"), "key_cache", new)


# Not every model hands keywords down to its attention.
current: ContextVar[Cache] = ContextVar("cache")


def _mask(
    *, mask_function: Callable[..., Tensor], config: Config, local_size: int | None = None, **more: object
) -> object:
    is_plain = local_size or mask_function is causal_mask_function
    if not is_plain or more.get("use_vmap") or "allow_is_bidirectional_skip" in more:
        return _OTHER_MASK
    return _Mask(Span(local_size, bool(local_size) and local_size == getattr(config, "attention_chunk_size", None)))


def _attend(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **more: object,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, _Mask) or any(more.get(name) is not None for name in _BY_KEY):
        raise NeedsOwnAttentionError
    cache, span = current.get(), attention_mask.span
    (key, value), mask = cache.store(key, value, span), cache.call.store(span).mask(attention_mask.first_query)
    if softcap is None and s_aux is None:
        grouped = query.shape[1] != key.shape[1]
        result = nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scaling, enable_gqa=grouped)
    else:
        result = _written_out(query, key, value, mask, scaling or query.shape[-1] ** -0.5, softcap, s_aux)
    return result.transpose(1, 2).contiguous(), None


def _written_out(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, cap: float | None, sinks: Tensor | None
) -> Tensor:
    """PyTorch's attention has no soft cap, nor a sink: a score of each head's own, whose weight goes to no value."""
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    scores = (query @ key.transpose(-1, -2)).float() * scale
    if cap is not None:
        scores = (scores / cap).tanh() * cap
    scores = torch.where(mask, scores, -torch.inf)
    if sinks is None:
        return scores.softmax(-1).to(value.dtype) @ value
    column = sinks[:, None, None].float().expand(*scores.shape[:-1], 1)
    return torch.cat([scores, column], -1).softmax(-1)[..., :-1].to(value.dtype) @ value


transformers.AttentionInterface.register(ATTENTION, _attend)
transformers.AttentionMaskInterface.register(ATTENTION, _mask)
