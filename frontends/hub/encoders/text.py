"""Texts, as a model's tokenizer gives them."""

import contextlib
import inspect

import torch
from torch.export import Dim

from pomona.compile_specs.task import Setting
from pomona.errors import PomonaError
from pomona.frontends.hub.checkpoint import Pretrained, Processor, portable, read_tokenizer
from pomona.frontends.hub.encoders.feed import Feed, Inputs
from pomona.frontends.hub.traceable import Limits, random_ids
from pomona.frontends.quantization.loss import SAMPLE

INPUT, MASK, SEGMENTS = "input_ids", "attention_mask", "token_type_ids"
_EXAMPLE_TOKENS = 16


def feed(name: str, model: Pretrained, limits: Limits, batch: str) -> Feed:
    tokenizer = None
    with contextlib.suppress(PomonaError):  # Made-up tokens will do.
        tokenizer = read_tokenizer(name)
    return feed_of(model, tokenizer, limits, batch)


def feed_of(model: Pretrained, tokenizer: Processor | None, limits: Limits, batch: str = "batch") -> Feed:
    context, (rows, dims) = limits.context(most_tokens(model)), limits.batch(batch)
    example = sample(model, tokenizer, rows, min(_EXAMPLE_TOKENS, context))
    trials = {
        "padded pairs of texts": example,
        "a short pair": sample(model, tokenizer, 1, min(_EXAMPLE_TOKENS // 2, context)),
        "a long pair": sample(model, tokenizer, 1, context),  # Past any window of its attention.
    }
    shifts = "decoder_input_ids" in inspect.signature(model.forward).parameters  # As BART's heads do.
    dims[1] = Dim("tokens", min=3 if shifts else 1, max=context)
    settings: dict[str, Setting] = {"max_tokens": context}
    if tokenizer:
        settings |= {"pad_token_id": tokenizer.pad_token_id, "padding_side": tokenizer.padding_side}
    return Feed(example, dict.fromkeys(example, dims), trials, settings, portable(tokenizer))


def most_tokens(model: Pretrained) -> int | None:
    limit = getattr(_text_config(model), "max_position_embeddings", None)
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return limit - padding - 1 if limit and padding is not None else limit  # RoBERTa counts positions from there.


def takes_segments(model: Pretrained) -> bool:
    return getattr(model.config, "type_vocab_size", 0) > 1 and SEGMENTS in inspect.signature(model.forward).parameters


def _text_config(model: Pretrained) -> object:
    return getattr(model.config, "text_config", None) or model.config


def sample(model: Pretrained, tokenizer: Processor | None, rows: int, length: int) -> Inputs:
    """Pairs of texts, with the second row padded. They are in the order of `forward`'s inputs."""
    if tokenizer is None:
        ids = random_ids(getattr(model, "text_model", model), rows, length)
        inputs = {INPUT: ids, MASK: torch.ones_like(ids)}
        inputs[MASK][1:, -1:] = 0
        segments = (torch.arange(length) >= length // 2).long().repeat(rows, 1)
        return {**inputs, SEGMENTS: segments} if takes_segments(model) else inputs
    can_pad = tokenizer.pad_token is not None
    long = "What does the family grow?", SAMPLE * (length // 200 + 1)
    pairs = [long, ("Where?", "Here.") if can_pad else long][:rows]
    options = {"truncation": True, "max_length": length, "padding": can_pad}
    encoded = tokenizer(*map(list, zip(*pairs, strict=True)), return_tensors="pt", **options)
    if takes_segments(model):
        encoded.setdefault(SEGMENTS, torch.zeros_like(encoded[INPUT]))
    names = dict.fromkeys([*(each for each in (INPUT, MASK, SEGMENTS) if each in encoded), *encoded])
    return {key: encoded[key][:, :length].contiguous() for key in names}
