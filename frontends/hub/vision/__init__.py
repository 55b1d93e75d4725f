"""A model that answers questions about images: its language model, and the methods that bring images to it."""

import functools
import itertools
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from pomona.compile_specs.image_processor import GRID, PIXELS, ImageProcessor, Processed, files_of
from pomona.compile_specs.task import ENCODE_IMAGE, PREPARE_IMAGE, STAGE_IMAGES, STAGED_TOKEN, Vision
from pomona.errors import PomonaError
from pomona.frontends.failures import reported_as
from pomona.frontends.hub import language
from pomona.frontends.hub.checkpoint import Pretrained, Processor
from pomona.frontends.hub.language.window import ImageWindow
from pomona.frontends.hub.traceable import Limits, Traceable, Trial, agree, require_faithful
from pomona.frontends.hub.vision import pixels
from pomona.frontends.hub.vision.encoder import ONE_SIZE, Encoder, dynamic_shapes
from pomona.frontends.hub.vision.reference import Reference, observe

# The sizes of the images that a model is checked on. A narrow one makes few tiles.
_FOR_TILES, _FOR_GRIDS = [(384, 1536), (900, 280)], [(84, 140), (230, 120), (40, 70), (50, 400), (900, 700)]
_QUESTION = "What is in it?"


def prepare(name: str, model: Pretrained, limits: Limits) -> Traceable:
    limits.require_use(name, text=True, images=True)
    with reported_as("its processor cannot be loaded"):
        processor = transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
    token_id = getattr(model.config, "image_token_id", getattr(processor, "image_token_id", None))
    if token_id is None or not getattr(processor, "image_token", None) or not hasattr(model, "get_image_features"):
        raise PomonaError("it does not put the features of an image encoder in place of placeholder tokens")
    files = files_of(processor, model.config)
    with reported_as("its processor fails on a sample image"):
        samples = _Samples(ImageProcessor(files, processor.tokenizer.backend_tokenizer.to_str()), token_id, limits)
        inputs, chat_prefix = samples.prompt(processor)
    with reported_as("it fails on a sample image"):
        seen = observe(model, inputs, token_id)
    samples.require_same_positions(seen)
    encoder, names, trials = samples.encoder(model, seen)

    processor.tokenizer.chat_template = processor.chat_template or processor.tokenizer.chat_template
    text = language.prepare(name, model, replace(limits, image_size=None), processor.tokenizer, seen.use)
    assert text.decoding
    assert text.tokenizer
    window: ImageWindow = text.module.images  # type: ignore[assignment]
    staging, answers = _decoder_trials(seen, len(window.embeddings), language.trial_length(model, text.decoding.chunk))
    if seen.use.axes:  # What is staged for the images would move the positions of a text.
        require_faithful(name, text.module, text.trials)
    fixed = samples.setting.process(samples.host)
    vision = Vision(
        token_id,
        processor.image_token,
        str(window.embeddings.dtype).removeprefix("torch."),
        width=window.embeddings.shape[1],
        window=len(window.embeddings),
        axes=seen.use.axes,
        has_tiles=samples.has_tiles,
        bidirectional=[*seen.use.bidirectional],
        resizing=samples.setting.resizing,
        processor_kwargs=samples.setting.kwargs,
        text=fixed.text,
        offsets=samples.host.rope_offsets(fixed, token_id).flatten().tolist() if seen.use.axes else [],
        chat_prefix=chat_prefix,
    )
    prepared = [samples.inputs(samples.setting.process(samples.host, seed), names) for seed in range(2)]
    earlier = {
        PREPARE_IMAGE: pixels.traceable(samples.host, samples.setting, prepared),
        ENCODE_IMAGE: encoder.traceable(trials, names, samples.dynamic(names, text.decoding.context)),
        STAGE_IMAGES: Traceable(_Staging(window), staging.inputs, ({}, {}, {}), [staging]),
    }
    return replace(
        text,
        trials=answers if seen.use.axes else [*text.trials, *answers],
        tokenizer=replace(text.tokenizer, processor_files={} if samples.is_fixed else files),
        earlier=earlier,
        vision=vision,
    )


class _Staging(nn.Module):
    """The window has the same name here as in the language model, so the two methods share its buffers."""

    def __init__(self, images: ImageWindow) -> None:
        super().__init__()
        self.images = images

    def forward(self, embeddings: Tensor, offsets: Tensor, first: Tensor) -> Tensor:
        return self.images(embeddings, offsets, first)


class _Samples:
    """Two images as they are prepared for a file, and which of the three forms of encoder they call for.

    That takes a tile, or the patches of a grid of any size, or else all of an image of one fixed size.
    """

    def __init__(self, host: ImageProcessor, token_id: int, limits: Limits) -> None:
        self.host, self._token_id, self.is_fixed = host, token_id, limits.image_size is not None
        has_grid = GRID in host(pixels.sample_image(*_FOR_GRIDS[0])).outputs
        self._images = [pixels.sample_image(*size) for size in (_FOR_GRIDS if has_grid else _FOR_TILES)]
        self._processed = [host(each) for each in self._images]
        self._all_sizes = self._processed
        if has_grid:  # The model is run on the two that differ most, apart from the large one.
            ranked = sorted(zip(self._images[:-1], self._processed, strict=False), key=lambda x: self._tokens(x[1]))
            self._images, self._processed = map(list, zip(ranked[0], ranked[-1], strict=True))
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
        stack = self._processed[0].outputs.get(PIXELS)
        return self._processed[:1] if self.has_tiles and stack.shape[:-3].numel() > 1 else self._processed  # type: ignore[union-attr]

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
        expected, shift = torch.zeros_like(seen.offsets[:, 1:]), 0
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
            encoder, names = Encoder(model, {}, first.outputs[PIXELS].ndim), [PIXELS]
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


def _decoder_trials(seen: Reference, window: int, call_length: int) -> tuple[Trial, list[Trial]]:
    """One call of `stage_images`, and those of `forward` over as much of the prompt as that serves."""
    reaches = torch.arange(len(seen.ids)) + seen.offsets[:, 0]
    ends = [at + 1 for at in range(min(window, len(seen.ids))) if reaches[at] == at]
    if not seen.is_image[: ends[-1]].any():
        raise PomonaError(f"an image does not fit into a call of {window} tokens. Give a larger --max-context")
    rows = torch.arange(window).clamp(max=len(seen.ids) - 1)
    staged = seen.embeddings[rows], seen.offsets[rows], torch.zeros(1, dtype=torch.int32)
    staging = Trial("the embeddings of the sample images", staged, staged[2] + window)
    ids, cuts = torch.where(seen.is_image, STAGED_TOKEN, seen.ids)[None], [0]
    for end in ends:
        if end - cuts[-1] >= call_length or end in ends[-2:]:
            cuts.append(end)
    return staging, [
        Trial(f"token {stop} of a question about images", (ids[:, start:stop], torch.arange(start, stop)), expected)
        for start, stop in itertools.pairwise(cuts)
        for expected in [seen.logits[None, stop - 1 : stop].clone()]
    ]
