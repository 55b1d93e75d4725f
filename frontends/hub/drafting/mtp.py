"""A checkpoint's own multi-token prediction (MTP) layers as a draft head."""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_layers import MtpModel
from transformers.modeling_utils import LoadStateDictConfig
from transformers.utils import ContextManagers

from pomona.errors import PomonaError
from pomona.frontends.hub.checkpoint import Config, Pretrained
from pomona.frontends.hub.language import head
from pomona.frontends.hub.language.state import Call

_LEAST_LENGTH = 2  # A single layer also reads its own output, for a second token. Each takes the whole output head.


def layer_count(config: Config) -> int:
    """Qwen3.5 has a setting of its own, which transformers ignores."""
    text = config.get_text_config(decoder=True)
    return getattr(text, "num_mtp_layers", None) or getattr(text, "mtp_num_hidden_layers", None) or 0


def stored_names(config: Config, names: Iterable[str]) -> list[str]:
    """Those of a checkpoint's tensors that belong to the layers: under `mtp`, or numbered on from the model's own."""
    if not layer_count(config):
        return []
    first = config.get_text_config(decoder=True).num_hidden_layers
    numbers = "|".join(str(first + each) for each in range(layer_count(config)))
    return [name for name in names if re.search(rf"(^|\.)(mtp[._]|layers\.({numbers})\.)", name)]


def load(model: Pretrained, tensors: Mapping[str, Tensor]) -> "MtpHead":
    """transformers builds the layers and maps the names. `tensors` are those of `stored_names`."""
    owner, count = copy.copy(model), layer_count(model.config)
    owner.config = config = copy.deepcopy(model.config.get_text_config(decoder=True))
    if not getattr(config, "num_mtp_layers", None):
        config.num_mtp_layers, config.mtp_layer_types = count, ["full_attention"] * count
    with ContextManagers(MtpModel.get_init_context(model.dtype, False, False, None)):
        built: Pretrained = MtpModel(owner, count)
    shared = getattr(model, "_keys_shared_with_mtp", ())
    also = {name: each for name, each in model.named_parameters() if any(re.search(key, name) for key in shared)}
    built.embed_tokens = built.shared_head = built.rotary_emb = None  # So that no copy of theirs replaces the model's.
    settings = LoadStateDictConfig(weight_mapping=built.get_weight_conversions(owner), dtype=model.dtype)
    found, _ = convert_and_load_state_dict_in_model(built, {**tensors, **also}, settings)
    if found.missing_keys:
        raise PomonaError(f"It lacks {len(found.missing_keys)} weight(s), such as {min(found.missing_keys)}.")
    built.config._attn_implementation = head.ATTENTION
    return MtpHead(built).eval()


class MtpHead(head.DraftHead):
    """At each position, a layer reads the token there, and the output of the layer before it one position earlier.

    So every forward pass fills the layers' KV caches. For the last layer that takes only the keys' and values' matmuls.
    """

    def __init__(self, built: MtpModel) -> None:
        super().__init__()
        self.built, self.length = built, max(len(built.layers), _LEAST_LENGTH)

    def record(self, model: Pretrained, call: Call, input_ids: Tensor, hidden_states: Sequence[Tensor]) -> None:
        hidden, embeddings = hidden_states[-1], head.embedded(model, input_ids)
        for index in range(len(self.built.layers)):
            shifted = torch.cat([head.hidden_before(call, index, hidden), hidden], 1).index_select(1, call.steps)
            head.keep_hidden(call, hidden, index)
            hidden = self._run(model, call, index, embeddings, shifted, call.positions)

    def draft(self, model: Pretrained, call: Call, token: Tensor) -> tuple[Tensor, Tensor]:
        count, steps = len(self.built.layers), []
        inputs = [head.hidden_before(call, index) for index in range(count)]
        for step in range(self.length):
            embedding, due = head.embedded(model, token), min(step, count - 1)
            outputs = [
                self._run(model, call, index, embedding, inputs[index - due], call.positions + step)
                for index in range(due, count)
            ]
            scale = getattr(self.built.config, "logits_mup_width_multiplier", None) or 1
            logits = model.get_output_embeddings()(outputs[0] / scale)
            steps.append(head.likeliest(logits[..., : getattr(self.built.config, "unpadded_vocab_size", None)]))
            token, inputs = steps[-1][0], outputs
        return head.chain(steps)

    def _run(
        self, model: Pretrained, call: Call, index: int, embeddings: Tensor, hidden: Tensor, positions: Tensor
    ) -> Tensor:
        config, rotary = self.built.config, getattr(model.get_decoder(), "rotary_emb", None)
        kind = (getattr(config, "layer_types", None) or ["full_attention"] * (index + 1))[index]
        if kind not in ("full_attention", "sliding_attention"):
            raise PomonaError(f"Its layer {index} has {kind}, which a draft head has no state for.")
        first = positions.clamp(max=index + 1)  # A layer has no input for the positions before that.
        if kind == "sliding_attention":
            first = torch.maximum(first, positions - (config.sliding_window - 1))
        by_kind = {"layer_type": kind} if self.built.has_per_layer_rope else {}
        result = self.built.layers[index](
            embeddings,
            hidden,
            position_embeddings=rotary and rotary(embeddings, position_ids=positions[None], **by_kind),
            attention_mask=head.cached(call, index, positions, first, positions),
            position_ids=positions[None],
            cache=None,
        )
        return self.built.shared_post_norm(result) if self.built.use_shared_post_norm else result
