"""Tells the four forms of a file apart, and checks what jaxlib's parsers would let through."""

import re
from pathlib import Path

from pomona.errors import PomonaError
from pomona.frontends.hlo import limits, parsers
from pomona.frontends.hlo.program import Module
from pomona.frontends.hlo.reader import read_module

_BYTECODE_MAGIC = b"ML\xefR"
# An HloModuleProto starts with its name, field 1, and then has control bytes that no text has.
_PROTO = re.compile(rb"\n.{0,4096}?[\x00-\x08\x10-\x1a]", re.DOTALL)
_STRINGS_AND_COMMENTS = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?|//[^\r\n]*+|/\*(?s:.*?)(?:\*/|\Z)')
_BARE_NON_ASCII = re.compile(rf"{_STRINGS_AND_COMMENTS.pattern}|([^\s\x00-\x7f])")
_HLO_TEXT = re.compile(r"\s*HloModule\b|.*?^[ \t]*ENTRY\b", re.DOTALL | re.MULTILINE)
_MLIR_TEXT = re.compile(r"\s*(?:module\b|func\.func\b|[#!(])")
_ELIDED = re.compile(r"^[ \t]*(?:ROOT\s+)?%?([\w.-]+)\s*=[^\n=]*\bconstant\([^\n=]*\.\.\.", re.MULTILINE)


def read_file(path: Path) -> Module:
    data = _read_bytes(path)
    if data.startswith(_BYTECODE_MAGIC):
        source: str | bytes = parsers.to_bytecode(parsers.Form.BYTECODE, data)
    elif _PROTO.match(data):
        source = parsers.to_bytecode(parsers.Form.PROTO, data)
    else:
        source = _from_text(data)
    return read_module(parsers.parse_stablehlo(source))


def _read_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > limits.MAX_FILE_BYTES:
            raise PomonaError(f"it is larger than the limit of {limits.MAX_FILE_BYTES:,} bytes")
        return path.read_bytes()
    except OSError as error:
        raise PomonaError(f"it cannot be read: {error.strerror}") from error


def _from_text(data: bytes) -> str | bytes:
    foreign = "it is not an HloModuleProto, HLO text, StableHLO text or StableHLO bytecode"
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise PomonaError(f"{foreign} (text must be UTF-8)") from error
    code = _STRINGS_AND_COMMENTS.sub(" ", text)
    if not code.strip():
        raise PomonaError("it is empty")
    limits.check_brackets(code)
    if not code.isascii():  # both parsers take only ASCII in a bare name
        text = _BARE_NON_ASCII.sub(lambda found: f"_u{ord(found[1]):x}_" if found[1] else found[0], text)
    if _MLIR_TEXT.match(code):
        return text
    if not _HLO_TEXT.match(code):
        raise PomonaError(foreign)
    # XLA's parser would fill these with made-up values.
    if "..." in code and (names := _ELIDED.findall(code) or ["..."]):
        raise PomonaError(
            f"the values of these constants were left out when it was printed: {', '.join(names)}. "
            "Print it with HloPrintOptions.print_large_constants, or save the proto."
        )
    return parsers.to_bytecode(parsers.Form.HLO_TEXT, text.encode())
