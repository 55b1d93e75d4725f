"""A transformers causal language model as `forward(input_ids, cache_position)`, with its state in buffers."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pomona.frontends.hub.checkpoint import Pretrained
from pomona.frontends.hub.language import interfaces, recurrences
from pomona.frontends.hub.language.head import DraftHead
from pomona.frontends.hub.language.state import Call, State
from pomona.frontends.hub.language.window import ImageWindow

_PROBE_TOKENS = 2


@dataclass(frozen=True)
class CallConvention:
    """How a model has to be called."""

    takes_positions: bool  # If not, it counts them from the cache's length, in its own way.
    own_attention: str | None = None  # The implementation to keep, for a model that cannot use ours.


class CachedLanguageModel(nn.Module):
    """Takes int64 [1, n] and [n], and returns the last position's logits as [1, 1, vocabulary].

    It takes `model` over. From position `long_from` on, the logits are those of the second row of a batch of two.
    """

    def __init__(
        self, model: Pretrained, state: State, convention: CallConvention, long_from: int | None = None
    ) -> None:
        super().__init__()
        self.model, self.state, self.convention, self.long_from = model, state, convention, long_from
        self.images: ImageWindow | None = None
        self.draft_head: DraftHead | None = None
        model.set_attn_implementation(convention.own_attention or interfaces.ATTENTION)
        if not convention.own_attention and model.config._attn_implementation != interfaces.ATTENTION:
            raise interfaces.NeedsOwnAttentionError  # transformers only warns.
        self.make_buffers()

    def make_buffers(self) -> None:
        """Those that are still lacking, in the layers' shapes."""
        self(torch.ones(1, _PROBE_TOKENS, dtype=torch.int64), torch.arange(_PROBE_TOKENS))
        self.state.reset()

    def forward(self, input_ids: Tensor, cache_position: Tensor) -> Tensor:
        return self.logits(input_ids, cache_position, keep=1)

    def logits(self, input_ids: Tensor, positions: Tensor, keep: int) -> Tensor:
        """The logits of the last `keep` positions, or of all for 0."""
        shown: AbstractContextManager[Any] = nullcontext((input_ids, {}))
        if self.images:
            shown = self.images.shown_to(self.model, input_ids, positions)
        with shown as (ids, ahead):
            if self.long_from is None:
                return self._run(ids, Call(self.state, positions, ahead), keep)
            both = self._run(ids.expand(2, -1), Call(self.state, positions, ahead), keep)
        return torch.where(positions[-1:] < self.long_from, both[:1], both[1:])

    def _run(self, input_ids: Tensor, call: Call, keep: int) -> Tensor:
        cache = (interfaces.WholeCache if self.convention.own_attention else interfaces.Cache)(self.model.config, call)
        given: dict[str, object] = {"position_ids": call.positions[None]} if self.convention.takes_positions else {}
        given |= {"output_hidden_states": True} if self.draft_head else {}
        outer = interfaces.current.set(cache)
        try:
            with recurrences.replaced_in(self.model):
                output = self.model(input_ids=input_ids, cache=cache, use_cache=True, logits_to_keep=keep, **given)
        finally:
            interfaces.current.reset(outer)
        if cache.is_used and not cache.stored:
            raise interfaces.NeedsOwnAttentionError
        if self.draft_head:
            self.draft_head.record(self.model, call, input_ids, output.hidden_states)
        call.finish()
        return output.logits[:, -keep:] if keep else output.logits  # Some models always give all.
