"""Drafters that are published beside a model, as draft heads: Gemma 4's assistants, and DFlash."""

from collections.abc import Sequence

import torch
import transformers
from torch import Tensor

from pomona.errors import PomonaError
from pomona.frontends.hub.checkpoint import Config, Pretrained, read_config
from pomona.frontends.hub.language import head
from pomona.frontends.hub.language.state import Call, Span
from pomona.frontends.hub.weights import Checkpoint
from pomona.frontends.locations import Source


class Assistant(head.DraftHead):
    """Gemma 4's. It has no keys of its own, but attends to those of the model's last layer of each kind."""

    length = 4

    def __init__(self, drafter: Pretrained) -> None:
        super().__init__()
        self.drafter = drafter
        drafter.model.config._attn_implementation = head.ATTENTION

    @staticmethod
    def model_width(config: Config) -> int:
        return config.backbone_hidden_size

    def record(self, model: Pretrained, call: Call, input_ids: Tensor, hidden_states: Sequence[Tensor]) -> None:
        head.keep_hidden(call, hidden_states[-1])

    def draft(self, model: Pretrained, call: Call, token: Tensor) -> tuple[Tensor, Tensor]:
        drafter, window = self.drafter, self.drafter.model.config.sliding_window
        seen = {
            "full_attention": call.earlier_keys(Span()),
            "sliding_attention": call.earlier_keys(Span(model.config.get_text_config().sliding_window), window + 1),
        }
        hidden, steps = head.hidden_before(call), []
        for _ in range(self.length):
            last = drafter.model(
                inputs_embeds=drafter.pre_projection(torch.cat([model.get_input_embeddings()(token), hidden], -1)),
                attention_mask={kind: lambda key, value, found=found: found for kind, found in seen.items()},
                position_ids=call.positions[None],
                shared_kv_states={kind: found[:2] for kind, found in seen.items()},
                use_cache=False,
            ).last_hidden_state
            steps.append(self._likeliest(last))
            token, hidden = steps[-1][0], drafter.post_projection(last)
        return head.chain(steps)

    def _likeliest(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The small assistants score only the tokens of the likeliest clusters."""
        if (clusters := self.drafter.masked_embedding) is None:
            return head.likeliest(self.drafter.lm_head(hidden))
        chosen = clusters.centroids(hidden[0, 0]).topk(clusters.centroid_intermediate_top_k).indices
        tokens = clusters.token_ordering.view(clusters.num_centroids, -1)[chosen].flatten()
        place, probability = head.likeliest(hidden @ torch.embedding(self.drafter.lm_head.weight, tokens).T)
        return tokens[place], probability


class DFlash(head.DraftHead):
    """It drafts a block in one pass, from mask tokens. Its keys for the text come from the model's hidden states."""

    def __init__(self, drafter: Pretrained) -> None:
        super().__init__()
        self.drafter, self.length = drafter, drafter.config.block_size - 1
        drafter.config._attn_implementation = head.ATTENTION

    @staticmethod
    def model_width(config: Config) -> int:
        return config.hidden_size

    def record(self, model: Pretrained, call: Call, input_ids: Tensor, hidden_states: Sequence[Tensor]) -> None:
        """Each attention gets one dummy query, after the text. Its result is not used, so lowering drops it."""
        drafter, positions = self.drafter, call.positions
        text = drafter.encoder(torch.cat([hidden_states[i + 1] for i in drafter.config.target_layer_ids], -1))
        rotary = drafter.rotary_emb(text, torch.cat([positions, positions[-1:]])[None])
        for index, layer in enumerate(drafter.layers):
            source = head.cached(call, index, positions, 0, positions[-1:])
            layer.self_attn(torch.zeros_like(text[:, :1]), text, rotary, _without(source, slice(None, -1)))

    def draft(self, model: Pretrained, call: Call, token: Tensor) -> tuple[Tensor, Tensor]:
        """The layers insist on new text, so they get one dummy row of it."""
        drafter, config = self.drafter, self.drafter.config
        hidden = head.embedded(model, torch.cat([token, token.new_full((1, self.length), config.mask_token_id)], 1))
        positions = call.positions + torch.arange(config.block_size)
        text = torch.zeros_like(hidden[:, :1])
        rotary = drafter.rotary_emb(hidden, torch.cat([call.positions, positions])[None])
        for index, layer in enumerate(drafter.layers):
            reach = config.sliding_window if layer.self_attn.is_sliding else call.state.context
            last = torch.minimum(positions + reach, positions[-1:])
            source = head.cached(call, index, positions, positions - reach, last)
            hidden = layer(hidden, text, rotary, _without(source, slice(1, None)))
        return head.likeliest(model.get_output_embeddings()(drafter.norm(hidden[:, 1:])))


def _without(source: head.KeySource, kept: slice) -> head.KeySource:
    return lambda key, value: source(key[:, :, kept], value[:, :, kept])


# By model type, with the drafter's class in transformers.
_KINDS: dict[str, tuple[type[Assistant] | type[DFlash], str]] = {
    "gemma4_assistant": (Assistant, "Gemma4AssistantForCausalLM"),
    "gemma4_unified_assistant": (Assistant, "Gemma4UnifiedAssistantForCausalLM"),
    "muse_glimmer_assistant": (DFlash, "MuseGlimmerAssistantModel"),
}


def load(name: str, model: Pretrained) -> head.DraftHead:
    config = read_config(name)
    if config.model_type not in _KINDS:
        raise PomonaError(
            f"{name} is a {config.model_type}, and a draft head has to be one of {', '.join(_KINDS)}. To draft with a "
            "whole small model, export it too, and give its file to --draft."
        )
    kind, architecture = _KINDS[config.model_type]
    own, wanted = model.config.get_text_config(decoder=True).hidden_size, kind.model_width(config)
    if own != wanted:
        raise PomonaError(f"{name} drafts for a model with a hidden size of {wanted}, and this one has {own}.")
    known = len(model.get_input_embeddings().weight)
    if (drafted := getattr(config.get_text_config(), "vocab_size", known)) > known:
        raise PomonaError(f"{name} drafts from {drafted} tokens, and this model has only {known}.")
    checkpoint = Checkpoint(Source.of(name), name, config)
    drafter, missing = checkpoint.load(getattr(transformers, architecture), model.dtype, is_lossy=False)
    if missing:
        raise PomonaError(f"{name} lacks {len(missing)} weight(s), such as {missing[0]}.")
    return kind(drafter)
