"""Speech to text with an exported Whisper model."""

import json
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

from pomona.errors import PomonaError
from pomona.runtime_bridge.model import Model
from pomona.runtime_bridge.registry import native
from pomona.tasks.audio import Audio, read_audio
from pomona.tasks.engine import engine_of, steps_of, to_json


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
    segments: list[Segment]  # Audio that fits one window is one segment, and silence is none.

    @property
    def text(self) -> str:
        return str(self)


def transcribe(
    model: Model,
    audio: Audio,
    *,
    language: str | None = None,
    sampling_rate: int | None = None,
    write: Callable[[str], object] | None = None,
    **unknown: object,
) -> Transcription:
    """Write down the speech in a file or an array, which is at `sampling_rate` or else at the model's own.

    `language` is a code or a name, as in "de" or "german". By default it is the model's own setting, or else is
    detected. `write` gets each new piece.
    """
    if unknown:
        raise PomonaError(f"transcribe has no option {min(unknown)!r}. It has language, sampling_rate and write.")
    engine = engine_of(model)
    samples = read_audio(audio, engine.sampling_rate(), sampling_rate)
    transcriber = native().generation.Transcriber(engine, samples, to_json({"language": language}, "The language"))
    with closing(steps_of(transcriber)) as segments:
        for number, segment in enumerate(segments):
            if write:
                write(segment["text"] if number else segment["text"].lstrip())
    found = json.loads(transcriber.result())
    result = Transcription(found["text"])
    result.language, result.seconds = found["language"], found["seconds"]
    result.segments = [Segment(**each) for each in found["segments"]]
    return result
