"""A recording of any length as Whisper's features, through the file's method for one window."""

import numpy as np
import torch
from torch import Tensor

from pomona.compile_specs.task import LOG_MEL, Speech
from pomona.runtime_bridge.model import Model

_RANGE = 2.0  # How far below the loudest one a feature can lie, which is 80 dB.


def features_of(model: Model, speech: Speech, samples: np.ndarray) -> Tensor:
    """[1, bins, frames], as transformers' processor gives them. Silence fills up a single window."""

    def of_window(part: np.ndarray) -> Tensor:
        return model.run(LOG_MEL, np.pad(part, (0, speech.window - len(part)))[None])

    if len(samples) <= speech.window:
        return of_window(samples)
    # The frames at a window's ends read past it. So the windows overlap, and each gives only its inner frames.
    edge = -(-speech.reach // speech.hop)
    padded, frames = np.pad(samples, edge * speech.hop, "reflect"), len(samples) // speech.hop
    starts = range(0, frames * speech.hop, speech.window - 2 * edge * speech.hop)
    parts = [of_window(padded[start : start + speech.window])[..., edge:-edge] for start in starts]
    whole = torch.cat(parts, -1)[..., :frames]
    return whole.clamp_(min=whole.max() - _RANGE)
