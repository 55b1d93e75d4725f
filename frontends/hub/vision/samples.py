"""The sample images that a model is checked on, and the form of encoder that they show it to need."""

import functools
from typing import Any

import torch
from torch import Tensor

from pomona.compile_specs.image_processor import GRID, PIXELS, ImageProcessor, Processed
from pomona.errors import PomonaError
from pomona.frontends.failures import reported_as
from pomona.frontends.hub.checkpoint import Pretrained, Processor
from pomona.frontends.hub.traceable import Limits, Trial, agree
from pomona.frontends.hub.vision import pixels
from pomona.frontends.hub.vision.encoder import ONE_SIZE, Encoder, dynamic_shapes
from pomona.frontends.hub.vision.reference import Reference

# The sizes of the images that a model is checked on. A narrow one makes few tiles.
_FOR_TILES, _FOR_GRIDS = [(384, 1536), (900, 280)], [(84, 140), (230, 120), (40, 70), (50, 400), (900, 700)]
_QUESTION = "What is in it?"


class Samples:
    """An encoder takes one tile, or the patches of a grid of any size, or all of an image of one fixed size."""

    def __init__(self, host: ImageProcessor, token_id: int, limits: Limits) -> None:
        self.host, self._token_id, self.is_fixed = host, token_id, limits.image_size is not None
        has_grid = GRID in host(pixels.sample_image(*_FOR_GRIDS[0])).outputs
        self._images = [pixels.sample_image(*size) for size in (_FOR_GRIDS if has_grid else _FOR_TILES)]
        self._processed = [host(each) for each in self._images]
        self._all_sizes = self._processed
        if has_grid:  # The model is run on the two that differ most, apart from the large one.
            ranked = sorted(zip(self._images[:-1], self._processed, strict=False), key=lambda x: self._tokens(x[1]))
            ends = ranked[0], ranked[-1]
            self._images, self._processed = [image for image, _ in ends], [processed for _, processed in ends]
        tile = None if has_grid else self._tile_size()
        if not (has_grid or tile or self.is_fixed):
            raise PomonaError(f"its encoder takes neither tiles of one size nor a grid of patches. {ONE_SIZE}")
        self.has_tiles = bool(tile) and not self.is_fixed
        self.setting = pixels.Setting.of(host, limits.image_size, tile)
        self._kwargs = self.setting.kwargs if self.is_fixed else {}
        if self.is_fixed:
            self._images = [self.setting.sample(seed) for seed in range(2)]
            self._processed = [self.setting.process(host, seed) for seed in range(2)]

    def _tile_size(self) -> tuple[int, int] | None:
        """If all tiles have one size and as many tokens."""
        found = set()
        for each in self._processed:
            if (stack := each.outputs.get(PIXELS)) is None or stack.ndim < 4 or stack.shape[-3] != 3:
                return None
            found.add((stack.shape[-2], stack.shape[-1], self._tokens(each) / stack.shape[:-3].numel()))
        height, width, tokens = found.pop()
        return (height, width) if not found and tokens.is_integer() else None

    def _tokens(self, processed: Processed) -> int:
        return int((processed.outputs["input_ids"] == self._token_id).sum())

    @functools.cached_property
    def _shown(self) -> list[Processed]:
        """Those that the model is run on. The tiles of one image are enough."""
        has_several = self.has_tiles and self._processed[0].outputs[PIXELS].shape[:-3].numel() > 1
        return self._processed[:1] if has_several else self._processed

    def prompt(self, processor: Processor) -> tuple[dict[str, Any], list[int]]:
        """The inputs that transformers makes for a question, and the ids that it puts before the template's."""
        for count in sorted({2, len(self._shown)}, reverse=True):
            inputs, text = self._asked(processor, self._images[:count])
            first, *rest = text.split(processor.image_token)
            if len(rest) != count:
                raise PomonaError(f"its chat template does not write {processor.image_token} once for each image")
            text = first + "".join(each.text + after for each, after in zip(self._processed, rest, strict=False))
            ours = processor.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids
            theirs = inputs["input_ids"][0].tolist()
            if theirs[-len(ours) :] != ours:
                raise PomonaError("its processor changes more of a prompt than the marker of each image")
        return inputs, theirs[: -len(ours)]

    def _asked(self, processor: Processor, images: list[Any]) -> tuple[dict[str, Any], str]:
        if not processor.chat_template:
            text = f"{processor.image_token}\n" * len(images) + _QUESTION
            return processor(text=[text], images=[images], return_tensors="pt", **self._kwargs), text
        parts = [*({"type": "image", "image": each} for each in images), {"type": "text", "text": _QUESTION}]
        render = functools.partial(processor.apply_chat_template, [{"role": "user", "content": parts}])
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "processor_kwargs": {**self._kwargs}}
        return render(add_generation_prompt=True, **options), render(add_generation_prompt=True)

    def require_same_positions(self, seen: Reference) -> None:
        """The engine adds up the offsets of each image alone."""
        if not seen.use.axes:
            return
        expected, shift = torch.zeros_like(seen.offsets[:, 1:]), torch.tensor(0, dtype=torch.int32)
        places = seen.is_image.nonzero()[:, 0].split([self._tokens(each) for each in self._shown])
        for processed, own in zip(self._shown, places, strict=True):
            offsets = self.host.rope_offsets(processed, self._token_id).int() + shift
            expected[own], expected[own[-1] + 1 :], shift = offsets[:-1], offsets[-1], offsets[-1]
        if not torch.equal(expected, seen.offsets[:, 1:]):
            raise PomonaError("its multimodal RoPE places an image's tokens in a way that depends on the prompt")

    def inputs(self, processed: Processed, names: list[str]) -> dict[str, Tensor]:
        found = processed.outputs if self.is_fixed else self.host.encoder_inputs(processed, self.has_tiles)
        return {name: found[name] for name in names}

    def encoder(self, model: Pretrained, seen: Reference) -> tuple[Encoder, list[str], list[Trial]]:
        """With the names of its inputs, and two calls with what the decoder got for them in transformers."""
        first, rows = self._processed[0], seen.embeddings[seen.is_image]
        if self.has_tiles:
            stack = first.outputs[PIXELS]
            # What the processor tells of each tile, such as that it is no padding.
            flags = {name: x[:1, :1] for name, x in first.outputs.items() if x.shape == stack.shape[:-3]}
            encoder, names = Encoder(model, flags if stack.ndim == 5 else {}, stack.ndim), [PIXELS]
            tiles = torch.cat([self.inputs(each, names)[PIXELS] for each in self._shown]).split(1)
            calls = [((tile,), own) for tile, own in zip(tiles, rows.chunk(len(tiles)), strict=True)]
        else:
            if self.is_fixed:
                names = pixels.varying_names([each.outputs for each in self._processed])
                encoder = Encoder(model, {k: v for k, v in first.outputs.items() if k not in names})
            else:
                encoder = Encoder(model, {})
                found = self.host.encoder_inputs(first, has_tiles=False)
                names = [each for each in found if each not in first.outputs or encoder.takes(each)]
            parts = zip(self._shown, rows.split([self._tokens(each) for each in self._shown]), strict=True)
            calls = [(tuple(self.inputs(each, names).values()), own) for each, own in parts]
        trials = [Trial(f"the {label} sample image", *calls[at]) for label, at in (("first", 0), ("last", -1))]
        with reported_as("its encoder fails on one image alone"):
            found_rows = encoder(model, dict(zip(names, trials[-1].inputs, strict=True)))
        if not agree(found_rows, calls[-1][1]):
            raise PomonaError("its decoder gets other embeddings than its encoder gives for one image alone")
        return encoder, names, trials

    def dynamic(self, names: list[str], most_tokens: int) -> tuple[dict[int, Any], ...]:
        if self.has_tiles or self.is_fixed:
            return tuple({} for _ in names)
        return dynamic_shapes([(self.inputs(each, names), self._tokens(each)) for each in self._all_sizes], most_tokens)
