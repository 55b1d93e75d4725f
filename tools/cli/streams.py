"""What a command reads and writes, checked before its work starts."""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from pomona.compile_specs.files import destination
from pomona.errors import PomonaError

_SIDECARS = (".ptd", ".aimodel", ".aimodelc")


def require_writable(path: Path | None, *sources: Path) -> None:
    """Never write over what the command reads. A source may be a folder."""
    if path is None or not destination(path).exists():
        return
    if any(file.exists() and path.samefile(file) for source in sources for file in _files(source)):
        raise PomonaError(f"Cannot write {path}: it is an input of this command.")


def _files(source: Path) -> Iterator[Path]:
    """A .pte in a model's folder is an earlier result, and no part of the model."""
    yield source
    yield from (file for file in source.rglob("*") if file.suffix.lower() != ".pte")


def model_sources(name: str, others: list[Path]) -> list[Path]:
    """A model's file or folder, and for a Hugging Face id its folder in the cache."""
    found = [Path(name), *others]
    if not Path(name).exists():
        from huggingface_hub.constants import HF_HUB_CACHE

        found.append(Path(HF_HUB_CACHE, "--".join(["models", *name.split("/")])))
    return found


def sidecars_near(file: Path, sidecar_dir: Path | None) -> list[Path]:
    return [each for suffix in _SIDECARS for each in (sidecar_dir or file.parent).glob(f"*{suffix}")]


def read_standard_input() -> str:
    """As it was typed, whatever mark and line ends an editor has added."""
    return _decoded(sys.stdin.buffer.read() if sys.stdin else b"")


def standard_input_lines(prompt: Callable[[], object]) -> Iterator[str]:
    """Each one as it comes, without its end. `prompt` is called before a person types one."""
    while sys.stdin:
        if sys.stdin.isatty():
            prompt()
        if not (line := sys.stdin.buffer.readline()):
            return
        yield from _decoded(line).removesuffix("\n").split("\r")


def _decoded(data: bytes) -> str:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise PomonaError(f"Standard input is not UTF-8 text, at byte {error.start}. Convert it with iconv.") from None
    if "\0" in text:
        raise PomonaError("Standard input is not UTF-8 text: it has zero bytes, as UTF-16 does. Convert it with iconv.")
    return text.replace("\r\n", "\n")
