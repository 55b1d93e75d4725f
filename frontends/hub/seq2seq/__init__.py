"""An encoder-decoder model: its methods, and the calls that they are checked on."""

import itertools
from dataclasses import replace

import torch
from torch import Tensor
from torch.export import Dim

from pomona.compile_specs.task import ENCODE, LOG_MEL, Decoding, Encoding
from pomona.errors import PomonaError
from pomona.frontends.hub import rotary
from pomona.frontends.hub.checkpoint import Pretrained, Processor, portable, read_feature_extractor, read_tokenizer
from pomona.frontends.hub.encoders import audio, text
from pomona.frontends.hub.encoders.feed import Inputs, settings_of
from pomona.frontends.hub.generation.settings import Settings
from pomona.frontends.hub.language.state import State
from pomona.frontends.hub.seq2seq import whisper
from pomona.frontends.hub.seq2seq.halves import Decoder, Half, SpeechEncoder, TextEncoder
from pomona.frontends.hub.traceable import DEFAULT_CONTEXT, Limits, Traceable, Trial, random_ids
from pomona.frontends.quantization.loss import SAMPLE

_EXAMPLE_TOKENS, _SOURCE_TOKENS = 8, 24


def prepare_text(name: str, model: Pretrained, limits: Limits) -> Traceable:
    limits.require_use(name, text=True)
    settings, tokenizer, limit = Settings(name, model), read_tokenizer(name), text.most_tokens(model)
    context = limits.context(limit)
    if not (limit or limits.max_context) and tokenizer:  # T5 has no limit, but was trained on so many.
        context = min(tokenizer.model_max_length, DEFAULT_CONTEXT)
    encoder = TextEncoder(model, State(context), State(context)).eval()
    short, long = (
        text.sample(model, tokenizer, 1, size)[text.INPUT] for size in (min(_SOURCE_TOKENS, context), context)
    )
    long = long[:, : max(context * 3 // 4, 2)]  # So that the decoder has some of the state to pass over.
    dims, trial = {1: Dim("source", min=1, max=context)}, Trial("a long source", (long, torch.ones_like(long)), None)
    earlier = {ENCODE: Traceable(encoder, (short, torch.ones_like(short)), (dims, dims), [trial])}
    return _decoder(model, settings, tokenizer, earlier, {text.INPUT: long}, Encoding(context, settings.start_id()))


def prepare_speech(name: str, model: Pretrained, limits: Limits) -> Traceable:
    limits.require_use(name, text=True)
    if (extractor := read_feature_extractor(name)) is None:
        raise PomonaError(f"{name} has no preprocessor_config.json, which says how its features are made.")
    settings = Settings(name, model)
    speech, extractor.dither = settings.speech(extractor), 0.0
    sound = audio.tones(speech.window / speech.sampling_rate, speech.sampling_rate)
    sound[len(sound) // 2 :] = 0
    features = extractor(sound, sampling_rate=speech.sampling_rate, return_tensors="pt").input_features.to(model.dtype)
    states = State(limits.context(model.config.max_target_positions)), State(model.config.max_source_positions)
    stages = {
        LOG_MEL: (whisper.LogMel(extractor, model.dtype), torch.from_numpy(sound)[None], features),
        ENCODE: (SpeechEncoder(model, *states), features, None),
    }
    earlier = {
        method: Traceable(module.eval(), (given,), ({},), [Trial("a tone", (given,), expected)])
        for method, (module, given, expected) in stages.items()
    }
    encoding = Encoding(features.shape[-1], settings.start_id(), speech)
    decoder = _decoder(model, settings, read_tokenizer(name), earlier, {"input_features": features}, encoding)
    return replace(decoder, preprocessing=settings_of(extractor))


def _decoder(
    model: Pretrained,
    settings: Settings,
    tokenizer: Processor | None,
    earlier: dict[str, Traceable],
    source: Inputs,
    encoding: Encoding,
) -> Traceable:
    """`source` is that of the encoder's trial. Its result is the state, so the decoder's trials check both."""
    encoder = earlier[ENCODE].module
    assert isinstance(encoder, Half)
    context = encoder.state.context
    count = min(_EXAMPLE_TOKENS, context)
    ids = _answer(model, tokenizer, encoding.start_id, min(count + 1, context))
    logits = model(**source, decoder_input_ids=ids, use_cache=False).logits
    trials = [
        Trial(f"token {stop} of an answer", (ids[:, start:stop], torch.arange(start, stop)), logits[:, stop - 1 : stop])
        for start, stop in itertools.pairwise(sorted({0, 1, count, ids.shape[1]}))
    ]
    rotary.fix_frequencies(model, context)
    decoder, example = (
        Decoder(model, encoder.state, encoder.source).eval(),
        (ids[:, :count].clone(), torch.arange(count)),
    )
    encoder(*earlier[ENCODE].example)  # These calls make the buffers.
    decoder(*example)
    encoder.state.reset()
    encoder.source.reset()
    length, decoding = Dim("tokens", min=1, max=context), settings.decoding(Decoding(context, context), tokenizer)
    words = portable(tokenizer, decoding.stop_ids)
    return Traceable(
        decoder,
        example,
        ({1: length}, {0: length}),
        trials,
        words,
        decoding=decoding,
        encoding=encoding,
        earlier=earlier,
    )


def _answer(model: Pretrained, tokenizer: Processor | None, start: int, length: int) -> Tensor:
    words = tokenizer(SAMPLE, add_special_tokens=False).input_ids if tokenizer else random_ids(model, length).tolist()
    return torch.tensor([[start, *words][:length]])
