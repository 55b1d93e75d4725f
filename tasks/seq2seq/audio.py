"""Audio from a file or an array, as float32 samples of one channel at a given rate."""

import itertools
import os
from collections.abc import Iterable
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import torch

from pomona.errors import PomonaError

if TYPE_CHECKING:
    import av

Audio: TypeAlias = str | os.PathLike[str] | np.ndarray | torch.Tensor

_MOST_CHANNELS = 64
_LEAST_RATE, _MOST_RATE = 1000, 768_000
# A playlist names other files and addresses, which FFmpeg would open. No protocol has this name.
_ONLY_THIS_FILE = {"protocol_whitelist": "none"}


def read_audio(audio: Audio, rate: int, given_rate: int | None = None) -> np.ndarray:
    """An array is at `given_rate`, or else at `rate` already. Channels are averaged."""
    for each in (rate, rate if given_rate is None else given_rate):
        if not isinstance(each, Integral) or not _LEAST_RATE <= each <= _MOST_RATE:
            raise PomonaError(
                f"A sampling rate must be a whole number from {_LEAST_RATE} to {_MOST_RATE}, not {each!r}."
            )
    if isinstance(audio, str | os.PathLike):
        if given_rate is not None:
            raise PomonaError(f"sampling_rate is for an array. {os.fspath(audio)} states its own.")
        name, samples = os.fspath(audio), _from_file(Path(audio), rate)
    else:
        name, samples = "The audio", _from_array(audio, rate, rate if given_rate is None else given_rate)
    if not len(samples):
        raise PomonaError(f"{name} has no samples.")
    if not np.isfinite(samples).all():
        raise PomonaError(f"{name} has samples that are not finite.")
    return samples


def _from_file(path: Path, rate: int) -> np.ndarray:
    import av

    try:
        with path.open("rb") as file, av.open(file, "r", options=_ONLY_THIS_FILE, metadata_errors="replace") as media:
            if (track := media.streams.best("audio")) is None:
                raise PomonaError(f"{path} has no audio track.")
            return _resampled(media.decode(track), rate)  # type: ignore[arg-type]
    except av.FFmpegError as error:
        raise PomonaError(f"{path} cannot be read as audio: {error.strerror}.") from error
    except (OSError, ValueError) as error:
        raise PomonaError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from error


def _from_array(audio: object, rate: int, given_rate: int) -> np.ndarray:
    if isinstance(audio, torch.Tensor):
        audio = (audio.float() if audio.is_floating_point() else audio).numpy(force=True)
    array = np.asarray(audio)
    is_pcm = array.dtype.kind in "iu" and array.itemsize <= 4
    if not (is_pcm or array.dtype.kind == "f") or array.ndim not in (1, 2):
        raise PomonaError(
            "The audio must be a file's path, or an array of floats or of integers of up to 32 bits, with an axis of "
            f"samples and perhaps one of channels. This is {array.dtype}{list(array.shape)}."
        )
    samples = array.astype(np.float32)
    if is_pcm:
        samples = samples / 2 ** (8 * array.itemsize - 1) - np.float32(array.dtype.kind == "u")
    if array.ndim == 2 and array.size:
        if min(array.shape) > _MOST_CHANNELS:
            raise PomonaError(f"The audio's shape is {list(array.shape)}, so neither axis can be its channels.")
        samples = samples.mean(int(np.argmin(array.shape)))
    if given_rate == rate or not samples.size:
        return samples.reshape(-1)
    import av

    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples)[None], format="flt", layout="mono")
    frame.sample_rate = int(given_rate)
    return _resampled([frame], rate)


def _resampled(frames: "Iterable[av.AudioFrame]", rate: int) -> np.ndarray:
    """FFmpeg's own mix to one channel would change the loudness. Joined recordings may change their form midway."""
    import av

    pieces = [np.zeros(0, np.float32)]
    for _, alike in itertools.groupby(frames, lambda x: (x.format.name, x.layout.name, x.sample_rate)):
        resampler = av.AudioResampler("flt", rate=rate)
        for frame in itertools.chain(alike, [None]):  # None flushes it.
            pieces += [each.to_ndarray().reshape(each.samples, -1).mean(1) for each in resampler.resample(frame)]
    return np.concatenate(pieces)
