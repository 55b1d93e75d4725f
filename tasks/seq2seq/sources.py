"""What an encoder reads, how its decoder's answer starts, and which tokens that answer may have."""

from abc import ABC, abstractmethod
from typing import cast

import numpy as np
import torch
from torch import Tensor

from pomona.compile_specs.task import Encoding, Rules, Speech
from pomona.errors import PomonaError
from pomona.tasks.decoder import Decoder
from pomona.tasks.language import Language, Prompt
from pomona.tasks.seq2seq.audio import Audio, read_audio
from pomona.tasks.seq2seq.log_mel import features_of


class Source(ABC):
    """For one answer. `length` is in tokens, or in frames."""

    def __init__(self, encoding: Encoding, length: int) -> None:
        self.encoding, self.length = encoding, length
        self.opening = [encoding.start_id]
        self.has_rules = encoding.rules != Rules()
        self.was_cut = False  # Whether the answer's last token was forced, at its limit.
        self._stop_ids: list[int] = []

    def open(self, decoder: Decoder) -> list[int]:
        """Read the source, and return the tokens that the answer starts with."""
        self._stop_ids = decoder.decoding.stop_ids
        self._read(decoder)
        return self.opening

    @abstractmethod
    def _read(self, decoder: Decoder) -> None: ...

    def restrict(self, logits: np.ndarray, seen: list[int], end: int) -> None:
        """Rule out, in `logits`, what may not follow `seen` in a text that ends at the length `end`."""
        rules, is_first = self.encoding.rules, len(seen) == len(self.opening)
        banned = [*rules.suppressed, *(rules.suppressed_first if is_first else ())]
        if len(seen) < rules.min_length:
            banned += self._stop_ids
        if size := rules.no_repeat_ngram:
            ending = seen[len(seen) - size + 1 :]
            banned += [seen[at] for at in range(size - 1, len(seen)) if seen[at - size + 1 : at] == ending]
        logits[banned] = -np.inf
        self.was_cut = len(seen) == end - 1 and rules.forced_last is not None
        forced = rules.forced_last if self.was_cut else rules.forced_first if is_first else None
        if forced is not None:
            logits[:] = -np.inf
            logits[forced] = 0


class Text(Source):
    def __init__(self, encoding: Encoding, ids: list[int]) -> None:
        super().__init__(encoding, len(ids))
        self._ids = torch.tensor([ids])

    def _read(self, decoder: Decoder) -> None:
        decoder.encode(self._ids, torch.ones_like(self._ids))


class Window(Source):
    """Whisper's features or samples, of up to one window. With no `language`, that token is detected."""

    def __init__(
        self, encoding: Encoding, heard: Tensor | np.ndarray, language: int | None = None, timestamps: bool = False
    ) -> None:
        super().__init__(encoding, encoding.length)
        self.language, self._heard, self._timestamps = language, heard, timestamps
        self.has_rules |= timestamps
        self._speech = cast(Speech, encoding.speech)

    def _read(self, decoder: Decoder) -> None:
        speech, heard = self._speech, self._heard
        features = heard if isinstance(heard, Tensor) else features_of(decoder.model, speech, heard)
        decoder.encode(torch.nn.functional.pad(features, (0, self.length - features.shape[-1])))
        if self.language is None and speech.languages:
            self.language = max(speech.languages.values(), key=decoder.read(self.opening).__getitem__)
        marks = self.language, speech.transcribe_id, None if self._timestamps else speech.no_timestamps_id
        self.opening += [each for each in marks if each is not None]

    def restrict(self, logits: np.ndarray, seen: list[int], end: int) -> None:
        super().restrict(logits, seen, end)
        if self._timestamps:
            self._order_timestamps(logits, seen[len(self.opening) :])

    def _order_timestamps(self, logits: np.ndarray, answer: list[int]) -> None:
        """Each stretch of text lies between two timestamps, which never go back."""
        zero, latest = self._speech.no_timestamps_id + 1, self._speech.max_first_timestamp
        words, times = logits[:zero], logits[zero:]
        words[-1] = -np.inf
        stamps = [token - zero for token in answer if token >= zero]
        if not answer:
            words[:] = -np.inf
            times[len(times) if latest is None else latest + 1 :] = -np.inf
        elif answer[-1] < zero:  # Within a stretch.
            times[: stamps[-1] + 1] = -np.inf
        elif len(answer) == 1 or answer[-2] >= zero:  # At its start.
            times[:] = -np.inf
        else:  # After its end comes the next one's start, or the stop token, which is the first of the special ones.
            words[: min(self._stop_ids)] = times[: stamps[-1]] = -np.inf
        if np.logaddexp.reduce(times) > words.max():
            words[:] = -np.inf


def source_of(language: Language, prompt: Prompt | Audio | Source) -> Source:
    encoding = cast(Encoding, language.encoding)
    if isinstance(prompt, Source):
        return prompt
    if not (speech := encoding.speech):
        return Text(encoding, language.encode(cast(Prompt, prompt))[0])
    samples = read_audio(cast(Audio, prompt), speech.sampling_rate)
    if len(samples) > speech.window:
        seconds = len(samples) / speech.sampling_rate, speech.window / speech.sampling_rate
        raise PomonaError("The audio has {:.1f} s, and one answer is for {:g} s. Use transcribe.".format(*seconds))
    return Window(encoding, samples)
