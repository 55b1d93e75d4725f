"""Run a model in transformers on its own processor's inputs, and see what its decoder is given for the images."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from pomona.errors import PomonaError
from pomona.frontends.hub.checkpoint import Pretrained
from pomona.frontends.hub.language.window import ImageUse

_ADDED = "deepstack_visual_embeds"
# Gemma's inputs for each layer follow from the ids, so the decoder has them too.
_KNOWN = {"inputs_embeds", "position_ids", "attention_mask", "per_layer_inputs", "visual_pos_masks", _ADDED}
_LAYER_TYPES = ("full_attention", "sliding_attention")


@dataclass(frozen=True)
class Reference:
    """Each tensor has a row for each token of the prompt."""

    use: ImageUse
    ids: Tensor
    embeddings: Tensor  # As `stage_images` takes them,
    offsets: Tensor  # and so are these.
    logits: Tensor

    @property
    def is_image(self) -> Tensor:
        return self.ids == self.use.token_id


def observe(model: Pretrained, inputs: Mapping[str, Any], token_id: int) -> Reference:
    """It raises for a model that does more with an image than the state of `ImageWindow` can hold."""
    ids, decoder, table = inputs["input_ids"], model.get_decoder(), model.get_input_embeddings()
    given: dict[str, Any] = {}
    lookups: list[tuple[Tensor, Tensor]] = []

    def note_lookup(module: nn.Module, args: tuple[Tensor], output: Tensor) -> None:
        if args[0].shape == ids.shape:
            lookups.append((args[0][0].clone(), output[0].clone()))

    with (
        decoder.register_forward_pre_hook(lambda module, args, kwargs: given.update(kwargs), with_kwargs=True),
        table.register_forward_hook(note_lookup),
    ):
        logits = model(**inputs, use_cache=False).logits[0]
    named = inspect.signature(decoder.forward).parameters
    if others := [name for name in given.keys() & named.keys() - _KNOWN if _has_tensors(given[name])]:
        raise PomonaError(f"its decoder takes {', '.join(sorted(others))}, and not only the images' embeddings")
    is_image, embeddings = ids[0] == token_id, given.get("inputs_embeds")
    if embeddings is None or embeddings.shape[:2] != ids.shape or not lookups or not is_image.any():
        raise PomonaError("its decoder does not take the images' embeddings in place of placeholder tokens")
    looked_up, text = lookups[0]
    if not torch.equal(embeddings[0, ~is_image], text[~is_image]):
        raise PomonaError("it changes the embeddings of other tokens than the images' placeholders")

    added = [torch.zeros_like(text).index_put((is_image,), each) for each in given.get(_ADDED) or ()]
    rope, steps = given.get("position_ids"), torch.arange(len(is_image))
    rope = (rope[:, 0] - steps).T if rope is not None and rope.ndim == 3 else steps.new_zeros(len(steps), 0)
    ahead, bidirectional = _attention_ahead(given.get("attention_mask"), is_image)
    use = ImageUse(token_id, int(looked_up[is_image][0]), len(added), rope.shape[1], bidirectional)
    offsets = torch.cat([ahead[:, None], rope], 1).int()
    return Reference(use, ids[0], torch.cat([embeddings[0], *added], -1), offsets, logits)


def _has_tensors(value: object) -> bool:
    return any(isinstance(each, Tensor) for each in tree_leaves(value))


def _attention_ahead(masks: Any, is_image: Tensor) -> tuple[Tensor, tuple[str, ...]]:
    """How many later tokens each token attends to, and the types of layer in which it does."""
    runs = torch.where(is_image, (~is_image).cumsum(0), -1)
    within_images = ((runs[:, None] == runs) & is_image).triu(1)
    types = []
    for kind, mask in (masks if isinstance(masks, dict) else dict.fromkeys(_LAYER_TYPES, masks)).items():
        if not isinstance(mask, Tensor) or mask.ndim != 4:
            continue
        later = (mask[0, 0] if mask.dtype == torch.bool else mask[0, 0] == 0).triu(1)
        if later.any() and not (kind in _LAYER_TYPES and torch.equal(later, within_images)):
            raise PomonaError("its prompt attends in both directions, and not just within each image")
        types += [kind] if later.any() else []
    return within_images.sum(1) * bool(types), tuple(types)
