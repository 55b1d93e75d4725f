"""Audio from a file or an array, as float32 samples of one channel at a given rate."""

import itertools
import logging
import os
from collections.abc import Iterable, Iterator
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch

from pomona.errors import PomonaError

if TYPE_CHECKING:
    import av

Audio: TypeAlias = str | os.PathLike[str] | np.ndarray | torch.Tensor | tuple[np.ndarray | torch.Tensor, int]

logger = logging.getLogger("pomona")

_MOST_CHANNELS = 64
_LEAST_RATE, _MOST_RATE = 1000, 768_000
# A playlist names other files and addresses, which FFmpeg would open. No protocol has this name.
_ONLY_THIS_FILE = {"protocol_whitelist": "none"}
_JITTER, _LONGEST_GAP = 0.05, 600.0  # Seconds by which timestamps may run ahead of the samples.
_PACKETS_AT_A_CUT = 2  # That fail to decode where a file was cut short.
_LARGEST_MP3_FRAME = 2881  # Bytes.
_CONTAINER_BLOCK = 4096  # Bytes of a container's own around a packet that is cut.


def read_audio(audio: Audio, rate: int, given_rate: int | None = None) -> np.ndarray:
    """An array is at `given_rate`, or else at `rate` already. `(samples, rate)` states its own. Channels are averaged.

    A file that was cut short is read up to the cut. One with a damaged middle keeps its timeline, or is refused.
    """
    pair: Any = audio if isinstance(audio, tuple) else ()
    if len(pair) == 2 and isinstance(pair[0], Real) != isinstance(pair[1], Real):
        audio, stated = pair if isinstance(pair[1], Real) else pair[::-1]  # Gradio puts the rate first.
        if given_rate not in (None, stated):
            raise PomonaError(f"The audio states a rate of {stated}, but sampling_rate is {given_rate}.")
        given_rate = stated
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
        with path.open("rb") as file, av.open(file, "r", options=_ONLY_THIS_FILE) as media:
            if (track := media.streams.best("audio")) is None:
                raise PomonaError(f"{path} has no audio track.")
            return _resampled(_in_time(path, _decoded(path, media, track), media.format.name), rate)
    except av.FFmpegError as error:
        hint = ""
        if path.suffix.lower() in (".m4a", ".mp4", ".mov", ".caf"):
            hint = " A file of this kind keeps its index at the end, so nothing can be read if it was cut short."
        raise PomonaError(f"{path} cannot be read as audio: {error.strerror}.{hint}") from error
    except (OSError, ValueError) as error:
        raise PomonaError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from error


def _decoded(path: Path, media: "av.container.InputContainer", track: "av.stream.Stream") -> "Iterator[av.AudioFrame]":
    """FFmpeg skips what it cannot parse. Only the end of a file may be lost so, since no later sound then moves."""
    import av

    failed, seconds, reached, read, largest, is_broken = 0, 0.0, 0.0, 0, 0, False
    packets: Iterator[Any] = media.demux()
    try:
        for packet in packets:
            read, largest = max(read, (packet.pos or 0) + packet.size), max(largest, packet.size)
            if packet.pts is not None:
                reached = max(reached, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.stream.index != track.index:
                continue
            try:
                frames = packet.decode()
            except av.FFmpegError:
                failed += not bytes(packet).startswith(b"ID3")  # The tag between two MP3 files that were joined.
                continue
            # MP3's decoder passes over a run of zeros without an error.
            failed += media.format.name == "mp3" and packet.size > _LARGEST_MP3_FRAME
            if failed and frames and packet.size:
                raise _damaged(path, seconds)
            for frame in frames:
                seconds += frame.samples / frame.sample_rate
                yield frame
    except av.FFmpegError:
        is_broken = True
    stated = ((media.start_time or 0) + (media.duration or 0)) / av.time_base
    has_unread_bytes = (media.size or 0) - read > 2 * largest + _CONTAINER_BLOCK
    if failed > _PACKETS_AT_A_CUT or (has_unread_bytes and (is_broken or stated - reached > 5 * _JITTER)):
        raise _damaged(path, seconds)


def _in_time(path: Path, frames: "Iterable[av.AudioFrame]", container: str) -> "Iterator[av.AudioFrame]":
    """With silence where the timestamps skip ahead, as after lost pages or a pause in a call."""
    import av

    start, expected, missing = None, 0.0, 0.0
    for frame in frames:
        if frame.time is not None:
            start = frame.time if start is None else min(start, frame.time - expected)  # A joined file starts anew.
            if (gap := frame.time - start - expected) > _JITTER:
                # FLAC's parser notices a hole only some frames later, so the silence would be in the wrong place.
                if container == "flac" or missing + gap > _LONGEST_GAP:
                    raise _damaged(path, expected)
                zeros = np.zeros((1, round(gap * frame.sample_rate)), np.float32)
                silence = av.AudioFrame.from_ndarray(zeros, format="flt", layout="mono")
                silence.sample_rate, expected, missing = frame.sample_rate, expected + gap, missing + gap
                yield silence
        expected += frame.samples / frame.sample_rate
        yield frame
    if missing:
        logger.warning("%s has no sound for %.1f s of its timeline, which is read as silence.", path, missing)


def _damaged(path: Path, seconds: float) -> PomonaError:
    return PomonaError(f"{path} is damaged at about {seconds:.1f} s, so the rest cannot be placed in time.")


def _from_array(audio: object, rate: int, given_rate: int) -> np.ndarray:
    if isinstance(audio, torch.Tensor):
        audio = (audio.float() if audio.is_floating_point() else audio).numpy(force=True)
    try:
        array = np.asarray(audio)
    except (ValueError, TypeError, RuntimeError) as error:
        raise PomonaError(f"The audio must be a file's path, an array, or (samples, rate): {error}") from error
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
