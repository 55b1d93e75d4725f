"""A model that is called once, as a `forward` that takes what its processors give and returns what it returns."""

import contextlib
import functools
import inspect
import itertools
import re
from collections.abc import Callable

import torch
import transformers
from torch import nn

from pomona.errors import PomonaError
from pomona.frontends.hub import patches, rotary
from pomona.frontends.hub.checkpoint import Pretrained
from pomona.frontends.hub.encoders import audio, images, sizes, text
from pomona.frontends.hub.encoders.feed import Dims, Feed, Inputs
from pomona.frontends.hub.traceable import ByName, Limits, Results, Traceable, Trial, agree, results

_FEEDS = {text.INPUT: text.feed, images.INPUT: images.feed, **dict.fromkeys(audio.INPUTS, audio.feed)}
# Parameters that tell nothing more about a text: for training, for decoding, or derived from its tokens.
_NO_INPUTS = re.compile(
    r"(position|start|end)_(ids|positions)|inputs_embeds|.*labels?|(en|de)coder_.*|(head|attention)_mask|token_type_ids"
    r"|past_key_values|(use_)?cache(_position)?|logits_to_keep|output_.*|return_.*|interpolate_pos_encoding|args|kwargs"
)


def is_headless(model: Pretrained) -> bool:
    return type(model) is transformers.MODEL_MAPPING.get(type(model.config), None)


def prepare(name: str, model: Pretrained, limits: Limits) -> Traceable:
    taken = inspect.signature(model.forward).parameters
    kinds = list(dict.fromkeys(feed for key, feed in _FEEDS.items() if key in taken))
    if not kinds:
        raise PomonaError(
            f"{name} takes neither text, images nor audio. Export it with torch.export, and give the .pt2."
        )
    limits.require_use(name, text.feed in kinds, images.feed in kinds, audio.feed in kinds)
    # CLIP takes any number of pictures with any number of texts.
    feeds = [feed(name, model, limits, f"batch{place or ''}") for place, feed in enumerate(kinds)]
    given = [key for feed in feeds for key in feed.example]
    # Models of images and sound have many switches. Their further inputs, such as SAM's points, are named alike.
    is_input = (lambda key: not _NO_INPUTS.fullmatch(key)) if text.feed in kinds else re.compile("input_").match
    if others := [key for key in taken if key not in given and is_input(key)]:
        raise PomonaError(
            f"{name} also takes {', '.join(others)}, which would be lost. Export it with torch.export, "
            "and give the .pt2."
        )
    model.config.use_cache = False
    return traceable(model, _call, model, feeds)


def traceable(
    module: nn.Module, call: Callable[[Pretrained, Inputs], Results], model: Pretrained, feeds: list[Feed]
) -> Traceable:
    """`call` runs `module`, which is or holds `model`."""
    example = {key: value for feed in feeds for key, value in feed.example.items()}
    trials = []
    for parts in itertools.product(*(feed.trials.items() for feed in feeds)):
        inputs = {key: value for _, part in parts for key, value in part.items()}
        label = " with ".join(label for label, _ in parts)
        trials.append(Trial(label, tuple(inputs[key] for key in example), call(module, inputs)))
    optional = []
    if text.SEGMENTS in example:
        plain = {key: value for key, value in example.items() if key != text.SEGMENTS}
        if agree(call(module, {**plain, text.SEGMENTS: torch.zeros_like(example[text.INPUT])}), call(module, plain)):
            optional.append(text.SEGMENTS)
    dynamic = {key: dims for feed in feeds for key, dims in feed.dynamic.items()}
    if text.INPUT in example:
        rotary.fix_frequencies(model, dynamic[text.INPUT][1].max)
    steady = None
    if images.INPUT in example:
        patches.always_interpolate(model)
        dynamic, steady = _with_usable_sides(functools.partial(call, module), example, dynamic, trials)
    return Traceable(
        ByName.of(module, list(example), call),
        tuple(example.values()),
        tuple(dynamic.values()),
        trials,
        feeds[0].tokenizer,
        tuple(optional),
        steady=tuple(steady.values()) if steady else None,
        labels=feeds[0].labels,
        preprocessing={key: value for feed in feeds for key, value in feed.settings.items()},
    )


def _with_usable_sides(
    call: Callable[[Inputs], Results], example: Inputs, dynamic: Dims, trials: list[Trial]
) -> tuple[Dims, Dims | None]:
    """The dimensions to trace with, and those to use if that fails. A processor that varies a size leaves no choice."""
    place, size = list(example).index(images.INPUT), example[images.INPUT].shape[-2:]
    steady = {key: images.without_sides(value, dynamic[key], size) for key, value in example.items()}
    if steady == dynamic or any(each.inputs[place].shape[-2:] != size for each in trials):
        return dynamic, None
    usual = dict(zip(example, trials[0].inputs, strict=True))
    odd = images.resized(usual, (size[0] + 35, size[1] + 70))
    return (dynamic, steady) if sizes.takes_one_path(lambda: call(usual), lambda: call(odd)) else (steady, None)


def _call(model: Pretrained, inputs: Inputs) -> Results:
    if text.MASK in inputs and text.INPUT not in inputs:  # Its sum is a length, which now provably fits 32 bits.
        inputs = {**inputs, text.MASK: (inputs[text.MASK] != 0).to(inputs[text.MASK].dtype)}
    is_open = images.INPUT in inputs and not isinstance(inputs[images.INPUT].shape[-1], int)
    with patches.symbolic_ints(model) if is_open else contextlib.nullcontext():
        output = model(**inputs, return_dict=True)
    # A text encoder with no head stands for its last hidden state. Its pooler is a leftover of pretraining.
    if is_headless(model) and text.INPUT in inputs and "last_hidden_state" in output:
        output = type(output)(**{name: value for name, value in output.items() if name != "pooler_output"})
    return results(output)
