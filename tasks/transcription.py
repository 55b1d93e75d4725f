"""Speech to text with an exported Whisper model, one window after another."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from pomona.compile_specs.task import Encoding, Speech
from pomona.errors import PomonaError
from pomona.runtime_bridge.model import Model
from pomona.tasks.generation import Request
from pomona.tasks.language import Language, task_of
from pomona.tasks.seq2seq.audio import Audio, read_audio
from pomona.tasks.seq2seq.log_mel import features_of
from pomona.tasks.seq2seq.sources import Window

_ENGLISH = ("en", "english")


@dataclass(frozen=True)
class Segment:
    start: float  # In seconds.
    end: float
    text: str
    tokens: list[int]  # Without timestamps.


class Transcription(str):
    """The text, along with what else was found."""

    language: str  # Its code, such as "en".
    seconds: float  # Of the audio.
    segments: list[Segment]  # Audio that fits one window is one segment.

    @property
    def text(self) -> str:
        return str(self)


def transcribe(
    model: Model,
    audio: Audio,
    *,
    language: str | None = None,
    sampling_rate: int | None = None,
    write: Callable[[str], object] = len,
) -> Transcription:
    """Write down the speech in a file or an array, which is at `sampling_rate` or else at the model's own.

    `language` is a code or a name, as in "de" or "german", and by default is detected. `write` gets each new piece.
    """
    encoding, speech = _whisper(model)
    listener = _Listener(model, encoding, speech, _language_id(model, speech, language))
    samples, segments = read_audio(audio, speech.sampling_rate, sampling_rate), list[Segment]()
    for segment in listener.segments(samples):
        write(segment.text if segments else segment.text.lstrip())
        segments.append(segment)
    result = Transcription(listener.words.decode([token for each in segments for token in each.tokens]).strip())
    result.language = speech.codes[listener.language]
    result.seconds, result.segments = len(samples) / speech.sampling_rate, segments
    return result


def _whisper(model: Model) -> tuple[Encoding, Speech]:
    if not isinstance(model, Model):
        raise PomonaError(f"The model must be the result of pomona.load(), not {type(model).__name__}.")
    task = task_of(model)
    if not (task and task.encoding and task.encoding.speech):
        raise PomonaError(f"{model.path} is not a Whisper model{f': it is for {task}' if task else ''}.")
    return task.encoding, task.encoding.speech


def _language_id(model: Model, speech: Speech, language: str | None) -> int | None:
    name = str(language).strip().lower()
    if language is None or (name in _ENGLISH and not speech.languages):
        return None
    if name not in speech.languages:
        codes = ", ".join(sorted(speech.codes.values()))
        raise PomonaError(f"{model.path} knows no language {language!r}. It has {codes}.")
    return speech.languages[name]


class _Listener:
    """A long recording is read with timestamps, and each window starts where the last whole segment ended."""

    def __init__(self, model: Model, encoding: Encoding, speech: Speech, language: int | None) -> None:
        self._model, self._encoding, self._speech, self.language = model, encoding, speech, language
        self._own = Language.of(model)
        self.words = self._own.require_tokenizer().backend

    def segments(self, samples: np.ndarray) -> Iterator[Segment]:
        speech, start = self._speech, 0  # Places are in samples.
        features = features_of(self._model, speech, samples)
        frames = features.shape[-1]
        while (frame := start // speech.hop) < frames:
            tokens = self._answer(features[..., frame : frame + self._encoding.length], frames > self._encoding.length)
            stretches, done = self._cut(tokens)
            for first, last, ids in stretches:
                times = (min(start + each, len(samples)) / speech.sampling_rate for each in (first, last))
                yield Segment(next(times), next(times), self.words.decode(ids), ids)
            start += done

    def _answer(self, features: Tensor, timestamps: bool) -> list[int]:
        window, decoding = Window(self._encoding, features, self.language, timestamps), self._own.decoding
        request = Request(self._own, window, {"max_tokens": decoding.context, "temperature": 0, "speculate": False})
        with self._own.lender.lend(self._model) as decoder:
            tokens = [token for token in request.tokens(decoder) if token not in decoding.stop_ids]
        self.language = window.language
        return tokens

    def _cut(self, tokens: list[int]) -> tuple[list[tuple[int, int, list[int]]], int]:
        """Each stretch of a window's text with its start and end, and how much of the window is done with."""
        zero, window = self._speech.no_timestamps_id + 1, self._speech.window
        is_time = [token >= zero for token in tokens]
        cuts = [at for at in range(1, len(tokens)) if is_time[at - 1] and is_time[at]]
        is_whole = not cuts or is_time[-2:] == [False, True]  # If not, the window has ended within a stretch.
        stretches = []
        for first, stop in itertools.pairwise([0, *cuts, *([len(tokens)] if is_whole else [])]):
            times = [(token - zero) * self._speech.tick for token in tokens[first:stop] if token >= zero]
            if ids := [token for token in tokens[first:stop] if token < zero]:
                stretches.append((times[0] if times else 0, times[-1] if times[1:] else window, ids))
        return stretches, window if is_whole else (tokens[cuts[-1] - 1] - zero) * self._speech.tick or window
