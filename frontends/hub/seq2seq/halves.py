"""An encoder-decoder model as two modules on the same weights and state."""

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from pomona.frontends.hub.checkpoint import Pretrained
from pomona.frontends.hub.language.interfaces import WholeCache
from pomona.frontends.hub.language.state import Call, Span, State

_NAMES = ("key_cache", "value_cache")


class Half(nn.Module):
    """`state` has the decoder's own keys and values, and `source` those that it attends across to."""

    def __init__(self, model: Pretrained, state: State, source: State) -> None:
        super().__init__()
        self.model, self.state, self.source = model, state, source

    def _keep(self, hidden: Tensor) -> None:
        """One step of the decoder makes the keys and values of the encoder's states. The trace drops the rest of it."""
        step = self.model(
            encoder_outputs=BaseModelOutput(hidden),
            decoder_input_ids=torch.zeros(1, 1, dtype=torch.int64),
            use_cache=True,
        )
        count = hidden.shape[1]
        for index, layer in enumerate(step.cache.cross_attention_cache.layers):
            for name, new in zip(_NAMES, (layer.keys, layer.values), strict=True):
                kept = self.source.layer(index).buffer(name, new, self.source.context)
                if isinstance(count, int) and count == self.source.context:
                    kept.copy_(new)
                else:
                    kept.index_copy_(-2, torch.arange(count), new)
        self.state.cursor.buffer("length", torch.zeros(1, dtype=torch.int32)).zero_()  # No earlier answer holds.


class TextEncoder(Half):
    """Takes int64 [1, n], and only writes the state."""

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> None:
        shown = attention_mask[0] != 0
        last = shown.sum(0, keepdim=True, dtype=torch.int32) - 1
        is_sound = (shown == (torch.arange(shown.shape[0], dtype=torch.int32) <= last)) & (last >= 0)
        torch.ops.aten._assert_async.msg(
            is_sound.all(), "attention_mask has to show a token, and may hide only the last ones."
        )
        self.source.cursor.buffer("last", last).copy_(last)
        self._keep(self.model.get_encoder()(input_ids=input_ids, attention_mask=attention_mask)[0])


class SpeechEncoder(Half):
    """Takes the features of one window, and only writes the state."""

    def forward(self, input_features: Tensor) -> None:
        self._keep(self.model.get_encoder()(input_features)[0])


class Decoder(Half):
    """It is called as a causal language model is. An encoder has to have made the buffers of `source`."""

    def forward(self, input_ids: Tensor, cache_position: Tensor) -> Tensor:
        call, crossed = Call(self.state, cache_position), transformers.DynamicCache()
        for layer in self.source.layers.values():
            crossed.layers.append(kept := transformers.DynamicLayer())
            kept.keys, kept.values, kept.is_initialized = *(getattr(layer, name) for name in _NAMES), True
        masks = {"decoder_attention_mask": self._mask(call.store(Span()).mask(0))}
        if (last := getattr(self.source.cursor, "last", None)) is not None:
            slots = torch.arange(self.source.context, dtype=torch.int32)
            masks["attention_mask"] = self._mask(slots <= last[:, None])
        # The model only looks at the shape of these, as it finds their keys and values in the cache.
        width = self.model.get_encoder().config.hidden_size
        unread = torch.zeros(1, 1, 1, dtype=self.model.dtype).expand(1, self.source.context, width)
        logits = self.model(
            encoder_outputs=BaseModelOutput(unread),
            decoder_input_ids=input_ids,
            cache=transformers.EncoderDecoderCache(WholeCache(self.model.config, call), crossed),
            use_cache=True,
            **masks,
        ).logits
        call.finish()
        return logits[:, -1:]

    def _mask(self, shown: Tensor) -> Tensor:
        """transformers hands a mask with four axes to attention as it is."""
        if self.model.config._attn_implementation == "sdpa":
            return shown[None, None]
        return torch.where(shown, 0, torch.finfo(self.model.dtype).min).to(self.model.dtype)[None, None]
