"""A user's text file, as tokens to calibrate on and others to measure the loss on."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from pomona.compile_specs.tokenizer import Tokenizer
from pomona.errors import PomonaError
from pomona.frontends.failures import reported_as, require_file

TOKENS = 8192  # To calibrate on,
LENGTH = 128  # in passages of so many.

_MOST_CHARACTERS = 1_000_000
_LEAST_TOKENS = 512
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.2, 4096


def read_text(path: Path) -> str:
    """Its start, if it is huge."""
    require_file(path)
    with reported_as(f"{path} cannot be read"), path.open(encoding="utf-8-sig") as file:
        try:
            text = file.read(_MOST_CHARACTERS)
        except UnicodeDecodeError:
            text = "\0"
    if "\0" in text:  # UTF-16 with no mark decodes, to every other character.
        raise PomonaError(f"{path} is not text in UTF-8. Save it in that encoding.")
    return text.strip()


@dataclass(frozen=True)
class Corpus:
    passages: Tensor  # [count, length], from all over the text but its end.
    held_out: list[Tensor]  # Its end, in passages of [1, length].

    @classmethod
    def of(cls, path: Path, text: str, tokenizer: Tokenizer, context: int) -> "Corpus":
        ids = tokenizer.backend.encode(text, add_special_tokens=False).ids
        if len(ids) < _LEAST_TOKENS:
            raise PomonaError(
                f"{path} is too short to calibrate on: it has {len(ids)} tokens, and {_LEAST_TOKENS} are needed."
            )
        end = len(ids) - min(int(len(ids) * _HELD_OUT_SHARE), _MOST_HELD_OUT)
        length = min(LENGTH, context)
        whole = [each for each in passages(ids[:end], tokenizer, length) if each.shape[1] == length]
        picked = torch.linspace(0, len(whole) - 1, min(len(whole), TOKENS // LENGTH)).round().long()
        return cls(torch.cat(whole)[picked], passages(ids[end:], tokenizer, min(4 * LENGTH, context)))


def passages(ids: Sequence[int], tokenizer: Tokenizer, length: int) -> list[Tensor]:
    """Each is [1, at most `length`], with the marks that the tokenizer puts around a text."""
    before, after = marks(tokenizer)
    step = max(length - len(before) - len(after), 1)
    return [torch.tensor([[*before, *ids[at : at + step], *after][:length]]) for at in range(0, len(ids), step)]


def marks(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    encoded = tokenizer.backend.encode("a")
    own = [at for at, sequence in enumerate(encoded.sequence_ids) if sequence is not None]
    return (encoded.ids[: own[0]], encoded.ids[own[-1] + 1 :]) if own else (encoded.ids, [])
