"""Whisper's log-mel front end as a module."""

import torch
from torch import Tensor, nn

from pomona.frontends.hub.checkpoint import Processor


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
