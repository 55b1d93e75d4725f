"""Sound, as a model's feature extractor gives it."""

import contextlib

import numpy as np
import transformers
from torch.export import Dim

from pomona.errors import PomonaError
from pomona.frontends.hub.checkpoint import Pretrained, read_feature_extractor, read_tokenizer
from pomona.frontends.hub.encoders.feed import Feed, Inputs, settings_of, tensors_of
from pomona.frontends.hub.traceable import Limits

INPUTS = ("input_values", "input_features")
_LEAST_SECONDS, _MOST_SECONDS = 0.25, 60.0


def tones(seconds: float, rate: int) -> np.ndarray:
    """A rising, pulsing tone in a little noise."""
    time = np.arange(round(seconds * rate)) / rate
    tone = np.sin(2 * np.pi * (150 + 40 * (time % 4)) * time) * np.sin(2 * np.pi * 1.5 * time)
    return (0.3 * tone + 0.02 * np.random.default_rng(0).standard_normal(len(time))).astype(np.float32)


def feed(name: str, model: Pretrained, limits: Limits, batch: str) -> Feed:
    extractor = read_feature_extractor(name)
    if extractor is None and model.main_input_name != "input_values":
        raise PomonaError(f"{name} has no preprocessor_config.json, which says how its features are made.")
    extractor = extractor or transformers.Wav2Vec2FeatureExtractor()
    (rows, dims), rate, most = limits.batch(batch), extractor.sampling_rate, limits.max_seconds or _MOST_SECONDS
    # Padding to the longest would turn off an extractor's own, to the one length that its model takes.
    pads = {} if hasattr(extractor, "n_samples") else {"padding": True}

    def sample(*seconds: float) -> Inputs:
        sounds = [tones(each, rate) for each in seconds]
        return tensors_of(extractor(sounds, sampling_rate=rate, return_tensors="pt", **pads), model.dtype)

    example, shortest, longest = sample(*(1.0, 0.75)[:rows]), sample(_LEAST_SECONDS), sample(most)
    dynamic = {key: {**dims} for key in example}
    for key in example:
        ends = enumerate(zip(shortest[key].shape, longest[key].shape, strict=True))
        dynamic[key] |= {axis: Dim.AUTO(min=low, max=high) for axis, (low, high) in ends if low != high}
    trials = {"a longer sound": sample(min(most, 2.7))}
    return Feed(example, dynamic, trials, settings_of(extractor), labels=_characters(name, model))


def _characters(name: str, model: Pretrained) -> list[str]:
    """What each logit of a CTC head stands for. That is all of its tokenizer."""
    if type(model) is transformers.MODEL_FOR_CTC_MAPPING.get(type(model.config), None):
        with contextlib.suppress(PomonaError):
            if tokenizer := read_tokenizer(name):
                return list(map(str, tokenizer.convert_ids_to_tokens(list(range(model.config.vocab_size)))))
    return []
