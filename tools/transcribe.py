"""The `transcribe` command: text as it comes, and then its language and how long it took."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pomona.runtime_bridge.model import Model
from pomona.tasks.transcription import Segment, transcribe
from pomona.tools.reports import Report


@dataclass(frozen=True)
class Transcribed(Report):
    text: str
    language: str
    audio_seconds: float
    seconds: float
    segments: list[Segment]

    def __rich__(self) -> str:
        return f"{self.audio_seconds:.1f} s of audio in {self.seconds:.1f} s. Language: {self.language}."


def transcribe_file(model: Model, audio: Path, language: str | None, write: Callable[[str], object]) -> Transcribed:
    since = time.perf_counter()
    found = transcribe(model, audio, language=language, write=write)
    return Transcribed(found.text, found.language, found.seconds, time.perf_counter() - since, found.segments)
