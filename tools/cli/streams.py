"""Standard input, as text."""

import sys
from collections.abc import Callable, Iterator

from pomona.errors import PomonaError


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
