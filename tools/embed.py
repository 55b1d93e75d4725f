"""The `embed` command: a row of numbers for each text."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pomona.compile_specs.files import replacing
from pomona.errors import PomonaError
from pomona.frontends.failures import reported_as, require_file
from pomona.runtime_bridge.model import Model
from pomona.tasks.embeddings import embed
from pomona.tools.reports import Report, counted


@dataclass(frozen=True)
class Embedded(Report):
    count: int
    width: int
    embeddings: list[list[float]] | None  # None if they went to the file.
    file: Path | None

    def __rich__(self) -> str:
        return f"{counted(self.count, 'embedding')} of {self.width} numbers."


def lines_of(path: Path) -> list[str]:
    """Those that are not blank."""
    require_file(path)
    with reported_as(f"{path} cannot be read as UTF-8 text"):
        content = path.read_text(encoding="utf-8-sig")
    if "\0" in content:
        raise PomonaError(f"{path} is not text in UTF-8. Save it in that encoding.")
    return [line for line in content.split("\n") if line.strip()]


def embed_texts(model: Model, texts: list[str], output: Path | None, **options: str | None) -> Embedded:
    rows = embed(model, texts, **options)
    if output:
        np.save(packed := io.BytesIO(), rows)
        with replacing(output) as file:
            file.write(packed.getbuffer())
    return Embedded(len(rows), rows.shape[1], None if output else rows.tolist(), output)
