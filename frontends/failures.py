"""Turn a library's failure on the user's model or file into one clear message."""

import importlib.util
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pomona.errors import PomonaError

_LONGEST = 400


def summary(error: BaseException) -> str:
    """An exception's first paragraph, on one line."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}."
    if isinstance(error, KeyError) and " " not in str(error):  # Its text is only the key.
        return f"{error} is unknown or missing."
    text = " ".join(str(error).strip().split("\n\n")[0].split()) or type(error).__name__
    return text if len(text) <= _LONGEST else text[:_LONGEST] + "..."


@contextmanager
def reported_as(what: str) -> Iterator[None]:
    """For calls into libraries that have no error type of their own."""
    try:
        yield
    except PomonaError:
        raise
    except Exception as error:
        raise PomonaError(f"{what}: {summary(error)}") from error


@contextmanager
def offering_text_alone(name: str, takes_images: object = True) -> Iterator[None]:
    """For each step of exporting a model that takes images."""
    try:
        yield
    except PomonaError as error:
        if not takes_images:
            raise
        raise PomonaError(
            f"{name} cannot be exported with its images: {str(error).rstrip('.')}. "
            "--task text-generation exports its text half."
        ) from error


def require_extra(extra: str, module: str, purpose: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise PomonaError(f"{purpose} needs the {extra} extra: pip install 'pomona[{extra}]'")


def refuse_gguf(name: str, files: Iterable[str]) -> None:
    if any(file.lower().endswith(".gguf") for file in files):
        raise PomonaError(
            f"{name} is in llama.cpp's GGUF format, which pomona does not read. Export the original checkpoint that "
            "it was converted from, with --quantize for small weights."
        )


def require_file(path: Path) -> None:
    if not path.is_file():
        raise PomonaError(f"{path}: {'it is a folder' if path.is_dir() else 'there is no such file'}.")
    if not path.stat().st_size:
        raise PomonaError(f"{path} is empty.")
