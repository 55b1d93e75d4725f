"""What every draft head is: a method of the model's own file, which proposes tokens from the model's hidden states."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
import transformers
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true

from pomona.errors import PomonaError
from pomona.frontends.hub.checkpoint import Pretrained
from pomona.frontends.hub.language.state import Call, Layer

ATTENTION = "pomona_draft"
STATE = "draft_head"  # The name of its buffers among the layers'.
# The positions whose hidden states are kept. Core AI pads a prefill by up to so many tokens, and then goes back.
_KEPT = 64

# From a layer's new keys and values to all that its queries may see, and a mask. A head gives it in place of the mask.
KeySource = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


class DraftHead(nn.Module, ABC):
    """`forward` has to keep its one output, so hidden states reach the head through the model's state."""

    length: int  # The tokens of a draft.

    @abstractmethod
    def record(self, model: Pretrained, call: Call, input_ids: Tensor, hidden_states: Sequence[Tensor]) -> None:
        """Part of each forward pass: keep what drafts will need. `hidden_states` are as transformers gives them."""

    @abstractmethod
    def draft(self, model: Pretrained, call: Call, token: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens after `token` [1, 1], and the head's probability of each, as [1, length].

        The call's one position is that of `token`, which the model has not read. It has read all before it.
        """


def _own_state(call: Call) -> Layer:
    return call.state.layer(STATE)


def keep_hidden(call: Call, hidden: Tensor, index: int = 0) -> None:
    """Write [1, tokens, width] into a ring. The early tokens of a long call go to a spare slot."""
    positions = call.steps + call.start
    if not statically_known_true(hidden.shape[1] == positions.shape[0]):
        # Late layers may run only where logits are wanted. `score` is made from this graph, and wants more of those.
        rows = torch.ones_like(hidden[0, :, 0], dtype=torch.int32)
        positions = call.end - 1 - rows.sum(dtype=torch.int32) + rows.cumsum(0, dtype=torch.int32)
    slots = torch.where(positions + _KEPT >= call.end, positions % _KEPT, _KEPT).long()
    _own_state(call).buffer(f"hidden{index}", hidden, _KEPT + 1).index_copy_(1, slots, hidden)


def hidden_before(call: Call, index: int = 0, like: Tensor | None = None) -> Tensor:
    """What was kept for the position before the call's first, as [1, 1, width]. `like` serves the very first call."""
    state, name = _own_state(call), f"hidden{index}"
    ring = getattr(state, name) if like is None else state.buffer(name, like, _KEPT + 1)
    return ring.index_select(1, (call.start + (_KEPT - 1)) % _KEPT)


def cached(call: Call, layer: int, positions: Tensor, first: Tensor | int, last: Tensor) -> KeySource:
    """The head's own KV cache, written at `positions`. Each query sees the slots from its `first` to its `last`."""

    def source(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        state, slots = _own_state(call), torch.arange(call.state.context)
        keys, values = (
            state.buffer(f"{name}{layer}", new, len(slots)).index_copy_(-2, positions, new)
            for name, new in (("key_cache", key), ("value_cache", value))
        )
        return keys, values, (slots <= last[:, None]) & (slots >= (torch.zeros_like(last) + first)[:, None])

    return source


def embedded(model: Pretrained, tokens: Tensor) -> Tensor:
    """Without the norm that some models have in their embedding, as published heads are trained."""
    embedding = model.get_input_embeddings()
    return torch.embedding(embedding.weight, tokens) if hasattr(embedding, "embed_norm") else embedding(tokens)


def likeliest(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The place of the largest logit on the last axis, and its probability."""
    return logits.argmax(-1), logits.float().softmax(-1).amax(-1)


def chain(steps: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    tokens, probabilities = zip(*steps, strict=True)
    return torch.cat(tokens, 1), torch.cat(probabilities, 1)


def _attend(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: KeySource,
    *,
    scaling: float | None = None,
    **more: object,
) -> tuple[Tensor, None]:
    if used := [name for name in ("softcap", "s_aux", "position_bias", "indices") if more.get(name) is not None]:
        raise PomonaError(f"Its attention takes {used[0]}, which a draft head's does not have.")
    key, value, mask = attention_mask(key, value)
    grouped = query.shape[1] != key.shape[1]
    result = nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scaling, enable_gqa=grouped)
    return result.transpose(1, 2).contiguous(), None


transformers.AttentionInterface.register(ATTENTION, _attend)
