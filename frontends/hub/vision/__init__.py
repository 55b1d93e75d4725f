"""A model that answers questions about images: its language model, and the methods that bring images to it."""

import itertools
from dataclasses import replace

import torch
import transformers
from torch import Tensor, nn

from pomona.compile_specs.image_processor import ImageProcessor, files_of
from pomona.compile_specs.task import ENCODE_IMAGE, PREPARE_IMAGE, STAGE_IMAGES, STAGED_TOKEN, Vision
from pomona.errors import PomonaError
from pomona.frontends.failures import reported_as
from pomona.frontends.hub import language
from pomona.frontends.hub.checkpoint import Pretrained
from pomona.frontends.hub.language.window import ImageWindow
from pomona.frontends.hub.traceable import Limits, Traceable, Trial, require_faithful
from pomona.frontends.hub.vision import pixels
from pomona.frontends.hub.vision.reference import Reference, observe
from pomona.frontends.hub.vision.samples import Samples


def prepare(name: str, model: Pretrained, limits: Limits) -> Traceable:
    limits.require_use(name, text=True, images=True)
    with reported_as("its processor cannot be loaded"):
        processor = transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
    token_id = getattr(model.config, "image_token_id", getattr(processor, "image_token_id", None))
    has_encoder = any(hasattr(each, "get_image_features") for each in (model, model.base_model))
    if token_id is None or not getattr(processor, "image_token", None) or not has_encoder:
        raise PomonaError("it does not put the features of an image encoder in place of placeholder tokens")
    files = files_of(processor, model.config)
    with reported_as("its processor fails on a sample image"):
        samples = Samples(ImageProcessor(files, processor.tokenizer.backend_tokenizer.to_str()), token_id, limits)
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
    answers = []
    for start, stop in itertools.pairwise(cuts):
        inputs, logits = (ids[:, start:stop], torch.arange(start, stop)), seen.logits[None, stop - 1 : stop].clone()
        answers.append(Trial(f"token {stop} of a question about images", inputs, logits))
    return staging, answers
