"""A text encoder, with whatever head it has, as a `forward` that takes what its tokenizer gives."""

import contextlib
import inspect
import re

import torch
import transformers
from torch import Tensor, nn
from torch.export import Dim

from pomona.errors import PomonaError
from pomona.frontends.hub import rotary
from pomona.frontends.hub.checkpoint import Pretrained, Processor, read_tokenizer
from pomona.frontends.hub.traceable import Limits, Results, Traceable, Trial, agree, random_ids, results
from pomona.frontends.quantization.loss import SAMPLE

_SEGMENTS = "token_type_ids"
_INPUTS = ("input_ids", "attention_mask", _SEGMENTS)
# Parameters that tell nothing more about the text: for training, for decoding, or derived from the inputs above.
_NO_INPUTS = re.compile(
    r"(position|start|end)_(ids|positions)|inputs_embeds|.*labels?|encoder_(hidden_states|attention_mask)|head_mask"
    r"|past_key_values|(use_)?cache(_position)?|logits_to_keep|output_.*|return_.*|args|kwargs"
)
_EXAMPLE_TOKENS = 16

Inputs = dict[str, Tensor]


class TextModel(nn.Module):
    def __init__(self, model: Pretrained) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Results:
        segments = {} if token_type_ids is None else {_SEGMENTS: token_type_ids}
        return _call(self.model, {"input_ids": input_ids, "attention_mask": attention_mask, **segments})


def is_headless(model: Pretrained) -> bool:
    """Such a model stands for its last hidden state. Its pooler is a leftover of pretraining, and often not stored."""
    return type(model) is transformers.MODEL_MAPPING.get(type(model.config), None)


def _call(model: Pretrained, inputs: Inputs) -> Results:
    output = model(**inputs, return_dict=True)
    if is_headless(model) and "last_hidden_state" in output:
        output = type(output)(**{name: value for name, value in output.items() if name != "pooler_output"})
    return results(output)


def prepare(name: str, model: Pretrained, limits: Limits) -> Traceable:
    context, (rows, dims) = limits.context(_most_tokens(model)), limits.batch()
    model.config.use_cache = False
    tokenizer = None
    with contextlib.suppress(PomonaError):  # The file does not hold it, so made-up tokens will do.
        tokenizer = read_tokenizer(name)
    names = _input_names(name, model, tokenizer)
    example = _sample(model, tokenizer, rows, min(_EXAMPLE_TOKENS, context))
    samples = {
        "padded pairs of texts": example,
        "a short pair": _sample(model, tokenizer, 1, min(_EXAMPLE_TOKENS // 2, context)),
        "a long pair": _sample(model, tokenizer, 1, context),  # Past any window of its attention.
    }
    trials = [Trial(label, _ordered(each, names), _call(model, each)) for label, each in samples.items()]
    plain = {key: value for key, value in example.items() if key != _SEGMENTS}
    zeros = {**plain, _SEGMENTS: torch.zeros_like(example["input_ids"])}
    optional = (_SEGMENTS,) if _SEGMENTS in names and agree(_call(model, zeros), _call(model, plain)) else ()
    rotary.fix_frequencies(model, context)
    dims[1] = Dim("tokens", min=1, max=context)
    return Traceable(TextModel(model).eval(), trials[0].inputs, (dims,) * len(names), trials, optional=optional)


def _most_tokens(model: Pretrained) -> int | None:
    limit = getattr(model.config, "max_position_embeddings", None)
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return limit - padding - 1 if limit and padding is not None else limit  # RoBERTa counts positions from there.


def _has_segments(model: Pretrained) -> bool:
    return getattr(model.config, "type_vocab_size", 0) > 1 and _SEGMENTS in inspect.signature(model.forward).parameters


def _input_names(name: str, model: Pretrained, tokenizer: Processor | None) -> tuple[str, ...]:
    given = tokenizer.model_input_names if tokenizer else []
    taken = [each for each in inspect.signature(model.forward).parameters if not _NO_INPUTS.fullmatch(each)]
    if others := [each for each in dict.fromkeys([*given, *taken]) if each not in _INPUTS]:
        raise PomonaError(
            f"{name} also takes {', '.join(others)}, which would be lost. Export it with torch.export, "
            "and give the .pt2."
        )
    return _INPUTS if _SEGMENTS in given or _has_segments(model) else _INPUTS[:2]


def _sample(model: Pretrained, tokenizer: Processor | None, rows: int, length: int) -> Inputs:
    """Pairs of texts as the tokenizer gives them, with the second row padded."""
    if tokenizer is None:
        ids = random_ids(model, rows, length)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        inputs["attention_mask"][1:, -1:] = 0
        segments = (torch.arange(length) >= length // 2).long().repeat(rows, 1)
        return {**inputs, _SEGMENTS: segments} if _has_segments(model) else inputs
    can_pad = tokenizer.pad_token is not None
    long = "What does the family grow?", SAMPLE * (length // 200 + 1)
    pairs = [long, ("Where?", "Here.") if can_pad else long][:rows]
    options = {"truncation": True, "max_length": length, "padding": can_pad, "return_attention_mask": True}
    encoded = tokenizer(*map(list, zip(*pairs, strict=True)), return_tensors="pt", **options)
    return {key: value[:, :length].contiguous() for key, value in encoded.items()}


def _ordered(inputs: Inputs, names: tuple[str, ...]) -> tuple[Tensor, ...]:
    return tuple(inputs.get(name, torch.zeros_like(inputs["input_ids"])) for name in names)
