"""Whisper's log-mel front end as a module, and what a caller has to know of its tokens."""

import torch
from torch import Tensor, nn
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from pomona.compile_specs.task import Speech
from pomona.errors import PomonaError
from pomona.frontends.hub.checkpoint import Pretrained, Processor


class LogMel(nn.Module):
    """Takes one window of float32 samples, and returns its features in the model's dtype."""

    window: Tensor
    filters: Tensor

    def __init__(self, extractor: Processor, dtype: torch.dtype) -> None:
        super().__init__()
        self.hop, self.dtype = extractor.hop_length, dtype
        self.register_buffer("window", torch.hann_window(extractor.n_fft))
        self.register_buffer("filters", torch.tensor(extractor.mel_filters.T, dtype=torch.float32).contiguous())

    def forward(self, samples: Tensor) -> Tensor:
        spectrum = torch.stft(samples, len(self.window), self.hop, window=self.window, return_complex=True)[..., :-1]
        levels = (self.filters @ (spectrum.real.square() + spectrum.imag.square())).clamp(min=1e-10).log10()
        return (torch.maximum(levels, levels.amax() - 8) / 4 + 1).to(self.dtype)


def speech_of(name: str, model: Pretrained, extractor: Processor) -> Speech:
    own = model.generation_config
    if getattr(own, "no_timestamps_token_id", None) is None:
        raise PomonaError(
            f"{name} does not name Whisper's special tokens. Give it the generation_config.json of the model that it "
            "was tuned from."
        )
    codes = {token.strip("<|>"): number for token, number in (getattr(own, "lang_to_id", None) or {}).items()}
    codes = codes if getattr(own, "is_multilingual", True) else {}
    return Speech(
        extractor.sampling_rate,
        extractor.n_samples,
        extractor.hop_length,
        reach=extractor.n_fft // 2,
        tick=extractor.n_samples // model.config.max_source_positions,
        no_timestamps_id=own.no_timestamps_token_id,
        max_first_timestamp=getattr(own, "max_initial_timestamp_index", None),
        transcribe_id=own.task_to_id["transcribe"] if codes else None,
        languages=codes | {full: codes[code] for full, code in TO_LANGUAGE_CODE.items() if code in codes},
    )
